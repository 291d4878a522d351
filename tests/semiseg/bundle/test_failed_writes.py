"""`new` and `copy` can be repeated after a failed write."""

import errno
import itertools
import os

import pytest

import semiseg
from tests.support import write_scans

COMMANDS = {
    "copy": lambda directory, _: semiseg.copy_bundle("admt_acdc", directory),
    "new": lambda directory, root: semiseg.new(directory, write_scans(root / "data")),
    "unplanned": lambda directory, _: semiseg.new(directory, classes="liver"),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("error", "is_existing"), [(OSError(errno.ENOSPC, "No space left on device"), False), (KeyboardInterrupt(), True)]
)
def test_a_failed_write_leaves_nothing_and_the_retry_succeeds(tmp_path, monkeypatch, command, error, is_existing):
    parent, counter = tmp_path / "parent", itertools.count()
    directory = parent / "bundle"
    if is_existing:
        directory.mkdir(parents=True)

    def fail_on_fourth_file(_):
        if next(counter) == 3:
            raise error

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_on_fourth_file)
        with pytest.raises(type(error)):
            COMMANDS[command](directory, tmp_path)
    assert list(parent.rglob("*")) == [directory] if is_existing else not parent.exists()
    assert (COMMANDS[command](directory, tmp_path) / "configs" / "train.yaml").is_file()
