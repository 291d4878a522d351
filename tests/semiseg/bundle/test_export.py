"""What the model zoo checks, and MONAI's exports, on a pack of each kind of bundle."""

import onnxruntime
import pytest
import torch
from monai.bundle import ckpt_export, create_workflow, onnx_export, verify_metadata, verify_net_in_out

import semiseg
from tests.support import BUNDLES, load_stored, read_json, unpack_archive, write_scans

pytestmark = pytest.mark.slow

FILES = {"config_file": "configs/inference.yaml", "meta_file": "configs/metadata.json"}
CHECKPOINT = {"ckpt_file": "models/model.pt", "key_in_ckpt": "model"}
NETWORKS = {
    "vnet": semiseg.VNet,
    "resvnet": semiseg.ResVNet,
    "unet": semiseg.UNet,
    "light": semiseg.LightNet,
    "strided": semiseg.StridedNet,
}


@pytest.fixture(scope="module", params=[*sorted(path.name for path in BUNDLES.iterdir()), "new"])
def pack(request, tmp_path_factory):
    """An extracted pack with the shipped weights, or else with those of a short training run."""
    root, short = tmp_path_factory.mktemp(request.param), {"max_iterations": 20, "device": "cpu"}
    if request.param == "new":
        scans = write_scans(root / "scans")
        bundle = semiseg.new(root / "bundle", scans, method="mcf", classes="wall,$core")
        semiseg.train(bundle, dataset_dir=scans, **short)
    else:
        bundle = semiseg.copy_bundle(request.param, root / "bundle")
    weights = None if (bundle / "models").exists() else semiseg.train(bundle, **short) / "model.pt"
    packed = unpack_archive(semiseg.pack(bundle, root, weights))
    assert ("generated phantoms" in (packed / "docs/README.md").read_text(encoding="utf-8")) == bool(weights)
    return packed


@pytest.fixture(autouse=True)
def _enter_pack_directory(pack, monkeypatch):
    monkeypatch.chdir(pack)


@pytest.fixture
def example(pack):
    """An input of the metadata's shape, and the mean of the members' probabilities, computed without a config."""
    weights = load_stored(pack / "models/model.pt")
    plan, input_format = weights["plan"], read_json(pack / FILES["meta_file"])["network_data_format"]["inputs"]["image"]
    assert input_format["spatial_shape"] == plan["patch_size"]
    shape = (len(plan["patch_size"]), plan["in_channels"], len(plan["label_values"]), plan["width"], plan["levels"])
    members = torch.nn.ModuleList(NETWORKS[name](*shape) for name in plan["networks"]).eval()
    torch.nn.ModuleDict({"members": members}).load_state_dict(weights["model"])
    image = torch.randn(
        1, input_format["num_channels"], *plan["patch_size"], generator=torch.Generator().manual_seed(0)
    )
    with torch.no_grad():
        probabilities = torch.stack([member(image).softmax(dim=1) for member in members])
    assert len(probabilities) == 1 or (probabilities[0] - probabilities[1]).abs().max() > 0.01, (
        "The members' outputs must differ"
    )
    return image, probabilities.mean(dim=0)


def assert_matches(result, expected):
    torch.testing.assert_close(torch.as_tensor(result), expected, rtol=0, atol=1e-4)


def test_the_metadata_meets_the_schema(pack, real_data):
    schema = real_data / "samples" / "meta_schema_20240725.json"
    assert schema.is_file()  # MONAI would download it.
    for bundle in (pack, pack.parents[1] / "bundle"):
        verify_metadata(str(bundle / FILES["meta_file"]), str(schema))


def test_the_network_has_the_stated_inputs_and_outputs():
    verify_net_in_out("network_def", **FILES, device="cpu")


@pytest.mark.parametrize(("config", "kind"), [("train", "train"), ("evaluate", "infer"), ("inference", "infer")])
def test_the_workflows_have_monais_properties(config, kind, tmp_path):
    workflow = create_workflow(config_file=f"configs/{config}.yaml", workflow_type=kind, dataset_dir=tmp_path)
    assert workflow.check_properties() == []


def test_create_workflow_gives_the_trained_network(pack, example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = create_workflow(config_file=str(pack / FILES["config_file"]), workflow_type="infer").network_def
    assert_matches(network.eval()(example[0]), example[1])


def test_torchscript_matches(example, tmp_path):
    ckpt_export("network_def", str(tmp_path / "model.ts"), **FILES, **CHECKPOINT)
    assert_matches(torch.jit.load(tmp_path / "model.ts")(example[0]), example[1])


def test_onnx_matches(example, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # MONAI leaves a copy of the weights there.
    onnx_export("network_def", str(tmp_path / "model.onnx"), **FILES, **CHECKPOINT)
    session = onnxruntime.InferenceSession((tmp_path / "model.onnx").read_bytes())
    assert_matches(session.run(None, {"image": example[0].numpy()})[0], example[1])
