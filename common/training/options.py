"""The options that every trainer reads."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from common.base.validation import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ProperFraction
from common.data.sampler import SamplerOptions
from common.networks.layers import Initialization
from common.runtime.serialization import WeightsOptions

MAX_WARMUP_SHARE = 0.9


class TrainerOptions(SamplerOptions, WeightsOptions):
    """The length of a run, and the intervals of its handlers.

    Args:
        max_iterations: The number of steps. It takes precedence over `max_minutes`.
        max_minutes: A time budget, which `TimeBudget` converts to iterations.
        pause_at: The iteration at which to stop with a checkpoint.
        warmup_share: The initial fraction of the run that uses labelled samples only.
        warmup_iterations: The minimum length of that warm-up, but at most `MAX_WARMUP_SHARE` of the run.
        initialization: How convolution weights are initialised.
        validation_interval: The iterations between validations.
        checkpoint_seconds: The time between checkpoints.
        cuda_graphs: Whether a step that can be captured is replayed as a CUDA graph.
    """

    max_iterations: PositiveInt | None = None
    max_minutes: PositiveFloat | None = None
    pause_at: PositiveInt | None = None
    warmup_share: ProperFraction = 0
    warmup_iterations: NonNegativeInt = 0
    initialization: Initialization = "default"
    validation_interval: Annotated[PositiveInt, Field(ge=100)] = 500
    checkpoint_seconds: NonNegativeFloat = 300
    cuda_graphs: bool = False

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.max_iterations is None and self.max_minutes is None:
            raise ValueError("max_iterations: set it, or max_minutes")
        return self

    def get_warmup_share(self, iteration_count: float) -> float:
        """Return the fraction of a run of `iteration_count` steps that uses labelled samples only."""
        return max(self.warmup_share, min(self.warmup_iterations / iteration_count, MAX_WARMUP_SHARE))
