import numpy as np

import semiseg
from common.datasets.synthetic import make_phantom
from common.io.image import Image
from tests.support import AFFINE, build_component, read_nifti, write_nifti


def test_an_in_memory_image_gets_the_same_mask_as_its_file(bundle, weights_3d, tmp_path):
    (array,), _ = make_phantom(0, (14, 12, 10), 1, 2)
    path = write_nifti(tmp_path / "scan.nii.gz", array, AFFINE)
    settings = {"weights": weights_3d, "device": "cpu", "precision": "float32"}
    output_directory = semiseg.predict(bundle, dataset_dir=path, output_dir=tmp_path / "masks", **settings)
    expected = read_nifti(output_directory / path.name)
    assert np.unique(expected).tolist() == [0, 7]

    predictor, original = build_component("prediction", "inference", **settings).predictor, array.copy()
    np.testing.assert_array_equal(predictor.predict(Image(array, AFFINE, (1.0, 1.0, 2.0))), expected)
    np.testing.assert_array_equal(array, original)
