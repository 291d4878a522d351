"""Helpers and constants that several test modules use."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import nibabel
import numpy as np
import torch
import yaml
from ignite.engine import Events
from monai.bundle import ConfigWorkflow

from common.datasets.index import index_dataset
from common.datasets.splitting import SplitOptions, split_cases
from common.datasets.synthetic import make_phantom
from tests.synthetic_datasets import write_h5

ROOT = Path(__file__).parents[1]
BUNDLES = ROOT / "bundles"
BUNDLE = BUNDLES / "mcf_la"
AFFINE = np.diag([1.0, 1.0, 2.0, 1.0])
TINY_SETTINGS = {
    "patch_size": [16, 16],
    "recipes#paper#window_stride": None,
    "width": 2,
    "levels": 2,
    "num_labeled": 2,
    "max_iterations": 4,
    "protocol": "fast",
    "device": "cpu",
    "precision": "float32",
}
SHORT_RUN = {"max_iterations": 3, "warmup_iterations": 0, "width": 2, "device": "cpu", "precision": "float32"}


def copy_bundle(directory, name="mcf_la"):
    shutil.copytree(BUNDLES / name / "configs", directory / "configs")
    return directory


def write_dataset(root, size=(24, 20), channels=1, label_values=(0, 1), lists=None):
    """Write a dataset in LA's layout, with the cases c0 to c6."""
    for index in range(7):
        image, label = make_phantom(index, size, channels, len(label_values))
        write_case(root, f"c{index}", image[0] if channels == 1 else image, np.array(label_values)[label])
    for subset, names in (lists or {"train": "c0 c1 c2 c3 c4", "test": "c5 c6"}).items():
        write_list(root / f"{subset}.list", names)
    return root


def write_scans(root, labeled=3, total=5, size=(20, 18, 12), affine=AFFINE, values=(0, 2, 5), name="case{}"):
    for index in range(total):
        (image,), label = make_phantom(index, size, 1, len(values))
        write_nifti(root / "images" / f"{name.format(index)}.nii.gz", image, affine)
        if index < labeled:
            write_nifti(root / "labels" / f"{name.format(index)}.nii.gz", np.uint16(values)[label], affine)
    return root


def write_list(path, names):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(names.split()) + "\n")


def write_case(root, name, image, label=None):
    write_h5(root / name / "mri_norm2.h5", image, label)


def read_case(root, name):
    with h5py.File(root / name / "mri_norm2.h5") as file:
        return file["image"][()], file["label"][()]


def write_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine, dtype=array.dtype), path)
    return path


def read_nifti(path):
    return np.asarray(nibabel.load(path).dataobj)


def read_json(path):
    return json.loads(path.read_text())


def read_fast_recipe(bundle):
    return yaml.safe_load((bundle / "configs" / "train.yaml").read_text(encoding="utf-8"))["recipes"]["fast"]


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def load_stored(path):
    return torch.load(path, weights_only=True)


def have_same_weights(first, second):
    first_state, second_state = (load_stored(run / "model.pt")["model"] for run in (first, second))
    return first_state.keys() == second_state.keys() and all(
        torch.equal(tensor, second_state[name]) for name, tensor in first_state.items()
    )


def read_split(root, split="standard", fold=None, num_labeled=None, num_validation=0, **settings):
    options = SplitOptions(split=split, fold=fold, num_labeled=num_labeled, num_validation=num_validation, **settings)
    return split_cases(index_dataset(root, options.patients), options)


def build_component(name, config="train", bundle="mcf_la", **settings):
    """Build one component of a shipped bundle's config."""
    workflow = ConfigWorkflow(str(BUNDLES / bundle / "configs" / f"{config}.yaml"), logging_file=False, **settings)
    workflow.initialize()
    return workflow.parser.get_parsed_content(name)


class AtIteration:
    """A training handler that calls `action(trainer)` once an iteration is done."""

    def __init__(self, iteration, action):
        self.iteration, self.action = iteration, action

    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=self.iteration), lambda: self.action(trainer))


def signal_at_iteration(iteration, signal_number=signal.SIGTERM):
    """Return settings under which a run sends `signal_number` to itself at `iteration`."""
    return {"train#handlers": [AtIteration(iteration, lambda _: signal.raise_signal(signal_number))]}


def build_command(bundle, config, *arguments):
    path = bundle / "configs" / f"{config}.yaml"
    return [sys.executable, "-m", "monai.bundle", "run", "--config_file", str(path), *map(str, arguments)]


def run_command(arguments, **options):
    """Run a command, with both streams in `stdout` interleaved as on a terminal."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    return subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment, **options
    )


def unpack_archive(archive):
    """Extract a packed bundle next to `archive`, and return the bundle's directory."""
    shutil.unpack_archive(archive, archive.with_suffix(""))
    (bundle,) = archive.with_suffix("").iterdir()
    return bundle
