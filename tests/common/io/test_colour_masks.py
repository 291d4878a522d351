"""A 2D mask gives the structures that it displays, with the same values in every file of a dataset."""

import io
import os

import numpy as np
import PIL.Image
import pytest
from scipy.ndimage import gaussian_filter

from common.base.errors import InputError
from common.datasets.case import Case
from common.datasets.loading import check_not_mask, load_case
from common.io.labels import read_mask
from common.io.readers import describe_external_inputs

ROWS, COLUMNS = np.indices((48, 60))
DISC = (ROWS - 20) ** 2 + (COLUMNS - 18) ** 2 < 130
BAR = (abs(COLUMNS - 45) < 6) & (ROWS > 9)
CLASSES = np.uint8(DISC + 2 * BAR)
BLACK, WHITE, RED, GREEN, ORANGE = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 255, 0), (230, 120, 10)
NOISE = np.random.default_rng(0).integers(0, 256, DISC.shape, np.uint8)


def save_pixels(path, pixels, **options):
    PIL.Image.fromarray(np.uint8(pixels)).save(path, **options)
    return path


def save_indexed(path, indices, palette, **options):
    path.parent.mkdir(exist_ok=True)
    image = PIL.Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).tobytes())
    image.save(path, **options)
    return path


def read_values(path):
    return read_mask(path).array[..., 0].T


def blur_mask(mask, sigma):
    return np.rint(gaussian_filter(255.0 * mask, sigma))


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
@pytest.mark.parametrize("mask", [DISC, ~BAR, DISC & BAR], ids=["disc", "most of the image", "empty"])
def test_white_is_foreground_in_an_adaptive_palette(tmp_path, mask, suffix):
    image = PIL.Image.fromarray(np.uint8(255 * mask)).convert("RGB").convert("P", palette=PIL.Image.Palette.ADAPTIVE)
    image.save(tmp_path / f"a{suffix}")
    assert np.array_equal(read_values(tmp_path / f"a{suffix}"), 255 * mask)


@pytest.mark.parametrize(("colour", "value"), [(WHITE, 255), (RED, 1)])
def test_a_full_mask_is_foreground_if_its_palette_has_no_black(tmp_path, colour, value):
    save_indexed(tmp_path / "a.png", ~DISC, [colour, BLACK])
    assert (read_values(save_indexed(tmp_path / "b.png", 0 * DISC, [colour])) == value).all()


def test_a_conflicting_palette_changes_the_external_inputs_of_its_neighbours(tmp_path):
    path = save_indexed(tmp_path / "a.png", CLASSES, [BLACK, GREEN, RED])
    before = describe_external_inputs(path)
    save_indexed(tmp_path / "b.png", CLASSES, [BLACK, RED, GREEN])
    os.utime(tmp_path, (0, 0))  # The clock can be too coarse to tell the two writes apart.
    assert describe_external_inputs(path) != before


@pytest.mark.parametrize("pattern", ["labels/{}.png", "p{}/mask.png"])
@pytest.mark.parametrize("third", [[RED, GREEN, BLACK], [BLACK, RED, GREEN]])
def test_a_colour_has_one_value_in_palettes_of_any_order(tmp_path, pattern, third):
    files = [
        (np.uint8([0, 2, 1])[CLASSES], [BLACK, GREEN, RED]),
        (BAR, [BLACK, GREEN]),
        (np.uint8([third.index(colour) for colour in (BLACK, RED, GREEN)])[CLASSES], third),
    ]
    paths = [save_indexed(tmp_path / pattern.format(index), *file) for index, file in enumerate(files)]
    for path, expected in zip(paths, [CLASSES, 2 * BAR, CLASSES], strict=True):
        assert np.array_equal(read_values(path), expected)


@pytest.mark.parametrize(
    ("palette", "options"),
    [
        ([BLACK, GREEN, RED], {}),
        ([BLACK, (128, 0, 0), (0, 128, 0), *[ORANGE] * 253], {}),
        ([WHITE, ORANGE, GREEN], {}),
        ([WHITE, BLACK, GREEN], {}),
        ([WHITE, BLACK, GREEN], {"transparency": 0}),
        ([BLACK, BLACK, BLACK], {}),
    ],
)
def test_a_shared_palette_keeps_its_indices(tmp_path, palette, options):
    labels = [CLASSES, 2 * BAR, 0 * BAR]
    paths = [save_indexed(tmp_path / f"{index}.png", label, palette, **options) for index, label in enumerate(labels)]
    for path, expected in zip(paths, labels, strict=True):
        assert np.array_equal(read_values(path), expected)


@pytest.mark.parametrize("mask", [DISC, BAR, DISC & BAR], ids=["disc", "bar", "empty"])
@pytest.mark.parametrize(("colour", "value"), [(WHITE, 255), (BLACK, 255), ((255,), 255), (RED, 1)])
def test_a_shape_in_the_alpha_channel_is_the_foreground(tmp_path, mask, colour, value):
    pixels = np.dstack([np.full((*mask.shape, len(colour)), colour), 255 * mask])
    assert np.array_equal(read_values(save_pixels(tmp_path / "a.png", pixels)), value * mask)


@pytest.mark.parametrize("background", [BLACK, WHITE])
def test_each_colour_is_one_class_whichever_a_file_contains(tmp_path, background):
    colours, image = np.uint8([background, RED, ORANGE]), save_pixels(tmp_path / "scan.png", NOISE)
    both = load_case(Case("a", image, save_pixels(tmp_path / "a.png", colours[CLASSES])))
    (value,) = np.unique(both.label.T[BAR])
    assert value > 1
    assert np.array_equal(both.label.T, DISC + value * BAR)
    assert np.array_equal(read_values(save_pixels(tmp_path / "b.bmp", colours[2 * BAR])), value * BAR)
    assert f"its label's colour #e6780a is read as the value {value}" in both.warnings


@pytest.mark.parametrize("pattern", ["labels/{}.png", "p{}/mask.bmp"])
@pytest.mark.parametrize("mode", ["RGB", "P", "smallest"])
def test_white_is_the_background_of_every_mask_in_a_dataset_on_white(tmp_path, pattern, mode):
    labels = [0 * CLASSES, CLASSES, 1 * DISC, 2 * BAR]
    paths = [tmp_path / pattern.format(index) for index in range(len(labels))]
    for path, label in zip(paths, labels, strict=True):
        path.parent.mkdir(exist_ok=True)
        image = PIL.Image.fromarray(np.uint8([WHITE, RED, BLACK])[label])
        file_mode = mode if mode != "smallest" else "RGB" if 1 in label else "L" if label.any() else "1"
        image.convert(file_mode, palette=PIL.Image.Palette.ADAPTIVE).save(path)
    for path, label in zip(paths, labels, strict=True):
        assert np.array_equal(read_values(path), np.uint8([0, 1, 255])[label])


@pytest.mark.parametrize(("label", "expected"), [(0 * DISC, 255 + 0 * DISC), (1 * DISC, 255 - 254 * DISC)])
def test_white_is_a_class_in_a_dataset_on_black(tmp_path, label, expected):
    for index in range(3):
        save_pixels(tmp_path / f"{index}.png", np.uint8([BLACK, RED, WHITE])[CLASSES])
    assert np.array_equal(read_values(save_pixels(tmp_path / "a.png", np.uint8([WHITE, RED])[label])), expected)


@pytest.mark.parametrize(("backgrounds", "label"), [([], 0 * CLASSES), ([BLACK], CLASSES), ([BLACK, WHITE], 2 * BAR)])
def test_a_white_border_is_rejected_if_the_dataset_shows_no_background(tmp_path, backgrounds, label):
    for index, background in enumerate(backgrounds):
        save_pixels(tmp_path / f"{index}.png", np.uint8([background, RED, GREEN])[CLASSES])
    with pytest.raises(InputError, match="whether its background is white or black"):
        read_mask(save_pixels(tmp_path / "a.png", np.uint8([WHITE, RED, BLACK])[label]))


@pytest.mark.parametrize("label", [CLASSES, 0 * CLASSES])
def test_a_black_border_is_rejected_in_a_dataset_on_white(tmp_path, label):
    for index in range(4):
        save_pixels(tmp_path / f"{index}.png", np.uint8([WHITE, RED, BLACK])[CLASSES])
    with pytest.raises(InputError, match="4 have colours on white"):
        read_mask(save_pixels(tmp_path / "a.png", np.uint8([BLACK, RED, GREEN])[label]))


@pytest.mark.parametrize(("name", "label"), [("a.png", CLASSES), ("a.bmp", COLUMNS // 10)])
def test_small_values_in_the_red_channel_are_label_values(tmp_path, name, label):
    assert np.array_equal(read_values(save_pixels(tmp_path / name, np.dstack([label, 0 * label, 0 * label]))), label)


@pytest.mark.parametrize(("mask", "quality"), [(DISC, 60), (DISC | BAR, 95)])
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_jpeg_noise_is_removed_from_a_two_level_mask(tmp_path, mask, quality, suffix):
    path = save_pixels(tmp_path / "a.jpg", 255 * np.dstack([mask] * 3), quality=quality)
    with PIL.Image.open(io.BytesIO(path.read_bytes())) as image:
        assert len(np.unique(image)) > 4
        if suffix == ".png":
            image.save(path := path.with_suffix(suffix))
    assert np.array_equal(read_values(path), 255 * mask)
    with pytest.raises(InputError, match="looks like a mask"):
        check_not_mask(Case("a", path), load_case(Case("a", path)))


def test_a_coloured_jpeg_mask_has_the_value_of_its_colour(tmp_path):
    path = save_pixels(tmp_path / "a.jpg", np.uint8([BLACK, GREEN])[1 * DISC], quality=85)
    assert np.array_equal(read_values(path), 2 * DISC)


def test_classes_near_0_and_255_are_not_taken_for_noise(tmp_path):
    label = np.uint8([0, 1, 2, 253, 254, 255])[COLUMNS // 10]
    assert np.array_equal(read_values(save_pixels(tmp_path / "a.png", label)), label)


@pytest.mark.parametrize("colours", [[0, 128, 255], [0, 1, 2], [BLACK, RED, GREEN]])
def test_a_jpeg_mask_of_several_classes_raises(tmp_path, colours):
    with pytest.raises(InputError, match="Export it as PNG"):
        read_mask(save_pixels(tmp_path / "a.jpg", np.uint8(colours)[CLASSES]))


@pytest.mark.parametrize("sigma", [0.4, 1.5])
@pytest.mark.parametrize("encoding", ["grey", "colour", "alpha", "palette"])
def test_an_anti_aliased_mask_raises(tmp_path, encoding, sigma):
    grey, path = blur_mask(DISC, sigma), tmp_path / "a.png"
    if encoding == "palette":
        levels, indices = np.unique(grey, return_inverse=True)
        save_indexed(path, indices, np.repeat(levels, 3))
    else:
        channels = {"grey": [grey] * 3, "colour": [grey, 0 * grey, 0 * grey], "alpha": [0 * grey + 255, grey]}
        save_pixels(path, np.dstack(channels[encoding]))
    with pytest.raises(InputError, match="without smoothing"):
        read_mask(path)


@pytest.mark.parametrize(
    ("names", "expected", "expected_names"),
    [(["", "", ""], 255 * (DISC | BAR), {}), (["cyst", "duct", "Cyst"], CLASSES, {1: "cyst", 2: "duct"})],
)
def test_mask_files_of_one_class_are_merged(tmp_path, names, expected, expected_names):
    parts = [DISC & (ROWS < 22), BAR, DISC & (ROWS > 18)]
    paths = [save_pixels(tmp_path / f"{index}.png", 255 * part) for index, part in enumerate(parts)]
    image = save_pixels(tmp_path / "scan.png", NOISE)
    loaded = load_case(Case("a", image, paths[0], structures=tuple(zip(names, paths, strict=True))))
    assert np.array_equal(loaded.label.T, expected)
    assert loaded.names == expected_names


@pytest.mark.parametrize(("zoom", "banner"), [(2, 60), (4, (40, 40, 90))])
def test_an_ultrasound_screen_capture_is_not_a_mask(tmp_path, zoom, banner):
    speckle = np.random.default_rng(zoom).rayleigh(35, (40, 50)).clip(0, 255).repeat(zoom, 0).repeat(zoom, 1)
    pixels = np.dstack([speckle] * 3)
    pixels[:, : 12 * zoom], pixels[: 14 * zoom] = 0, banner
    case = Case("a", save_pixels(tmp_path / "a.png", pixels))
    check_not_mask(case, load_case(case))
    case = Case("b", save_pixels(tmp_path / "b.png", ROWS // 8 * 6 + COLUMNS // 10))
    with pytest.raises(InputError, match="looks like a mask"):
        check_not_mask(case, load_case(case))


@pytest.mark.parametrize("has_palette", [True, False])
def test_classes_drawn_as_thin_lines_are_not_taken_for_anti_aliasing(tmp_path, has_palette):
    lines, palette = (ROWS == 5) + 2 * (ROWS == 15) + 3 * (ROWS == 25), np.array([BLACK, RED, GREEN, (255, 255, 0)])
    path = tmp_path / "a.png"
    path = save_indexed(path, lines, palette) if has_palette else save_pixels(path, palette[lines])
    assert np.array_equal(read_values(path), lines)
