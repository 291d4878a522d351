"""Each format gives its stored voxels and true geometry, and a header is checked against its file."""

import gzip
import json
import struct
import tracemalloc
import zlib

import h5py
import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk

from common.base.errors import InputError
from common.datasets.case import Case
from common.datasets.loading import load_case
from common.io.labels import read_mask
from common.io.readers import read_image
from tests.synthetic_datasets import write_itk

VOXELS = np.random.default_rng(0).integers(0, 250, (12, 10, 6)).astype(np.int16)
LABEL = np.zeros(VOXELS.shape, np.uint8)
LABEL[1:5, 2:6, 1:4], LABEL[7:, 6:, 3:] = 1, 2
AFFINE = nibabel.affines.from_matvec(np.diag([-0.5, 0.75, 2]), [4, -3, 9])


@pytest.mark.parametrize("suffix", [".jpg", ".JPEG", ".bmp", ".tif", ".tiff"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_2d_image_has_its_pixels(tmp_path, suffix, channels):
    rows, columns = np.indices((16, 24))
    pixels = np.uint8([4 * rows + 3 * columns, 200 - 2 * columns, 50 + rows][:channels])
    PIL.Image.fromarray(np.dstack(pixels).squeeze()).save(
        tmp_path / f"a{suffix}", **{"quality": 98} if "j" in suffix.lower() else {}
    )
    image = load_case(Case("a", tmp_path / f"a{suffix}")).image
    np.testing.assert_allclose(image, pixels.swapaxes(1, 2), atol=4 if "j" in suffix.lower() else 0)


@pytest.mark.parametrize(
    "voxels", [np.uint16(VOXELS) * 200, VOXELS - 99, np.float32(VOXELS / 7)], ids=lambda x: str(x.dtype)
)
def test_a_tiff_stack_has_the_spacing_of_its_sidecar(tmp_path, voxels):
    image, label = (
        write_itk(tmp_path / "c_0000.tif", voxels, (1, 1, 1)),
        write_itk(tmp_path / "c.tif", LABEL, (1, 1, 1)),
    )
    assert load_case(Case("c", image)).spacing_mm is None
    (tmp_path / "c.json").write_text(json.dumps({"spacing": [3, 0.2, 0.1]}))
    loaded = load_case(Case("c", image, label))
    assert np.array_equal(loaded.image[0], voxels)
    assert np.array_equal(loaded.label, LABEL)
    assert loaded.spacing_mm == (0.1, 0.2, 3)


@pytest.mark.parametrize(
    ("description", "channel_pages"),
    [
        ("ImageJ=1.54\nimages=6\nchannels=2\nslices=3\nunit=micron\nspacing=2\n", [[0, 2, 4], [1, 3, 5]]),
        (
            '<OME><Pixels DimensionOrder="XYZCT" SizeC="2" PhysicalSizeX="0.25" PhysicalSizeZ="2"/></OME>',
            [[0, 1, 2], [3, 4, 5]],
        ),
    ],
)
def test_a_tiff_hyperstack_has_its_channels_and_calibration(tmp_path, description, channel_pages):
    first, *others = (PIL.Image.fromarray(page) for page in np.uint8(VOXELS.T))
    first.save(tmp_path / "a.tif", save_all=True, append_images=others, description=description, resolution=4)
    loaded = load_case(Case("a", tmp_path / "a.tif"))
    assert np.array_equal(loaded.image, [VOXELS[..., pages] for pages in channel_pages])
    assert loaded.spacing_mm == pytest.approx((0.00025, 0.00025, 0.002))


@pytest.mark.parametrize(
    ("image_class", "name"),
    [
        *((nibabel.MGHImage, name) for name in ("a.mgz", "a.mgh")),
        *((kind, "a.hdr") for kind in (nibabel.AnalyzeImage, nibabel.Spm2AnalyzeImage, nibabel.Nifti1Pair)),
    ],
)
def test_mgz_and_analyze_pair_with_a_nifti_label(tmp_path, image_class, name):
    image_class(VOXELS, AFFINE).to_filename(tmp_path / name)
    nibabel.Nifti1Image(LABEL, AFFINE).to_filename(tmp_path / "label.nii")
    loaded = load_case(Case("a", tmp_path / name, tmp_path / "label.nii"))
    assert np.array_equal(loaded.image[0], VOXELS)
    assert np.array_equal(loaded.label, LABEL)
    assert loaded.spacing_mm == (0.5, 0.75, 2)


@pytest.mark.parametrize("array", [VOXELS, np.float32(VOXELS[..., 0]), np.stack([VOXELS, -VOXELS], -1)], ids=np.ndim)
def test_a_compressed_metaimage_equals_the_uncompressed_one(tmp_path, array):
    image = sitk.GetImageFromArray(array, isVector=array.ndim == 4)
    image.SetSpacing([0.5, 2, 3][: image.GetDimension()])
    sitk.WriteImage(image, tmp_path / "raw.mha")
    sitk.WriteImage(image, tmp_path / "compressed.mhd", useCompression=True)
    expected, actual = (read_image(tmp_path / name, "image") for name in ("raw.mha", "compressed.mhd"))
    assert np.array_equal(actual.array, expected.array)
    assert np.array_equal(actual.affine, expected.affine)


@pytest.mark.parametrize("values", [[0, 1, 2], [0, 3, 7]])
def test_labels_quantised_by_scl_slope_are_rounded(tmp_path, values):
    nibabel.Nifti1Image(np.float64(values)[LABEL], AFFINE, dtype=np.int16).to_filename(tmp_path / "a.nii")
    assert (nibabel.load(tmp_path / "a.nii").get_fdata() % 1).any()
    assert np.array_equal(read_mask(tmp_path / "a.nii").array, np.take(values, LABEL))
    nibabel.Nifti1Image(LABEL * 1.002, AFFINE).to_filename(tmp_path / "b.nii")
    with pytest.raises(InputError, match="whole numbers"):
        read_mask(tmp_path / "b.nii")


@pytest.mark.parametrize("in_layers", [False, True])
def test_segments_that_share_a_name_are_one_class(tmp_path, in_layers):
    label = LABEL.copy()
    label[7:, :3] = 3
    fields = {}
    for index, name in enumerate(["lesion", "liver", "Lesion"]):
        location = {"Name": name, "Layer": index * in_layers, "LabelValue": 1 if in_layers else index + 1}
        fields |= {f"Segment{index}_{key}": value for key, value in location.items()}
    array = np.uint8(label[..., None] == [1, 2, 3]) if in_layers else label
    mask = read_mask(write_itk(tmp_path / "a.seg.nrrd", array, (1, 1, 1), **fields))
    assert mask.segments == {(0, 1): "lesion", (0, 2): "liver"}
    assert np.array_equal(mask.array, np.take([0, 1, 2, 1], label))


# The data of each file holds a fraction of the 1.6 GB that its header declares.
SIZE = (1000, 1000, 200)
DATA = np.random.default_rng(0).bytes(1 << 21)
NRRD = "NRRD0004\ntype: double\ndimension: 3\nsizes: 1000 1000 200\nendian: little\nencoding: {}\n\n"
METAIMAGE = (
    "NDims = 3\nDimSize = 1000 1000 200\nElementType = MET_DOUBLE\nCompressedData = {}\nElementDataFile = LOCAL\n"
)


def create_header(header_class, dtype=np.float64):
    header = header_class()
    header.set_data_dtype(dtype)
    header.set_data_shape(SIZE)
    return header.binaryblock + bytes(4)


TRUNCATED_FILES = {
    "a.nii": lambda: create_header(nibabel.Nifti1Header),
    "tiny.nii.gz": lambda: gzip.compress(create_header(nibabel.Nifti1Header)),
    "complete stream.nii.gz": lambda: gzip.compress(create_header(nibabel.Nifti2Header) + DATA, 0),
    "cut stream.nii.gz": lambda: gzip.compress(create_header(nibabel.Nifti1Header) + DATA, 0)[:-99],
    "a.mgz": lambda: gzip.compress(create_header(nibabel.MGHImage.header_class, np.float32) + DATA, 0),
    "a.hdr": lambda: create_header(nibabel.AnalyzeHeader),
    "raw.nrrd": lambda: NRRD.format("raw").encode() + DATA,
    "gzip.nrrd": lambda: NRRD.format("gzip").encode() + gzip.compress(DATA, 0),
    "raw.mha": lambda: METAIMAGE.format(False).encode() + DATA,
    "zlib.mha": lambda: METAIMAGE.format(True).encode() + zlib.compress(DATA, 0),
}


@pytest.mark.parametrize("name", TRUNCATED_FILES)
def test_a_header_that_declares_more_than_its_file_holds_raises_before_allocation(tmp_path, name):
    (tmp_path / name).write_bytes(TRUNCATED_FILES[name]())
    (tmp_path / "a.img").write_bytes(bytes(100))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"declares [\d,]{11,} bytes, but the file holds"):
            read_image(tmp_path / name, "image")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".tif"])
def test_a_2d_header_that_declares_more_rows_raises(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    PIL.Image.fromarray(np.uint8(np.indices((77, 93)).sum(0))).save(path)
    layout = {".png": ">I", ".jpg": ">H"}.get(suffix, "<I")
    data = bytearray(path.read_bytes().replace(struct.pack(layout, 77), struct.pack(layout, 60000), 1))
    if suffix == ".png":
        data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    path.write_bytes(data)
    with pytest.raises(InputError, match="but the file holds"):
        read_image(path, "image")


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_an_unwritten_hdf5_dataset_raises(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("image", SIZE, np.float64, **options)
    with pytest.raises(InputError, match="but the file holds"):
        read_image(tmp_path / "a.h5", "image")


@pytest.mark.parametrize("fraction", [0.4, 0.8])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_tiff_stack_raises(tmp_path, fraction):
    path = write_itk(tmp_path / "a.tif", VOXELS, (1, 1, 1))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_image(path, "image")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("samples", [3, 4])
def test_16_bit_colour_images_keep_their_low_bits(tmp_path, suffix, samples):
    pixels = np.random.default_rng(0).integers(0, 4096, (10, 12, samples), np.uint16)
    sitk.WriteImage(sitk.GetImageFromArray(pixels, isVector=True), path := tmp_path / f"a{suffix}")
    assert np.array_equal(load_case(Case("a", path)).image, pixels[..., :3].T)
