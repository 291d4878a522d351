"""Colour files of 16 bits per sample keep their values."""

import numpy as np
import pytest
import SimpleITK as sitk

from common.base.errors import InputError
from common.io.labels import read_mask
from common.io.readers import read_image

CLASSES = np.indices((12, 18))[1] // 6


def save_pixels(path, pixels):
    sitk.WriteImage(sitk.GetImageFromArray(np.uint16(pixels), isVector=True), path)
    return path


@pytest.mark.parametrize(("name", "classes"), [("a.png", CLASSES), ("a.tif", np.stack([CLASSES, 2 - CLASSES]))])
@pytest.mark.parametrize(
    ("colours", "expected"),
    [
        ([(1, 1, 1), (2, 2, 2)], [1, 2]),
        ([(300, 300, 300), (301, 301, 301)], [300, 301]),
        ([(1, 0, 0), (2, 0, 0)], [1, 2]),
        ([(65535, 0, 0), (65535, 65535, 65535)], [1, 255]),
    ],
)
def test_a_16_bit_colour_label_keeps_its_classes(tmp_path, name, classes, colours, expected):
    path = save_pixels(tmp_path / name, np.array([(0, 0, 0), *colours])[classes])
    assert np.array_equal(read_mask(path).array.T.squeeze(), np.array([0, *expected])[classes])


@pytest.mark.parametrize("colours", [[(65535, 1, 0), (65535, 2, 0)], [(0, 300, 0), (0, 0, 300)]])
def test_colours_that_need_16_bits_are_rejected(tmp_path, colours):
    with pytest.raises(InputError, match="16-bit colours"):
        read_mask(save_pixels(tmp_path / "a.png", np.array([(0, 0, 0), *colours])[CLASSES]))


@pytest.mark.parametrize("shape", [(2, 6, 7, 3), (5, 9, 4, 4)])
def test_a_16_bit_colour_stack_keeps_its_intensities(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(0, 65536, shape)
    array = read_image(save_pixels(tmp_path / "a.tif", pixels), "image").array
    assert np.array_equal(array.swapaxes(0, 2), pixels[..., :3])
