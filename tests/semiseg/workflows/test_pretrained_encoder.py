"""`encoder_weights`, with MONAI's ResNet as the independent implementation."""

import numpy as np
import pytest
import torch
from monai.networks.nets import ResNet
from safetensors.torch import save_file

import semiseg
from common.networks.pretrained import RECOMMENDED_ENCODER_WEIGHTS, load_encoder_weights, read_encoder_weights
from semiseg import InputError
from tests.support import have_same_weights, load_stored, read_json, unpack_archive, write_scans

THICK_SLICES = np.diag([1.0, 1.0, 5.0, 1.0])
SHORT_RUN = {"max_iterations": 4, "warmup_iterations": 0, "width": 8, "device": "cpu", "precision": "float32"}


def create_classifier(block_counts=(2, 2, 2, 2), widths=(64, 128, 256, 4)):
    """A ResNet in torchvision's layout, with kernels as large as timm's and arbitrary batch-norm statistics."""
    torch.manual_seed(0)
    classifier = ResNet("basic", list(block_counts), list(widths), 2, conv1_t_stride=2, bias_downsample=False).eval()
    for name, tensor in classifier.state_dict().items():
        if tensor.ndim == 4:
            tensor *= 5
        elif tensor.is_floating_point():
            tensor.uniform_(*((20, 80) if name.endswith("running_var") else (-1, 1)))
    return classifier


def save_classifier(path, **options):
    save_file(create_classifier(**options).state_dict(), path)
    return path


@pytest.fixture(scope="module")
def encoder_path(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("encoder") / "$resnet.safetensors")


@pytest.fixture
def scans(tmp_path):
    return write_scans(tmp_path / "scans", size=(32, 32, 6), affine=THICK_SLICES)


@pytest.mark.parametrize("channel_count", [1, 2, 3])
@torch.no_grad()
def test_the_encoder_computes_the_classifiers_features(channel_count):
    classifier, network = create_classifier(), semiseg.ResNet18Net(in_channels=channel_count).eval()
    load_encoder_weights(network, classifier.state_dict())
    rgb = torch.randn(2, 3, 48, 32) if channel_count == 3 else torch.randn(2, 1, 48, 32).expand(-1, 3, -1, -1)
    layers = [getattr(classifier, name) for name in ("conv1", "bn1", "act", "maxpool", "layer1", "layer2", "layer3")]
    features = torch.nn.Sequential(*network.encoder)(rgb[:, :channel_count].mT)
    torch.testing.assert_close(features.mT, torch.nn.Sequential(*layers)(rgb), rtol=1e-3, atol=1e-4)
    assert network.encoder[1][1].first.conv.weight.std().item() == pytest.approx((2 / 576) ** 0.5, rel=0.01)


def test_segment_fine_tunes_the_encoder_slowly_and_the_model_needs_no_source(scans, encoder_path, tmp_path):
    source = tmp_path / encoder_path.name
    source.symlink_to(encoder_path)
    output = semiseg.segment(scans, tmp_path / "out", encoder_weights=str(source), test_cases="case0", **SHORT_RUN)
    weights, initial = load_stored(output / "run/model.pt"), semiseg.ResNet18Net(in_channels=1)
    load_encoder_weights(initial, read_encoder_weights(str(source)))
    change = weights["model"]["members.0.encoder.1.1.first.conv.weight"] - initial.encoder[1][1].first.conv.weight
    assert weights["plan"]["networks"] == ["resnet18"]
    assert 0 < change.abs().max() < 0.01 / 5  # One step at the decoder's learning rate would change it by 0.01.
    assert "from pretrained encoder weights" in (output / "run/report.html").read_text(encoding="utf-8")
    assert read_json(output / "run/settings.json")["encoder_weights"] == str(source)

    source.unlink()
    packed = unpack_archive(semiseg.pack(output / "bundle", tmp_path, output / "run/model.pt"))
    assert "safetensors" not in (packed / "configs/train.yaml").read_text(encoding="utf-8")
    assert semiseg.Predictor(packed).predict(np.random.default_rng(0).random((32, 32, 6)), THICK_SLICES).shape[2] == 6


def test_a_run_resumes_exactly(scans, encoder_path, tmp_path):
    bundle = semiseg.new(tmp_path / "bundle", scans, encoder_weights=encoder_path)
    whole = semiseg.train(bundle, dataset_dir=scans, output_dir=tmp_path / "whole", **SHORT_RUN)
    semiseg.train(bundle, dataset_dir=scans, output_dir=tmp_path / "parts", pause_at=2, **SHORT_RUN)
    parts = semiseg.train(bundle, dataset_dir=scans, output_dir=tmp_path / "parts", **SHORT_RUN)
    assert have_same_weights(whole, parts)


@pytest.mark.parametrize(
    ("write_source", "message"),
    [
        (lambda path: None, "cannot be read: No such file"),
        (lambda path: path.write_text("<html>"), "cannot be read"),
        (lambda path: save_classifier(path, block_counts=(3, 1, 1, 1)), "this ResNet is deeper"),
        (lambda path: save_classifier(path, widths=(8, 8, 8, 8)), r"with conv1.weight of \[64, 3, 7, 7\]"),
    ],
)
def test_an_unusable_file_leaves_no_bundle(scans, tmp_path, write_source, message):
    write_source(path := tmp_path / "encoder.safetensors")
    with pytest.raises(InputError, match=f"encoder_weights: .*{message}"):
        semiseg.new(tmp_path / "bundle", scans, encoder_weights=path)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("source", ["resnet18", "models/resnet18.pth", "/models/resnet18"])
def test_a_source_that_is_no_hub_name_and_no_safetensors_file_is_rejected(scans, tmp_path, source):
    with pytest.raises(InputError, match=r"encoder_weights: should be a \.safetensors file, or a name such as timm/"):
        semiseg.new(tmp_path / "bundle", scans, encoder_weights=source)


def test_a_plan_without_a_resnet_rejects_the_weights(scans, encoder_path, tmp_path):
    with pytest.raises(InputError, match=r"encoder_weights: .* get a 3D plan"):
        semiseg.new(tmp_path / "3d", write_scans(tmp_path / "volumes"), encoder_weights=encoder_path)
    with pytest.raises(InputError, match="encoder_weights: needs resnet18 in networks"):
        semiseg.train(semiseg.new(tmp_path / "2d", scans), dataset_dir=scans, encoder_weights=encoder_path)


@pytest.mark.slow
def test_the_recommended_weights_are_downloaded_and_stay_named_in_a_pack(scans, tmp_path):
    bundle = semiseg.new(tmp_path / "bundle", scans, encoder_weights=RECOMMENDED_ENCODER_WEIGHTS)
    semiseg.train(bundle, dataset_dir=scans, **SHORT_RUN)
    packed = unpack_archive(semiseg.pack(bundle, tmp_path))
    assert RECOMMENDED_ENCODER_WEIGHTS in (packed / "configs/train.yaml").read_text(encoding="utf-8")
    assert "started from a pretrained encoder" in (packed / "docs/README.md").read_text(encoding="utf-8")
