"""The trainer that a method subclasses. A method supplies `losses`; all else is done here."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Protocol, cast

import numpy as np
import torch
from ignite.engine import EventEnum
from ignite.utils import manual_seed
from monai.engines import Trainer
from monai.inferers import Inferer, SimpleInferer
from torch import Tensor, nn

from common.base.errors import InputError, is_out_of_memory
from common.data.batch import Batch
from common.data.sampler import RandomStream, derive_seed
from common.networks.cpu.layers import optimize_layers, recompute_activations
from common.networks.ensemble import Ensemble, get_logits
from common.networks.layers import initialize_weights, use_channels_last
from common.runtime import distributed
from common.runtime.device import autocast, to_device
from common.runtime.memory import limit_allocations
from common.runtime.process import reserve_heap_for_peak_usage
from common.training.cuda_graphs import CudaGraphRunner
from common.training.options import TrainerOptions
from common.training.step import DistributedStepRunner

# Reading a loss makes the host wait for a GPU, so losses are gathered and read this often.
LOSS_READ_SECONDS = 1.0
# The first step fills caches and the second the heap, so neither is representative for timing.
WARM_UP_STEPS = 2


class TrainerEvents(EventEnum):
    OPENED = "opened"  # `fit` begins, even if a resumed run has no step left.
    LOSSES_READ = "losses_read"  # `trainer.recent_losses` has new entries.
    VALIDATED = "validated"  # `trainer.state.metrics["validation_dice"]` is new.


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any], /) -> object: ...


class SemiSupervisedTrainer[MethodSettings: TrainerOptions](Trainer):
    """A MONAI trainer that runs one epoch of `max_iterations` steps, starting at `state.iteration`.

    Args:
        settings: An instance of `settings_class`.
        network: The model, whose `members` are the plan's networks.
        optimizer: Updates the parameters of `network`.
        lr_schedule: Maps `progress` to a factor of the learning rate.
        inferer: Runs the forward pass of `logits`. The default is MONAI's `SimpleInferer`.
        train_handlers: Objects with an `attach(trainer)` method.
        max_epochs: Unused here. MONAI Label sets this key, and `read_settings` converts it to iterations.

    Attributes:
        method_name: The name in reports. The default is the class name.
        settings_class: The method's settings. In a config, the default means `TrainingSettings`.
        is_capturable: Set it to True in a method whose `losses` and `after_update` depend on the iteration only
            through the batch and `get_inputs`, and never read a tensor on the host. Subclasses do not inherit it.
        schedule_origin: The step at which the length of the run was last set, and the progress at that step.
        random: A NumPy generator. It and PyTorch are reseeded for each iteration.
        resources: What handlers open. It is closed however `fit` ends.
        checkpointed: What a checkpoint stores besides the network. A method adds any further state to it.
            Modules and optimisers are stored once for all ranks, and other entries once per rank.
    """

    method_name: ClassVar[str | None] = None
    settings_class: ClassVar[type[TrainerOptions]] = TrainerOptions
    is_capturable: ClassVar[bool] = False

    def __init__(
        self,
        settings: MethodSettings,
        network: Ensemble,
        optimizer: torch.optim.Optimizer,
        lr_schedule: Callable[[float], float],
        inferer: Inferer | None = None,
        train_handlers: Sequence[Any] | None = None,
        max_epochs: int | None = None,
    ) -> None:
        super().__init__(
            settings.device, 1, data_loader=(), event_names=[TrainerEvents], handlers=train_handlers, decollate=False
        )
        self.settings = settings
        self.network = network
        self.optimizer = optimizer
        self.lr_schedule = lr_schedule
        self.inferer = inferer or SimpleInferer()
        self.max_iterations = settings.max_iterations or 1
        self.schedule_origin = (0, 0.0)
        self._inputs: dict[str, Any] | None = None
        self.output_dir = Path()
        self.random = np.random.default_rng(settings.seed)
        self.resources = ExitStack()
        self.recent_losses: dict[int, dict[str, float]] = {}
        self.checkpointed: dict[str, Stateful] = {"optimizer": optimizer}
        self._base_learning_rates = [group["lr"] for group in optimizer.param_groups]
        self._unread_losses: dict[int, dict[str, Tensor]] = {}
        self._next_read_time = -math.inf
        self._batch_shapes: set[torch.Size] = set()
        self._distributed_runner: DistributedStepRunner | None = None
        self._graph_runner: CudaGraphRunner | None = None
        use_channels_last(network.to(settings.device))
        if settings.device.type == "cpu":
            optimize_layers(network)

    def prepare_step(self, batch: Batch) -> dict[str, Any]:
        """Return the scheduled values, sampled views and choices of the step on `batch`, for `get_inputs`."""
        return {}

    def get_inputs(self, batch: Batch) -> dict[str, Any]:
        """Return the result of `prepare_step(batch)`. During a step, each float is a scalar tensor on the device."""
        return self.prepare_step(batch) if self._inputs is None else self._inputs

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the method's losses on `batch`. `"loss"` is minimised, and the other scalars are logged."""
        raise NotImplementedError

    def after_update(self, batch: Batch) -> None:
        """Run after the optimiser step on `batch`. A method overrides this, for example to update a teacher."""

    def logits(self, network: nn.Module, images: Tensor) -> Tensor:
        """Return the float32 logits of `network` on `images`, computed in the run's precision.

        The network may return a tensor, a tuple or a dictionary: see `get_logits`.
        """
        recomputation = recompute_activations(network) if images.is_cpu else nullcontext()
        with autocast(self.settings.device, self.settings.precision), recomputation:
            # Softmax over the classes is several times faster when they are not the last axis in memory.
            logits = get_logits(self.inferer(images, network))
            return logits.to(torch.float32, memory_format=torch.contiguous_format).contiguous()

    def create_teacher(self, student: nn.Module, name: str = "teacher") -> nn.Module:
        """Return a frozen copy of `student`, which checkpoints store under `name`. Call this in `__init__`.

        The copy is initialised anew unless the run starts from weights, which a random teacher would degrade.
        """
        teacher = deepcopy(student).requires_grad_(False)
        if self.settings.model is None:
            initialize_weights(teacher, self.settings.initialization)
        cast(nn.ModuleDict, self.checkpointed.setdefault("teachers", nn.ModuleDict()))[name] = teacher
        return teacher

    @torch.no_grad()
    def predict_probabilities(self, teacher: nn.Module, images: Tensor, training: bool = False) -> Tensor:
        """Return the softmax of `teacher` on `images` without a gradient, in training mode if `training` is set."""
        return self.logits(teacher.train(training), images).softmax(dim=1)

    def over_whole_batch(self, value: Tensor) -> Tensor:
        """Return the mean of `value` over all ranks. A step that branches on a value must use this."""
        return distributed.all_reduce_mean(value)

    @property
    def steps_done(self) -> int:
        """The number of steps before the current one."""
        return max(self.state.iteration - 1, 0)

    @property
    def progress(self) -> float:
        """The fraction of training completed before the current step."""
        return self.get_progress(self.steps_done)

    def get_progress(self, step: int) -> float:
        """Return the fraction of training completed after `step` steps."""
        origin_step, origin_progress = self.schedule_origin
        return origin_progress + (1 - origin_progress) * (step - origin_step) / (self.max_iterations - origin_step)

    def is_past_warmup(self, step: int) -> bool:
        """Return whether the batch of `step`, counted from 0, has unlabelled samples."""
        return self.get_progress(step + 1) > self.settings.get_warmup_share(self.max_iterations)

    def set_length(self, max_iterations: int) -> None:
        """End the run after `max_iterations`, stretching the remainder of every schedule without a jump."""
        self.schedule_origin = (self.state.iteration, self.get_progress(self.state.iteration))
        self.max_iterations = max_iterations
        self.state.epoch_length = self._get_last_iteration()

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Perform one update on `batch`, with no transfer to the host."""
        inputs, factor = self.prepare_step(batch), self.lr_schedule(self.progress)
        rates = [rate * factor for rate in self._base_learning_rates]
        scheduled = {name: value for name, value in inputs.items() if isinstance(value, float)}
        scalars = to_device(np.array([*rates, *scheduled.values()], np.float32), self.settings.device).unbind()
        inputs |= zip(scheduled, scalars[len(rates) :], strict=True)
        is_fused = all(group.get("fused") for group in self.optimizer.param_groups)  # Others take no tensor as a rate.
        if self._graph_runner is None and is_fused and self._can_capture():
            self._graph_runner = CudaGraphRunner(self._update, self.optimizer, self.settings.device)
        is_new_on_cpu = self.settings.device.type == "cpu" and batch.images.shape not in self._batch_shapes
        try:
            with limit_allocations(distributed.get_rank_memory_limit()) if is_new_on_cpu else nullcontext():
                update = self._graph_runner or self._update
                losses = update(vars(batch), inputs, scalars[: len(rates)] if is_fused else rates)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise _create_out_of_memory_error(batch) from error
            raise
        self._set_learning_rates(rates)  # Handlers and checkpoints expect numbers.
        if is_new_on_cpu:
            self._batch_shapes.add(batch.images.shape)
            reserve_heap_for_peak_usage()
        return losses

    def fit(self, batches: Callable[[int], Batch]) -> None:
        """Train on `batches(iteration)` from `state.iteration` to `max_iterations`, or to the settings' `pause_at`."""
        self.state.epoch_length = self._get_last_iteration()
        self.data_loader = map(batches, itertools.count(self.state.iteration))
        with _use_deterministic_convolutions(), self.resources:
            self.fire_event(TrainerEvents.OPENED)
            if self.state.iteration < self.state.epoch_length:
                self.run()

    def measure_step_seconds(self, batches: Callable[[int], Batch], min_seconds: float) -> float:
        """Return the seconds per step on `batches`, timed for at least `min_seconds`, and restore the state."""
        components: list[Stateful] = [self.network, *self.checkpointed.values()]
        before = deepcopy([component.state_dict() for component in components])
        durations: list[float] = []
        while any(distributed.all_reduce_max(sum(durations[WARM_UP_STEPS:]) < min_seconds)):
            start = time.perf_counter()
            with _use_deterministic_convolutions():
                loss = self.step(batches(len(durations)))["loss"]
            if self._graph_runner is None:  # With graphs, the host prepares the next batch while the GPU works.
                loss.item()
            durations.append(time.perf_counter() - start)
        for component, state in zip(components, before, strict=True):
            component.load_state_dict(state)
        self._graph_runner = None  # Its graphs refer to the optimiser's previous state.
        return fmean(durations[max(WARM_UP_STEPS, len(durations) // 2) :])  # Short steps take longer to settle.

    def read_losses(self) -> None:
        """Copy the accumulated losses to the host, and stop the run if one is not finite."""
        unread, self._unread_losses = self._unread_losses, {}
        self._next_read_time = time.monotonic() + LOSS_READ_SECONDS
        scalars = [
            value.reshape(()).to(self.settings.device) for losses in unread.values() for value in losses.values()
        ]
        values = iter(torch.stack(scalars).tolist() if scalars else ())
        self.recent_losses = {
            iteration: dict(zip(losses, values, strict=False)) for iteration, losses in unread.items()
        }
        for iteration, losses in self.recent_losses.items():
            if not math.isfinite(losses["loss"]):
                raise create_divergence_error(f"The loss became {losses['loss']} at iteration {iteration}")
        if unread:
            self.fire_event(TrainerEvents.LOSSES_READ)

    def _get_last_iteration(self) -> int:
        return min(self.max_iterations, self.settings.pause_at or self.max_iterations)

    def _can_capture(self) -> bool:
        """Whether the step runs only code that is known to be capturable, on one GPU."""
        settings, is_declared = self.settings, vars(type(self)).get("is_capturable", False)
        is_built_in = "custom" not in settings.plan.networks and type(self.inferer) is SimpleInferer
        is_single_gpu = settings.device.type == "cuda" and distributed.get_world_size() == 1
        return settings.cuda_graphs and is_single_gpu and is_declared and is_built_in

    def _set_learning_rates(self, rates: Sequence[float | Tensor]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _update(self, fields: dict[str, Any], inputs: dict[str, Any], rates: Sequence[Any]) -> dict[str, Tensor]:
        """The device's work in a step, on the batch with these `fields`."""
        batch, self._inputs = Batch(**fields), inputs
        self._set_learning_rates(rates)
        self.network.train()
        losses = self._backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.after_update(batch)
        self._inputs = None
        return {name: value.detach() for name, value in losses.items()}

    def _backward(self, batch: Batch) -> dict[str, Tensor]:
        if distributed.get_world_size() == 1:
            losses = self.losses(batch)
            losses["loss"].backward()
            return losses
        if self._distributed_runner is None:
            modules = [item for item in (self.network, *self.checkpointed.values()) if isinstance(item, nn.Module)]
            self._distributed_runner = DistributedStepRunner(modules, "custom" in self.settings.plan.networks)
        return self._distributed_runner.backward(lambda: self.losses(batch))

    def _iteration(self, engine: Any, batchdata: Any) -> dict[str, Tensor]:
        seed = derive_seed(self.settings.seed, RandomStream.STEP, distributed.get_global_index(self.state.iteration))
        manual_seed(seed)
        self.random = np.random.default_rng(seed)
        losses = self._unread_losses[self.state.iteration] = self.step(batchdata)
        if time.monotonic() >= self._next_read_time or self.state.iteration == self.state.epoch_length:
            self.read_losses()
        return losses


@contextmanager
def _use_deterministic_convolutions() -> Iterator[None]:
    """Without this, cuDNN's choice of algorithms would make a resumed run differ. `cudnn.flags` also resets TF32."""
    cudnn = torch.backends.cudnn
    before, (cudnn.benchmark, cudnn.deterministic) = (cudnn.benchmark, cudnn.deterministic), (False, True)
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


def _create_out_of_memory_error(batch: Batch) -> InputError:
    count, _, *size = batch.images.shape
    limit_gb = distributed.get_rank_memory_limit() / 1e9
    memory = f"this job's {limit_gb:.1f} GB" if batch.images.is_cpu else "the GPU's memory"
    return InputError(
        f"patch_size: a step on {count} patches of {size} does not fit in {memory}. "
        "Lower patch_size, labeled_batch_size, unlabeled_batch_size or width."
    )


def create_divergence_error(cause: str) -> InputError:
    """Return the error for a run that stops because of `cause`, a non-finite loss or weight."""
    return InputError(f"{cause}, so training stopped. The last good checkpoint is kept. Try a lower learning_rate.")
