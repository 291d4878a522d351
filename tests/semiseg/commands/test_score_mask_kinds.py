"""`semiseg score` and `semiseg check` on masks with palettes, transparency, colours and named segments."""

import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
from medpy.metric import binary

import semiseg

COLOURS = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])
REFERENCE = np.zeros((24, 20), np.uint8)
REFERENCE[3:11, 4:12], REFERENCE[14:20, 6:16] = 1, 2
PREDICTION = np.roll(REFERENCE, (2, 1), (0, 1))
EXPECTED_DICE = {str(value): binary.dc(value == PREDICTION, value == REFERENCE) for value in (1, 2)}


def encode_palette(mask):
    image = PIL.Image.fromarray(np.uint8(mask == 0)).convert("P")
    image.putpalette([255, 255, 255, 0, 0, 0])
    return image


def encode_alpha(mask):
    return PIL.Image.fromarray(np.dstack([np.full((*mask.shape, 3), 255, np.uint8), np.uint8(255) * (mask > 0)]))


def save_image(path, image):
    path.parent.mkdir(exist_ok=True)
    image.save(path)
    return path


def write_mask(path, mask, names=None):
    """`names` has the names of the values 1 and 2, in the order in which the file numbers them."""
    path.parent.mkdir(exist_ok=True)
    is_exchanged = bool(names) and names[0].lower() == "spleen"
    image = sitk.GetImageFromArray(np.stack([np.uint8([0, 2, 1])[mask] if is_exchanged else mask] * 2))
    for index, name in enumerate(names or ()):
        for key, value in {"Name": name, "LabelValue": index + 1, "Layer": 0}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, path)


def get_dice_by_class(summary):
    return {value: entry["mean"]["dice"] for value, entry in summary["classes"].items()}


@pytest.mark.parametrize("encode", [encode_palette, encode_alpha])
@pytest.mark.parametrize("encoded_index", [0, 1])
def test_the_drawn_shape_is_scored(tmp_path, encode, encoded_index):
    masks = PREDICTION, REFERENCE
    images = [PIL.Image.fromarray(np.uint8(255) * (mask > 0)) for mask in masks]
    images[encoded_index] = encode(masks[encoded_index])
    summary = semiseg.score(*(save_image(tmp_path / str(index) / "x.png", image) for index, image in enumerate(images)))
    assert get_dice_by_class(summary) == pytest.approx({"255": binary.dc(*masks)})


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_each_colour_is_a_class_and_the_mapping_is_shown(tmp_path, mode):
    prediction = save_image(tmp_path / "prediction.png", PIL.Image.fromarray(PREDICTION))
    noise = np.random.default_rng(0).integers(0, 255, REFERENCE.shape, np.uint8)
    (data := tmp_path / "data").mkdir()
    save_image(data / "images" / "x.png", PIL.Image.fromarray(noise))
    image = PIL.Image.fromarray(COLOURS[REFERENCE]).convert(mode, palette=PIL.Image.Palette.ADAPTIVE)
    summary = semiseg.score(prediction, save_image(data / "masks" / "x.png", image))
    assert get_dice_by_class(summary) == pytest.approx(EXPECTED_DICE)
    for messages in (summary["notes"], semiseg.check(data, tmp_path / "check").warnings):
        assert any("#00ff00 is read as the value 2" in message for message in messages)


@pytest.mark.parametrize("predicted_names", [("Spleen", "Liver"), None])
def test_segments_are_matched_by_name(tmp_path, predicted_names):
    predictions, references = tmp_path / "predictions", tmp_path / "references"
    for case, names in {"a": ("liver", "spleen"), "b": ("spleen", "liver")}.items():
        write_mask(references / f"{case}.seg.nrrd", REFERENCE, names)
        write_mask(predictions / f"{case}.nrrd", PREDICTION, predicted_names)
    if not predicted_names:
        with pytest.raises(semiseg.InputError, match="the segment 'spleen' is 1, but 2 elsewhere"):
            semiseg.score(predictions, references)
        (predictions / "volumes.csv").write_text("case,class,name\na,1,liver\na,2,spleen\n")
    assert get_dice_by_class(semiseg.score(predictions, references)) == pytest.approx(EXPECTED_DICE)


def test_slicers_default_names_are_compared_by_value_and_other_names_are_not(tmp_path):
    write_mask(tmp_path / "reference.nrrd", REFERENCE, ("liver", "spleen"))
    write_mask(tmp_path / "default.nrrd", PREDICTION, ("Segment_1", "Segment_2"))
    write_mask(tmp_path / "other.nrrd", PREDICTION, ("heart", "aorta"))
    summary = semiseg.score(tmp_path / "default.nrrd", tmp_path / "reference.nrrd")
    assert get_dice_by_class(summary) == pytest.approx(EXPECTED_DICE)
    with pytest.raises(semiseg.InputError, match=r"\(heart\).*\(liver\)"):
        semiseg.score(tmp_path / "other.nrrd", tmp_path / "reference.nrrd")


@pytest.mark.parametrize("names", [("a_mask", "a_mask_1"), ("a-seg1", "a-seg2")])
def test_numbered_reference_masks_are_scored_as_their_union(tmp_path, names):
    lesions = np.zeros((2, 16, 16), np.uint8)
    lesions[0, 2:6, 2:6] = lesions[1, 9:14, 8:12] = 255
    files = {
        "predictions/a": lesions.max(0),
        f"references/{names[0]}": lesions[0],
        f"references/{names[1]}": lesions[1],
    }
    for name, mask in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        PIL.Image.fromarray(mask).save(tmp_path / f"{name}.png")
    summary = semiseg.score(tmp_path / "predictions", tmp_path / "references")
    assert (summary["mean"]["dice"], summary["num_cases"]) == (1, 1)
    assert ["merged into one class" in note for note in summary["notes"]] == [True]


@pytest.mark.parametrize("second_name", ["a_seg", "mask_a"])
def test_two_predictions_for_one_reference_raise(tmp_path, second_name):
    for name in ("predictions/a", f"predictions/{second_name}", "references/a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        PIL.Image.fromarray(np.tri(8, dtype=np.uint8)).save(tmp_path / f"{name}.png")
    with pytest.raises(semiseg.InputError, match="both predictions for"):
        semiseg.score(tmp_path / "predictions", tmp_path / "references")
