"""Small synthetic files in the formats of datasets that cannot be committed."""

import h5py
import numpy as np
import SimpleITK as sitk


def write_h5(path, image, label=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["image"] = image
        if label is not None:
            file["label"] = label


def write_dicom(directory, hounsfield, spacing_mm=(1.0, 1.0, 1.0), suffix=".dcm", **tags):
    """Write a CT series of an array (x, y, z) in LPS order. As in Pancreas-CT, the first file is nearest the head."""
    import pydicom  # The GPU tests run without it.
    from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

    directory.mkdir(parents=True, exist_ok=True)
    series, slice_count = generate_uid(), hounsfield.shape[2]
    for index in range(slice_count):
        file = pydicom.Dataset()
        file.file_meta = pydicom.dataset.FileMetaDataset()
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        file.SOPClassUID, file.SOPInstanceUID, file.SeriesInstanceUID = CTImageStorage, generate_uid(), series
        file.Modality, file.InstanceNumber = "CT", slice_count - index
        file.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        file.ImagePositionPatient = [0, 0, index * spacing_mm[2]]
        file.PixelSpacing = [spacing_mm[1], spacing_mm[0]]
        file.RescaleIntercept, file.RescaleSlope = -1024, 1
        file.set_pixel_data((hounsfield[..., index].T + 1024).astype(np.uint16), "MONOCHROME2", 16)
        file.update(tags)
        file.save_as(directory / f"1-{slice_count - index}{suffix}", enforce_file_format=True)
    return directory


def make_abdomen(seed, size=(48, 44, 24), centre=(0.4, 0.55, 0.3)):
    """Hounsfield units and a label: a gland in fat, and a larger organ of the same density at the other end."""
    random = np.random.default_rng(seed)
    position = np.stack(np.meshgrid(*(np.linspace(0, 1, length) for length in size), indexing="ij"), axis=-1)
    label = np.linalg.norm((position - centre) / (0.25, 0.15, 0.15), axis=-1) < 1
    organ = np.linalg.norm((position - (0.5, 0.5, 0.95)) / (0.6, 0.6, 0.3), axis=-1) < 1
    image = np.where(label | organ, 110, -90) + 20 * random.standard_normal(size)
    return image.astype(np.int16), label.astype(np.uint8)


def write_nrrd(path, array, header=""):
    """Write a raw NRRD of an array (x, y, z) of bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sizes = " ".join(map(str, array.shape))
    text = f"NRRD0004\ntype: uint8\ndimension: {array.ndim}\nsizes: {sizes}\nencoding: raw\n{header}\n"
    path.write_bytes(text.encode() + array.astype(np.uint8).tobytes(order="F"))
    return path


def write_itk(path, array, spacing_mm, **fields):
    """Write an array (x, y, z) or (x, y, z, layers) in LPS order, in any of ITK's formats."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.GetImageFromArray(array.swapaxes(0, 2), isVector=array.ndim == 4)
    image.SetSpacing(spacing_mm)
    for key, value in fields.items():
        image.SetMetaData(key, str(value))
    sitk.WriteImage(image, path)
    return path


def write_segmentation(path, segments, spacing_mm=(1, 1, 1), in_layers=False):
    """Write `segments`, masks by name, as a 3D Slicer .seg.nrrd."""
    fields = {}
    for index, name in enumerate(segments):
        location = {"Layer": index, "LabelValue": 1} if in_layers else {"Layer": 0, "LabelValue": index + 1}
        fields |= {f"Segment{index}_{key}": value for key, value in ({"Name": name} | location).items()}
    layers = np.stack(list(segments.values()), -1).astype(np.uint8)
    array = layers if in_layers else layers @ np.arange(1, len(segments) + 1, dtype=np.uint8)
    return write_itk(path, array, spacing_mm, **fields)
