"""Reading the cross-validation folds of nnU-Net's splits_final.json."""

import json
from collections.abc import Sequence
from pathlib import Path

from common.base.errors import InputError
from common.datasets.case import Case
from common.datasets.discovery.patients import CaseLookup

SPLITS_FILENAME = "splits_final.json"


def read_nnunet_folds(path: Path, cases: Sequence[Case]) -> tuple[dict[Path, int], list[str]]:
    """Return the fold whose "val" list in `path` names the image of each of `cases`, and warnings.

    Raise `InputError` if the lists are not disjoint folds of `cases`.
    """
    try:
        splits = [
            (list(map(str, fold["train"])), list(map(str, fold["val"]))) for fold in json.loads(path.read_bytes())
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f'{path}: expected a JSON list of folds, each with the lists "train" and "val".') from error
    lookup, folds, warnings = CaseLookup(cases), dict[Path, int](), []
    labeled = {case.image for case in cases if case.label}
    for fold, split in enumerate(splits):
        training, validation = ({lookup.find_case(name, str(path)).image for name in names} for names in split)
        if repeated := validation & (training | folds.keys()):
            raise InputError(
                f'{path}: {min(repeated).name} is in "val" of fold {fold}, and in its "train" or another "val".'
            )
        folds |= dict.fromkeys(validation, fold)
        if omitted := labeled - training - validation:
            warnings.append(
                f"{path}: fold {fold} omits {len(omitted)} labelled cases, such as {min(omitted).name}. "
                "They are trained on, unless they are validation or test cases"
            )
    return folds, warnings[:1]
