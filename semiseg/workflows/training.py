"""The workflow of `train.yaml`: split the cases, train, install the weights and score them."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ignite.engine import Events
from monai.transforms import Compose
from torch import Tensor
from tqdm.contrib.logging import logging_redirect_tqdm

from common.base.errors import InputError
from common.data.batch import Batch, BatchLoader
from common.data.cache import CachedDataset, PreprocessedCase
from common.data.leakage import DatasetSubsets
from common.datasets.case import Split, require_labels
from common.datasets.discovery.datalists import parse_datalist
from common.datasets.index import index_dataset
from common.datasets.splitting import MIN_PATIENTS_TO_HOLD_OUT
from common.datasets.synthetic import write_phantoms
from common.inference.connectivity import ConnectivityEvidence
from common.inference.evaluator import MaskEvaluator
from common.metrics.aggregation import format_summary
from common.runtime import distributed
from common.runtime.device import describe_device
from common.runtime.process import reserve_heap
from common.runtime.serialization import Weights
from common.schemas.provenance import ConnectedStructure
from common.schemas.results import MODEL_FILENAME, REPORT_FILENAME, RUNS_DIRECTORY, SUMMARY_FILENAME
from common.settings import TrainingSettings
from common.training.handlers.checkpoint import CHECKPOINT_FILENAME, CheckpointHandler
from common.training.handlers.foreground import ForegroundEstimator
from common.training.handlers.timer import TrainingTimer
from common.training.handlers.validation import ValidationHandler
from common.training.run_directory import RunDirectory, compute_run_id, install_weights
from common.training.time_budget import TimeBudget
from common.training.trainer import SemiSupervisedTrainer
from semiseg.config.split_policy import load_split_policy
from semiseg.workflows.scoring import compute_mean_dice, score_and_report
from semiseg.workflows.subsets import check_subsets, create_provenance, load_subsets, measure_ranges, split_dataset

LABELS_ONLY_NOTE = "This run trained on labelled cases only."

logger = logging.getLogger("semiseg")


@dataclass
class Training:
    """The workflow of one training run. Calling `run` again, in any later process, resumes it.

    Args:
        settings: The training settings.
        trainer: The trainer of the semi-supervised method.
        evaluator: The engine that predicts validation, test and unlabelled scans.
        dataset: The loader of preprocessed cases.
        augmentation: The random transforms that produce a training patch from a case.
        validation_data: The validation datalist, if `dataset` has a datalist instead of `dataset_dir`.
    """

    settings: TrainingSettings
    trainer: SemiSupervisedTrainer[Any]
    evaluator: MaskEvaluator
    dataset: CachedDataset
    augmentation: Compose
    validation_data: list[dict[str, str]] | None = None

    def run(self) -> Path:
        """Train, score the test cases, and return the run directory."""
        settings = self.settings
        uses_phantoms = settings.dataset_dir is None and self.dataset.datalist is None
        if uses_phantoms:
            logger.info("This is a demo on generated phantoms, because no dataset_dir was given.")
        split = self._create_split()
        subsets = load_subsets(self.dataset, split, settings)
        notes = [*split.notes, *check_subsets(subsets, settings)]
        if not subsets["unlabeled"]:
            notes.append(LABELS_ONLY_NOTE)
        run_id = compute_run_id(settings, subsets)
        directory = RunDirectory(settings.output_dir or settings.bundle_root / RUNS_DIRECTORY / run_id)
        self.evaluator.add_event_handler(Events.STARTED, lambda: reserve_heap())
        self.evaluator.add_event_handler(Events.ITERATION_COMPLETED, self.dataset.page_limiter.release_pages)

        with directory.acquire(run_id) as record, logging_redirect_tqdm():
            self._log_setup(subsets, directory)
            if directory.has_file(MODEL_FILENAME):
                logger.info("This run has finished, so there is nothing more to train.")
            else:
                self._fit_model(subsets, directory, run_id, record.get("iterations") or settings.max_iterations)
                if not directory.has_file(MODEL_FILENAME):
                    return directory.path
            logger.info("Weights: %s", directory.path / MODEL_FILENAME)
            is_installable = settings.output_dir is None and not settings.is_demo
            if is_installable and self._should_install(directory, subsets["validation"]):
                self._install_weights(directory)
            counts = {name: len(scans) for name, scans in subsets.items() if name != "test"}
            metadata = {"benchmark": split.benchmark, "notes": notes, "training_cases": counts}
            self._score_cases(subsets["test"], directory, metadata | {"labels_only": not subsets["unlabeled"]})
        if uses_phantoms:
            logger.info("That was a demo on generated phantoms. To train on real scans, add --dataset_dir.")
        return directory.path

    def _create_split(self) -> Split:
        settings = self.settings
        if split := load_split_policy(settings.split).split_cases(settings, self.dataset):
            return split
        if self.dataset.datalist is not None and settings.dataset_dir is None:
            lists = {"training": self.dataset.datalist, "validation": self.validation_data}
            training, validation, _ = parse_datalist(lists, Path(), "train#dataset#data").values()
            require_labels(validation)
            if not (labeled := [case for case in training if case.label]):
                raise InputError("train#dataset#data: no case has a label, and training needs at least one.")
            return Split(labeled, [case for case in training if not case.label], validation, [])
        if self.dataset.datalist is not None or self.validation_data is not None:
            raise InputError("Set either dataset_dir, or train#dataset#data and validate#dataset#data.")
        root = settings.dataset_dir or write_phantoms(settings.cache_dir, settings.plan)
        index = index_dataset(root, settings.patients, settings.plan.channel_suffixes)
        return split_dataset(index, self.dataset, settings)

    def _log_setup(self, subsets: DatasetSubsets, directory: RunDirectory) -> None:
        settings = self.settings
        logger.info("Cases: %d labelled, %d unlabelled, %d validation, %d test.", *map(len, subsets.values()))
        if settings.needs_unlabeled and not subsets["unlabeled"]:
            logger.info("With no unlabelled case, this run trains on labelled cases only.")
        if len(subsets["labeled"]) == 1:
            logger.info("With one labelled case, the model may not generalise to other scans.")
        if not subsets["validation"]:
            logger.info("With no validation case, the model is the last iteration's.")
        start = settings.format_weights() or settings.encoder_weights or "random weights"
        logger.info("Recipe %s on %s in %s, from %s.", settings.recipe, settings.device, settings.precision, start)
        logger.info("Run directory: %s", directory.path)

    def _fit_model(self, subsets: DatasetSubsets, directory: RunDirectory, run_id: str, iterations: int | None) -> None:
        settings, trainer = self.settings, self.trainer
        timer = TrainingTimer()
        batches = BatchLoader(settings, self.augmentation, subsets["labeled"], subsets["unlabeled"])
        ranges, predictor = measure_ranges(subsets, settings), self.evaluator.predictor
        is_auto = settings.largest_component == "auto"
        evidence = ConnectivityEvidence(settings.plan, subsets["labeled"]) if is_auto else None
        estimator = ForegroundEstimator(
            settings, batches, lambda image: self.evaluator.infer(image)["pred"][0], evidence
        )
        estimator.attach(trainer)

        def update_structures() -> tuple[ConnectedStructure, ...]:
            predictor.connected_structures = evidence.find_connected_structures() if evidence else ()
            return predictor.connected_structures

        def load_batch(step: int, with_unlabeled: bool = True) -> Batch:
            self.dataset.page_limiter.release_pages()
            return batches(step, with_unlabeled)

        budget = TimeBudget(trainer, timer)
        trainer.max_iterations = iterations or budget.estimate_iteration_count(load_batch, estimator)
        if settings.max_iterations is None:
            budget.attach()
        trainer.checkpointed["stopwatch"] = timer
        names = {subset: [scan.name for scan in scans] for subset, scans in subsets.items()}
        record = {"identity": run_id, "iterations": trainer.max_iterations, **settings.model_dump(), "cases": names}
        directory.write_record(record)

        def create_weights(state: dict[str, Tensor], iteration: int) -> Weights:
            provenance = create_provenance(subsets, settings, iteration, ranges, update_structures())
            return Weights(state, settings.plan, provenance)

        trainer.output_dir = directory.path
        checkpoints = CheckpointHandler(trainer, directory, create_weights)
        validation = ValidationHandler(lambda: self._compute_dice(subsets["validation"]))
        if subsets["validation"]:
            validation.attach(trainer)
        checkpoints.restore()
        # A long validation must not delay a checkpoint or a stop. Several ranks synchronise only between steps.
        with ExitStack() as handlers:
            handlers.enter_context(self.evaluator.add_event_handler(Events.STARTED, update_structures))
            if distributed.get_world_size() == 1:
                handlers.enter_context(self.evaluator.add_event_handler(Events.COMPLETED, checkpoints.save_if_due))
            trainer.fit(lambda step: load_batch(step, trainer.is_past_warmup(step)))
        checkpoints.save_if_due()
        if trainer.state.iteration < trainer.max_iterations:
            checkpoint_path = directory.path / CHECKPOINT_FILENAME
            logger.info("Paused at iteration %d. Its weights are %s.", trainer.state.iteration, checkpoint_path)
            return

        if validation.best_state:
            logger.info("Selected iteration %d, which has the best validation Dice.", validation.best_iteration)
        state = validation.best_state or trainer.network.state_dict()
        timing = timer.state_dict() | {"processor": describe_device(settings.device)}
        directory.write_record(record | {"iterations": trainer.max_iterations, "training": timing})
        directory.finish(create_weights(state, validation.best_iteration or trainer.max_iterations))

    def _compute_dice(self, scans: list[PreprocessedCase]) -> float:
        return compute_mean_dice(scans, self.evaluator.predict, self.settings.plan)

    def _should_install(self, run_directory: RunDirectory, validation: list[PreprocessedCase]) -> bool:
        def compute_dice(weights: Weights) -> float:
            self.evaluator.load_weights(weights)
            return self._compute_dice(validation)

        policy = load_split_policy(self.settings.split)
        return not validation or policy.should_install(run_directory, compute_dice, self.settings)

    def _install_weights(self, directory: RunDirectory) -> None:
        models = self.settings.bundle_root / "models"
        try:
            backup = install_weights(directory.path / MODEL_FILENAME, models)
        except OSError as error:
            raise InputError(
                f"The weights are saved, but cannot be installed in {models}: {error.strerror}. Fix that and run the "
                f"same command again, or add --output_dir {directory.path} to continue without installing."
            ) from error
        backup_note = f" The file it replaces is now {backup.name}." if backup else ""
        logger.info("Installed as %s.%s", models / MODEL_FILENAME, backup_note)

    def _score_cases(self, test: list[PreprocessedCase], directory: RunDirectory, metadata: dict[str, Any]) -> None:
        if not test:
            logger.info("No label was held out, so there are no scores. %s", _explain_missing_scores(self.settings))
            return
        if directory.has_file(SUMMARY_FILENAME):
            summary = directory.read_summary()
        else:
            logger.info("Scoring the test cases. If you stop now, semiseg evaluate can score the weights later.")
            model = distributed.run_on_main_process(Weights.load)(directory.path / MODEL_FILENAME)
            self.evaluator.load_weights(model)
            method = self.trainer.method_name or type(self.trainer).__name__
            metadata = {"method": method, "weights": MODEL_FILENAME, "iteration": model.provenance.iteration} | metadata
            metadata["training"] = distributed.run_on_main_process(directory.read_record)().get("training")
            summary = score_and_report(test, self.evaluator.predict, self.settings, directory, metadata, directory.path)
        logger.info("Report: %s", directory.path / REPORT_FILENAME)
        logger.info("Test: %s", format_summary(summary))


def _explain_missing_scores(settings: TrainingSettings) -> str:
    if settings.fold == "all":
        return "With --fold all, every label is trained on."
    if settings.model is None:
        return "To get some, use --fold 0 or test_cases."
    return (
        "This run continues from a model, so a label that the model was trained on cannot be scored, and a single new "
        "label is used for training. To get a score, label at least two more patients before the next run, so that "
        f"the dataset has {MIN_PATIENTS_TO_HOLD_OUT} or more. Corrected predictions do not count."
    )
