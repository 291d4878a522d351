"""Splitting a published dataset by its list files, or else by the built-in lists."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from common.base.errors import InputError
from common.datasets.case import Split
from common.datasets.published.layouts import BenchmarkDataset
from common.datasets.published.splits import BUILT_IN_SPLITS, WITHDRAWN_CASES, CaseLists

LIST_NAMES = ("train", "val", "test")
CORANET_FILES = {"train": ["train_lab.txt", "train_unlab.txt"], "test": ["test.txt"]}

logger = logging.getLogger("semiseg")


def read_benchmark_split(
    benchmark: BenchmarkDataset, split: str, fold: int | None, subsets: Sequence[str] = LIST_NAMES
) -> Split:
    """Return the cases of `benchmark` in the `subsets` of a `split` or `fold`, in list order.

    All training cases are returned as `labeled`.
    """
    if split == "coranet" and fold is not None:
        raise InputError(f"fold: CoraNet's split has no folds (got {fold}).")
    key = fold if fold is not None else 0 if split == "folds" else split
    lists, source = _read_lists(benchmark, key)
    logger.info("Data: %s, split by %s.", benchmark.dataset, source)
    notes = []
    if any(name in WITHDRAWN_CASES for names in lists.values() for name in names):
        notes.append(f"{' and '.join(WITHDRAWN_CASES)} are left out: the owners withdrew them as copies of scan 2.")
    if any(case.crop_label for case in benchmark.cases.values()):
        notes.append("Each scan was cropped around its label, as in the papers. Unlabelled and test scans were too.")

    def select_names(names: CaseLists) -> CaseLists:
        return {subset: [name for name in names.get(subset, []) if name not in WITHDRAWN_CASES] for subset in subsets}

    listed, cases = select_names(lists), benchmark.cases
    if missing := [f"{name!r} has no scan" for names in listed.values() for name in names if name not in cases]:
        heading = f"{benchmark.root} lacks cases of {source}. To use the scans that it has, add --split patients"
        raise InputError.from_messages(heading, missing)
    train, val, test = ([cases[name] for name in listed.get(subset, [])] for subset in LIST_NAMES)
    if key == "coranet" and (path := _find_list_file(benchmark, "train_unlab.txt")):
        unlabeled_names = _read_names(benchmark, [path])
        train = [case.drop_label() if case.name in unlabeled_names else case for case in train]
    is_published = listed == select_names(BUILT_IN_SPLITS[benchmark.dataset].get(key, {}))
    is_fold = isinstance(key, int)
    identity = {"dataset": benchmark.dataset, "split": "folds" if is_fold else key, "fold": key if is_fold else None}
    return Split(train, [], val, test, notes, benchmark=identity if is_published else None)


def _read_lists(benchmark: BenchmarkDataset, key: str | int) -> tuple[CaseLists, str]:
    """Return the lists of the split or fold `key`, and their source. A training list file disables built-in lists."""
    suffix = "" if key == "standard" else key
    filenames = CORANET_FILES if key == "coranet" else {subset: [f"{subset}{suffix}.list"] for subset in LIST_NAMES}
    lists, sources = {}, []
    for subset, names in filenames.items():
        if paths := [path for name in names if (path := _find_list_file(benchmark, name))]:
            lists[subset] = _read_names(benchmark, paths)
            sources += [path.relative_to(benchmark.root).as_posix() for path in paths]
    if "train" in lists:
        return lists, ", ".join(sources)
    if key not in BUILT_IN_SPLITS[benchmark.dataset]:
        setting = "fold" if isinstance(key, int) else "split"
        raise InputError(
            f"{setting}: {benchmark.dataset} has no {setting} {key}, "
            f"and {benchmark.root} has no {filenames['train'][0]}."
        )
    built_in = f"the built-in fold {key}" if isinstance(key, int) else f"the built-in {key} lists"
    return BUILT_IN_SPLITS[benchmark.dataset][key] | lists, ", ".join([built_in, *sources])


def _find_list_file(benchmark: BenchmarkDataset, name: str) -> Path | None:
    """Return the file called `name` that is closest to the root."""
    paths = sorted((path for path in benchmark.files if path.name.lower() == name), key=lambda path: len(path.parts))
    if len(paths) > 1 and len(paths[0].parts) == len(paths[1].parts):
        raise InputError(f"{paths[0]} and {paths[1]} could each be the list to use. Copy one to {benchmark.root}.")
    return paths[0] if paths else None


def _read_names(benchmark: BenchmarkDataset, paths: Sequence[Path]) -> list[str]:
    names = []
    for path in paths:
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        names += [benchmark.resolve_entry(line.strip()) for line in lines if line.strip()]
    errors = [f"{name!r} is listed {count} times" for name, count in Counter(names).items() if count > 1]
    if errors or not names:
        raise InputError.from_messages(f"{paths[0]} cannot be used", errors or ["it lists no case"])
    return names
