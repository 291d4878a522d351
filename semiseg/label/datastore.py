"""MONAI Label's datastore, extended to validate uploads and to archive every label that it replaces."""

import filecmp
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monailabel.datastore.local import LocalDatastore

from common.base.errors import InputError
from common.datasets.case import Case
from common.io.label_info import DATASTORE_FILENAME
from semiseg.label.classes import read_class_names
from semiseg.label.masks import archive_label, write_named_label
from semiseg.label.rounds import read_bundle_patient_groups
from semiseg.label.studies import SUFFIXES, Studies, get_file_signature, group_files_by_study

MAX_NAME_BYTES = 200  # Of a study. File systems allow 255, including suffixes.


class Datastore(LocalDatastore):
    """Rescans the directory on request. The stock datastore's watcher thread can undo what a request writes."""

    def __init__(self, studies: Studies, bundle: Path) -> None:
        super().__init__(str(studies.root), extensions=[f"*{suffix}" for suffix in SUFFIXES], read_only=True)
        self.studies, self.bundle = studies, bundle
        self._signature: Sequence[object] = []

    def status(self) -> dict[str, Any]:
        """The server calls this before each prediction, sample selection and training run."""
        self._refresh_if_changed()
        return super().status()

    def get_scan_path(self, study: str) -> Path:
        self._refresh_if_changed()
        if not (path := self.get_image_uri(study)):
            raise InputError(f"There is no study {study!r}.")
        return Path(path)

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        submitted = Case(image_id, self.get_scan_path(image_id), Path(label_filename))
        if not re.fullmatch(r"[\w-]{1,60}", label_tag):
            raise InputError(f"tag: should be a word, such as final (got {label_tag!r})")
        if label_tag != "final":
            if label_tag != "original":  # That tag holds predictions.
                self._archive_label(image_id, label_tag)
            return super().save_label(image_id, label_filename, label_tag, label_info)

        names = read_class_names(self.bundle)
        with tempfile.TemporaryDirectory() as directory:
            named_label = Path(directory, "label.nrrd")
            write_named_label(named_label, submitted, label_info.get("label_info"), names)
            # A label that predates the server is assigned by training, which knows the weights' training scans.
            cases = self.studies.list_cases(read_bundle_patient_groups(self.bundle))[0]
            self.studies.assign_subsets(cases, [case for case in cases if case.name == image_id and not case.label])
            self._archive_label(image_id, label_tag)
            segments = [{"name": name, "idx": index} for index, name in enumerate(names, start=1)]
            return super().save_label(image_id, str(named_label), label_tag, label_info | {"label_info": segments})

    def remove_label(self, label_id: str, label_tag: str) -> None:
        if self.get_label_uri(label_id, label_tag):
            self._archive_label(label_id, label_tag)
            self.refresh()

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        is_plain = re.fullmatch(r"[^./\\][^/\\]*", image_id) and image_id.isprintable()
        if not is_plain or len(image_id.encode()) > MAX_NAME_BYTES:
            raise InputError(f"A study needs a plain name of at most {MAX_NAME_BYTES} bytes (got {image_id!r}).")
        self._refresh_if_changed()
        if not (existing := group_files_by_study(self.studies.root).get(image_id)):
            return super().add_image(image_id, image_filename, image_info)
        if not filecmp.cmp(existing[0], image_filename, shallow=False):
            raise InputError(f"There is a study {image_id!r} already. Give this one another name.")
        return image_id

    def remove_image(self, image_id: str) -> None:
        raise InputError("The server deletes no scan. Move it out of the studies directory.")

    def _archive_label(self, study: str, tag: str) -> None:
        archive_label(self.studies, study, tag, self.get_label_info(study, tag))

    def _refresh_if_changed(self) -> None:
        root, labels = self.studies.root, self.studies.labels
        signature = [*os.listdir(root), *os.listdir(labels), *get_file_signature(root / DATASTORE_FILENAME)]
        if signature != self._signature:
            self.refresh()
            self._signature = signature
