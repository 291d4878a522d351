"""The training runs of a benchmark, in the order that a job array numbers them."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from common.base.validation import Names, NonNegativeInt, PositiveInt, StrictModel
from semiseg.commands.planning import DEFAULT_METHOD


def _split_numbers(value: object) -> object:
    return str(value).split(",") if isinstance(value, str | int) else value


@dataclass(frozen=True)
class Task:
    """One run. Without a `method` it trains on labels only, and without `num_labeled` on all of them."""

    method: str | None
    num_labeled: int | None
    seed: int

    @property
    def name(self) -> str:
        return f"{self.method or 'labels'}_{self.num_labeled or 'all'}_seed{self.seed}"

    @property
    def bundle_method(self) -> str:
        """The baselines use the default method's bundle, so that they do not depend on which methods are compared."""
        return self.method or DEFAULT_METHOD


class Grid(StrictModel):
    """The methods, label counts and seeds of a benchmark."""

    methods: Annotated[Names, Field(min_length=1)]
    num_labeled: Annotated[tuple[PositiveInt, ...], BeforeValidator(_split_numbers), Field(min_length=1)]
    seeds: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_split_numbers), Field(min_length=1)]

    @model_validator(mode="after")
    def _check_duplicates(self) -> Self:
        for name, values in self:
            if len(set(values)) < len(values):
                raise ValueError(f"{name}: should list each value once (got {list(values)})")
        return self

    def list_tasks(self) -> list[Task]:
        """Return the tasks seed by seed, so that a further seed renumbers none."""
        cells = [(method, count) for count in self.num_labeled for method in (None, *self.methods)]
        return [Task(method, count, seed) for seed in self.seeds for method, count in [*cells, (None, None)]]
