"""Planning, training and prediction with ignore labels, named segments, channel files and colour images."""

import json

import numpy as np
import PIL.Image
import pytest

import semiseg
from common.datasets.synthetic import make_phantom
from semiseg import InputError
from tests.support import (
    AFFINE,
    SHORT_RUN,
    have_same_weights,
    load_stored,
    read_fast_recipe,
    read_json,
    read_nifti,
    write_nifti,
    write_scans,
)
from tests.synthetic_datasets import write_segmentation


@pytest.mark.parametrize("method", ["admt", "mcf"])
def test_nnunets_ignore_label_enters_no_loss_and_no_score(tmp_path, method):
    scans = write_scans(tmp_path / "scans", values=(0, 1))
    (scans / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "body": 1, "ignore": 2}}))
    for path in (scans / "labels").iterdir():
        label = read_nifti(path).copy()
        label[10:] = 2
        write_nifti(path, label, AFFINE)
    bundle = semiseg.new(tmp_path / "bundle", scans, method, test_cases="case0")
    assert (read_fast_recipe(bundle)["label_values"], read_fast_recipe(bundle)["ignore_value"]) == ([0, 1], 2)
    gradients = []

    class RecordingHandler:
        def attach(self, trainer):
            losses, logits = trainer.losses, trainer.logits

            def record_losses(batch):
                def record_logits(network, images):
                    result = logits(network, images)
                    result.register_hook(lambda gradient: gradients.append((gradient.abs().sum(1), batch.known)))
                    return result

                trainer.logits = record_logits
                return losses(batch)

            trainer.losses = record_losses

    run = semiseg.train(
        bundle, dataset_dir=scans, use_unlabeled=False, **SHORT_RUN, **{"train#handlers": [RecordingHandler()]}
    )
    assert all(gradient[known].any() and (~known).any() and not gradient[~known].any() for gradient, known in gradients)
    assert gradients
    mask = semiseg.predict(bundle, dataset_dir=scans / "images/case0.nii.gz", precision="float32") / "case0.nii.gz"
    predicted, true = read_nifti(mask)[:10] == 1, read_nifti(scans / "labels/case0.nii.gz")[:10] == 1
    dice = pytest.approx(2 * (predicted & true).sum() / (predicted.sum() + true.sum()))
    assert read_json(run / "summary.json")["mean"]["dice"] == dice
    assert semiseg.score(mask, scans / "labels/case0.nii.gz")["mean"]["dice"] == dice


def test_segments_are_classes_by_name_in_any_order(tmp_path):
    runs = []
    for attempt, second_order in enumerate((["wall", "core"], ["core", "wall"])):
        scans = write_scans(tmp_path / f"scans{attempt}", labeled=0, affine=np.diag([-1, -1, 1, 1]))
        for index, order in enumerate((["wall", "core"], second_order)):
            label = make_phantom(index, (20, 18, 12), 1, 3)[1]
            write_segmentation(
                scans / f"case{index}.seg.nrrd", {name: label == ["", "wall", "core"].index(name) for name in order}
            )
        runs.append(semiseg.train(semiseg.new(tmp_path / f"bundle{attempt}", scans), dataset_dir=scans, **SHORT_RUN))
    assert have_same_weights(*runs)
    assert load_stored(runs[1] / "model.pt")["plan"]["class_names"] == ["wall", "core"]


def test_channels_keep_their_order_by_name_and_others_are_rejected(tmp_path):
    (first, second), label = make_phantom(0, (20, 18, 12), 2, 2)
    for name, array in {"scans/a_t1": first, "scans/a_t2": -second, "scans/a_seg": label, "new/n_T2": -second}.items():
        write_nifti(tmp_path / f"{name}.nii", array)
    bundle = semiseg.new(tmp_path / "bundle", tmp_path / "scans")
    assert read_fast_recipe(bundle)["channel_names"] == ["t1", "t2"]
    semiseg.train(bundle, dataset_dir=tmp_path / "scans", **SHORT_RUN)
    other = write_nifti(tmp_path / "new/n_flair.nii", first)
    with pytest.raises(InputError, match="should end in t1 and t2"):
        semiseg.predict(bundle, dataset_dir=tmp_path / "new")
    other.rename(other.with_name("n_t1.nii"))
    maps = [
        next(semiseg.predict(bundle, dataset_dir=tmp_path / name, uncertainty=True).glob("*/*.gz"))
        for name in ("scans", "new")
    ]
    assert np.array_equal(*map(read_nifti, maps))


def test_colour_pngs_train_and_predict(tmp_path):
    for index in range(3):
        image, label = make_phantom(index, (30, 22), 3, 2)
        PIL.Image.fromarray((image.T * 255 / image.max()).astype(np.uint8)).save(tmp_path / f"{index}.png")
        PIL.Image.fromarray(label.T * 255).save(tmp_path / f"{index}_mask.png")
    bundle = semiseg.new(tmp_path / "bundle", tmp_path, test_cases="0")
    assert [read_fast_recipe(bundle)[name] for name in ("in_channels", "label_values", "spacing")] == [
        3,
        [0, 255],
        None,
    ]
    assert read_json(semiseg.train(bundle, dataset_dir=tmp_path, **SHORT_RUN) / "summary.json")["unit"] == "voxel"
    assert read_nifti(semiseg.predict(bundle, dataset_dir=tmp_path) / "1.nii.gz").shape == (30, 22)
