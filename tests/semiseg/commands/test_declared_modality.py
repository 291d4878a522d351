"""`new` plans with the modality that dataset.json declares."""

import json

import numpy as np
import pytest
import yaml

import semiseg
from common.datasets.synthetic import make_phantom
from tests.support import write_nifti


@pytest.mark.parametrize(("modality", "offset", "expected"), [("CT", 0, "window"), ("MRI", -1500, "zscore")])
def test_the_declared_modality_takes_precedence_over_the_intensities(tmp_path, modality, offset, expected):
    root = tmp_path / "data"
    for index in range(2):
        (image,), label = make_phantom(index, (20, 18, 12), 1, 2)
        write_nifti(root / "imagesTr" / f"case{index}_0000.nii", image + np.float32(offset))
        write_nifti(root / "labelsTr" / f"case{index}.nii", label)
    description = {"channel_names": {"0": modality}, "labels": {"background": 0, "liver": 1}, "file_ending": ".nii"}
    (root / "dataset.json").write_text(json.dumps(description))
    config = yaml.safe_load((semiseg.new(tmp_path / "bundle", root) / "configs" / "train.yaml").read_bytes())
    assert config["recipes"]["fast"]["normalization"] == expected
