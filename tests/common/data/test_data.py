import inspect
import shutil
import stat
from collections import Counter
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.transforms import Compose, RandFlipd, RandShiftIntensityd

from common.data.batch import BatchLoader
from common.data.cache import PreprocessedCase
from common.datasets import loading
from common.datasets.synthetic import make_phantom
from common.io.geometry import ResamplingGeometry
from common.transforms.spatial import resize_nearest
from semiseg import (
    InputError,
    NormalizeScand,
    RandAppearanced,
    RandPatchd,
    RandTurnedd,
    RandWarpedPatchd,
    ResizeToPatchd,
)
from tests.support import (
    TINY_SETTINGS,
    build_component,
    have_same_weights,
    read_case,
    read_json,
    read_split,
    write_case,
    write_list,
)


def get_case_names(split):
    return [" ".join(case.name for case in cases) for cases in split.subsets.values()]


def test_the_first_cases_are_labelled_and_the_last_held_out(data):
    split = read_split(data, "standard", None, num_labeled=2, num_validation=1)
    assert get_case_names(split) == ["c0 c1", "c2 c3", "c4", "c5 c6"]
    assert [case.label for case in split.unlabeled] == [None, None]


def test_folds_and_the_nested_layout(data):
    for case in data.glob("c?"):
        shutil.move(case, data / "2018LA_Seg_Training Set" / case.name)
    write_list(data / "Flods" / "train2.list", "c6 c5 c4")
    write_list(data / "Flods" / "test2.list", "c0")
    assert get_case_names(read_split(data, "standard", 2, 1, 0)) == ["c6", "c5 c4", "", "c0"]
    with pytest.raises(InputError, match=r"fold: LA has no fold 7, .*train7\.list"):
        read_split(data, "standard", 7, 1, 0)


@pytest.mark.parametrize("text", ["\ufeffc0\r\nc1\r\n", "\nc0 \n\n\tc1", "c0\rc1\r"])
def test_lists_may_have_a_bom_and_any_line_ending(data, text):
    (data / "train.list").write_bytes(text.encode())
    assert get_case_names(read_split(data, "standard", None, 1, 0))[:2] == ["c0", "c1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"c0\nx\ny", "(?s)'x' has no.*'y' has no"),
        (b"c0\nc0", "listed 2 times"),
        (b"\n", "lists no case"),
        (b"c0", "num_labeled: is 2, but there are 1"),
        ("c0\nc1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_errors_in_lists_are_reported(data, content, message):
    (data / "train.list").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_split(data, "standard", None, 2, 0)


def test_all_invalid_scans_are_reported_at_once_before_training(train, data, bundle):
    image, label = read_case(data, "c0")
    write_case(data, "c0", image, label * 0.5)
    write_case(data, "c1", image, label[1:])
    write_case(data, "c2", 0 * image)
    (data / "c3" / "mri_norm2.h5").write_bytes((data / "c3" / "mri_norm2.h5").read_bytes()[:999])
    write_case(data, "c4", np.stack([[image] * 9] * 2))
    write_case(data, "c5", image, label * 3)
    write_case(data, "c6", image)
    with pytest.raises(InputError) as error:
        train()
    causes = [
        "whole numbers",
        "not overlay",
        "every voxel",
        "truncated",
        "1 channel",
        "values [3]",
        "no dataset 'label'",
    ]
    for index, (line, cause) in enumerate(zip(str(error.value).splitlines()[1:], causes, strict=True)):
        assert f"c{index}" in line
        assert cause in line
    assert not (bundle / "runs").exists()


def test_each_scan_is_decoded_once_until_it_changes(train, data, tmp_path, monkeypatch):
    reads, read_image = Counter(), loading.read_image
    monkeypatch.setattr(
        loading, "read_image", lambda path, *rest: reads.update([path.parent.name]) or read_image(path, *rest)
    )
    first = train(cache_dir=tmp_path / "cache")
    train(cache_dir=tmp_path / "cache", seed=1)
    assert list(reads.values()) == [1] * 7

    image, label = read_case(data, "c0")
    write_case(data, "c0", image, 1 - label)
    assert not have_same_weights(first, train(cache_dir=tmp_path / "cache"))
    assert reads["c0"] == 2
    assert reads.total() == 8


def test_the_cache_is_private_and_recreates_damaged_entries(train, tmp_path):
    first = train(cache_dir=tmp_path / "cache", output_dir=tmp_path / "first")
    entries = list((tmp_path / "cache" / "scans").iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in entries} == {0o600}
    for entry in entries:
        entry.unlink()
        entry.write_text("damaged")
    assert have_same_weights(first, train(cache_dir=tmp_path / "cache", output_dir=tmp_path / "second"))


def test_a_changed_preprocessing_is_not_served_from_the_cache(train):
    clip = {"_target_": "ThresholdIntensityd", "keys": "image", "threshold": "@floor"}
    first, second = (train(floor=floor, **{"train#preprocessing#transforms#1": clip}) for floor in (0, 300))
    assert not have_same_weights(first, second)
    assert not have_same_weights(train(normalization="none"), train())


def test_a_datalist_can_replace_dataset_dir(train, data):
    files = [str(data / f"c{index}" / "mri_norm2.h5") for index in range(5)]
    items = [{"image": file, "label": file} for file in files[:2]] + [{"image": file} for file in files[2:]]
    run = train(dataset_dir=None, **{"train#dataset#data": items})
    assert read_json(run / "settings.json")["recipe"] == "paper"
    assert have_same_weights(run, train())
    with pytest.raises(InputError, match="either dataset_dir"):
        train(**{"train#dataset#data": items})
    with pytest.raises(InputError, match="have no label"):
        train(dataset_dir=None, **{"train#dataset#data": items[:2], "validate#dataset#data": items[2:]})
    with pytest.raises(InputError, match="no case has a label"):
        train(dataset_dir=None, **{"train#dataset#data": []})


def test_zscore_once_normalises_raw_scans_only():
    raw = torch.rand(1, 9, 9) * 255
    zscored = (raw - raw.mean()) / raw.std(correction=0)
    normalise = NormalizeScand("image", "zscore_once")
    torch.testing.assert_close(normalise({"image": raw})["image"], zscored)
    assert torch.equal(normalise({"image": zscored[:, :4]})["image"], zscored[:, :4])


def test_patches_stay_aligned_and_cover_every_position():
    image = torch.arange(1.0, 1 + 7 * 4).view(1, 7, 4)
    crop = RandPatchd(["image", "label"], (4, 4)).set_random_state(0)
    seen = set()
    for _ in range(400):
        patch = crop({"image": image, "label": image.byte()})
        assert patch["image"].shape == (1, 4, 4)
        assert torch.equal(patch["image"], patch["label"].float())
        seen.add(patch["image"].numpy().tobytes())
    assert len(seen) == 4 * 7  # The second axis is no longer than the patch, so it gains 3 voxels at each end.


def create_cases(images):
    grid = ResamplingGeometry.create_identity((16, 16))
    return [PreprocessedCase("", None, None, image, (image > 0.5).byte(), None, None, grid, "", "") for image in images]


@pytest.mark.parametrize("patch", [(16, 16), (8, 8, 8)])
@pytest.mark.parametrize("kind", [RandAppearanced, RandPatchd, RandTurnedd, RandWarpedPatchd, ResizeToPatchd])
def test_transforms_that_receive_cached_tensors_leave_them_unchanged(kind, patch):
    arguments = {"keys": ("image", "label"), "patch_size": patch, "rotation": 20, "prob": 0.5, "plain_weak": True}
    arguments |= {RandAppearanced: {"keys": "image"}, RandTurnedd: {"rotation": 20 * (len(patch) == 2)}}.get(kind, {})
    transform = kind(**{name: arguments[name] for name in arguments.keys() & inspect.signature(kind).parameters})
    scans = create_cases(torch.rand(4, 1, 24, 24, 24))
    before, augmentation = deepcopy(scans), Compose([transform, RandPatchd(("image", "label"), patch)])
    batches = BatchLoader(
        build_component("settings", **TINY_SETTINGS | {"patch_size": list(patch)}), augmentation, scans[:2], scans[2:]
    )
    for batch in map(batches, range(8)):
        for tensor in filter(torch.is_tensor, vars(batch).values()):
            tensor.zero_()
    for scan, original in zip(scans, before, strict=True):
        assert torch.equal(scan.image, original.image)
        assert torch.equal(scan.label, original.label)


@pytest.mark.parametrize("patch", [(16, 16), (8, 8, 8)])
@pytest.mark.parametrize("kind", ["crop", "resize", "warp", "plain_weak", "monai"])
def test_in_a_batch_of_cases_of_different_sizes_each_label_stays_on_its_image(kind, patch):
    """Case i holds only 10 i and 10 i + 1, so every voxel of a patch shows its case and its label."""
    keys, random = ("image", "label"), torch.Generator().manual_seed(0)
    blocks = [torch.rand(1, *[3 + index] * len(patch), generator=random) > 0.5 for index in range(4)]
    labels = [
        resize_nearest(block.byte(), [40 - 5 * index, 22 + 9 * index, 30][: len(patch)])
        for index, block in enumerate(blocks)
    ]
    images = [10.0 * (index + 1) + label for index, label in enumerate(labels)]
    cases = [replace(case, label=label) for case, label in zip(create_cases(images), labels, strict=True)]
    rotate, warp = (
        RandTurnedd(keys, 0.5, 20 * (len(patch) == 2)),
        RandWarpedPatchd(keys, patch, 30, True, kind == "plain_weak"),
    )
    transforms = {
        "crop": [rotate, RandPatchd(keys, patch)],
        "resize": [rotate, ResizeToPatchd(keys, patch)],
        "monai": [RandFlipd(keys, 0.5, allow_missing_keys=True), warp, RandShiftIntensityd("image", 1e-4, prob=1)],
    }.get(kind, [warp])
    settings = build_component("settings", **TINY_SETTINGS | {"patch_size": list(patch)})
    for batch in map(BatchLoader(settings, Compose(transforms), cases[:2], cases[2:]), range(6)):
        assert sorted((batch.images.flatten(1).amax(1) / 10).round().tolist()) == [1, 2, 3, 4]
        for image, label in zip(batch.labeled_images[:, 0], batch.labels, strict=True):
            offsets = image - 10 * (image.max() / 10).round()
            is_exact = (offsets.abs() < 0.01) | ((offsets - 1).abs() < 0.01)  # Neither padding nor interpolated.
            assert is_exact.float().mean() > 0.1
            assert (offsets.round() == label)[is_exact].float().mean() > 0.99
        if kind == "plain_weak":
            is_inside = batch.sampling_grid.abs().amax(-1) < 0.85
            moved = batch.from_weak(batch.weak)[:, 0]
            torch.testing.assert_close(moved[is_inside], batch.unlabeled_images[:, 0][is_inside], atol=1e-2, rtol=0)


def test_each_pass_draws_every_scan_once_and_leaves_the_cases_unchanged():
    def create_constant_cases(values):
        return create_cases(torch.full((1, 16, 16), float(value)) for value in values)

    in_place = Compose([lambda item: item | {"image": item["image"].add_(10)}])
    batches = BatchLoader(
        build_component("settings", **TINY_SETTINGS),
        in_place,
        create_constant_cases(range(3)),
        create_constant_cases(range(3, 9)),
    )
    drawn = torch.stack([batches(iteration).images[:, 0, 0, 0] for iteration in range(6)]) - 10
    assert drawn[:, :2].reshape(4, 3).sort().values.tolist() == [[0, 1, 2]] * 4
    first_pass, second_pass = drawn[:, 2:].reshape(2, 6).tolist()
    assert sorted(first_pass) == sorted(second_pass) == [3, 4, 5, 6, 7, 8]
    assert first_pass != second_pass


def test_no_threshold_finds_a_phantoms_target():
    for seed in range(4):
        (image,), label = make_phantom(seed, (34, 34, 34), 1, 2)
        masks = [image > threshold for threshold in np.quantile(image, np.linspace(0, 1, 100))]
        assert max(2 * (mask & (label == 1)).sum() / (mask.sum() + label.sum()) for mask in masks) < 0.65


def test_a_lazy_monai_transform_is_applied():
    cases, settings = create_cases(torch.rand(1, 1, 16, 16)), build_component("settings", **TINY_SETTINGS)
    flip = RandFlipd("image", prob=1, spatial_axis=0, lazy=True)
    assert torch.equal(BatchLoader(settings, Compose([flip]), cases, [])(0).images[0], cases[0].image.flip(1))


@pytest.mark.parametrize(
    "transform", [RandAppearanced("imgae"), RandPatchd("imgae", (16, 16)), RandPatchd("image", (8, 8, 8))]
)
def test_a_misconfigured_batch_transform_is_named(transform):
    cases, settings = create_cases(torch.rand(1, 1, 16, 16)), build_component("settings", **TINY_SETTINGS)
    with pytest.raises(InputError, match=f"train#augmentation failed in {type(transform).__name__}"):
        BatchLoader(settings, Compose([transform]), cases, [])(0)
