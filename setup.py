"""Adds the shipped weights to wheels and source archives. All other configuration is in setup.cfg."""

import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

shipped = runpy.run_path("semiseg/bundle/shipped.py")


def add_weights(root: str) -> None:
    directory = Path(root, "semiseg", "weights")
    shutil.rmtree(directory, ignore_errors=True)  # Left by an earlier build.
    for name in shipped["read_manifest"]():
        (directory / name).mkdir(parents=True)
        shutil.copyfile(shipped["find_weights"](name), directory / name / "model.pt")


class BuildWithWeights(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            add_weights(self.build_lib)


class SourceWithWeights(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        add_weights(base_dir)


setup(cmdclass={"build_py": BuildWithWeights, "sdist": SourceWithWeights})
