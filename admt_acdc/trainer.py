"""AD-MT's training step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from admt_acdc.ccm import resolve_conflicts
from admt_acdc.rpa import TeacherSchedule, compute_ema_decay
from admt_acdc.settings import ADMTSettings
from common.data.batch import Batch
from common.training.ema import update_teacher
from common.training.losses import segmentation_loss
from common.training.pseudo_labels import compute_pseudo_labels
from common.training.trainer import SemiSupervisedTrainer
from common.transforms.jitter import IntensityJitter
from common.transforms.mixing import CopyPaste

TEACHERS = ("first", "second")


class ADMTTrainer(SemiSupervisedTrainer[ADMTSettings]):
    """Trains one student, which is the model. Its teachers are stored only in checkpoints.

    The arguments are those of `SemiSupervisedTrainer`, with `ADMTSettings`.
    """

    method_name = "AD-MT"
    settings_class = ADMTSettings
    is_capturable = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        (self.student,) = self.network.members
        self.teachers = self.checkpointed["teachers"] = nn.ModuleDict()  # `create_teacher` adds to it.
        for name in TEACHERS:
            if self.settings.needs_unlabeled and self.settings.teachers in ("both", name):
                self.create_teacher(self.student, name)
        self._schedule: TeacherSchedule | None = None

    def prepare_step(self, batch: Batch) -> dict[str, Any]:
        """Select the active teacher, sample its strong view for `batch`, and evaluate the schedules."""
        settings, active, images = self.settings, self.get_active_teacher(batch), batch.unlabeled_images
        decay = compute_ema_decay(self.steps_done, settings.ema_warmup, settings.ema_decay)
        inputs: dict[str, Any] = {"teacher": active, "ema_decay": decay}
        if not batch.num_unlabeled:
            return inputs
        if active == "second" and self.random.random() < settings.paste_share:
            inputs["view"] = CopyPaste.sample(self.random, images)
        else:
            inputs["view"] = IntensityJitter.sample(self.random, images, settings.appearance_change)
        return inputs | {"weight": settings.compute_unlabeled_weight(self.progress)}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the losses of equations 1 to 4 on `batch`."""
        settings = self.settings
        if not batch.num_unlabeled:
            return {"loss": segmentation_loss(self.logits(self.student, batch.images), batch.labels, batch.known)}

        inputs = self.get_inputs(batch)
        active, view = inputs["teacher"], inputs["view"]
        is_pasted = isinstance(view, CopyPaste)
        pastes_labeled = is_pasted and settings.paste_source == "labeled"
        weak, images = batch.teacher_images, batch.unlabeled_images
        strong = view(images, batch.labeled_images) if pastes_labeled else view(images)
        mix: Callable[[Tensor], Tensor] = view.__call__ if is_pasted and not pastes_labeled else nn.Identity()
        is_published = settings.weak_passes == "training"
        predictions = [
            self.predict_probabilities(teacher, weak, is_published and name == active)
            for name, teacher in self.teachers.items()
        ]
        if is_published:  # No loss uses the weak view's output, but it enters the batch-norm statistics.
            on_labeled, on_weak, on_strong = self._run_student(batch.labeled_images, weak, strong)
            student_logits = mix(batch.from_weak(on_weak.detach()))
        else:
            on_labeled, on_strong = self._run_student(batch.labeled_images, strong)
            student_logits = on_strong.detach()
        aligned = mix(batch.from_weak(torch.cat(predictions, 1))).chunk(len(predictions), 1)
        probabilities = resolve_conflicts(aligned, student_logits.softmax(dim=1), settings.conflicts)
        labels, kept = compute_pseudo_labels(probabilities, batch, settings.threshold, from_weak=True, mix=mix)
        if pastes_labeled:
            labels = view(labels, batch.labels)
            kept = kept | view.mask if batch.known is None else view(kept, batch.known)

        supervised = segmentation_loss(on_labeled, batch.labels, batch.known)
        unlabeled = segmentation_loss(on_strong, labels, kept, settings.unlabeled_loss)
        loss = supervised + inputs["weight"] * unlabeled
        return {"loss": loss, "supervised": supervised, "unlabeled": unlabeled, "kept": kept.float().mean()}

    def after_update(self, batch: Batch) -> None:
        """Update the teacher that was active for `batch`."""
        if self.teachers:
            inputs = self.get_inputs(batch)
            update_teacher(self.teachers[inputs["teacher"]], self.student, inputs["ema_decay"])

    def get_active_teacher(self, batch: Batch) -> str:
        """Return the name of the active teacher. `batch` supplies the epoch length."""
        settings = self.settings
        if settings.teachers != "both":
            return settings.teachers
        if self._schedule is None:
            max_period = settings.max_turn or max(batch.steps_per_epoch // 2, 1)
            self._schedule = TeacherSchedule(settings.seed, max_period, settings.turns == "random")
        return TEACHERS[self._schedule.get_teacher_index(self.steps_done)]

    def _run_student(self, *views: Tensor) -> tuple[Tensor, ...]:
        """Run the student in training mode on `views` as one batch, and return the logits of each view."""
        return self.logits(self.student.train(), torch.cat(views)).split([len(view) for view in views])
