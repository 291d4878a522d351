"""The public settings classes, which inherit option groups as flat fields. See docs/reference/settings.md."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from common.base.validation import Names, NonNegativeFloat, PositiveFloat, Probability, ProperFraction
from common.data.cache import CacheOptions
from common.datasets.splitting import HoldoutOptions, SplitOptions
from common.inference.sliding_window import InferenceOptions
from common.io.mask_formats import OutputFormat
from common.networks.pretrained import EncoderSource
from common.schemas.results import DistanceUnit
from common.training.handlers.foreground import ForegroundOptions
from common.training.run_directory import RunOptions
from common.training.schedules import gaussian_ramp


class Settings(InferenceOptions, RunOptions):
    """The settings that training, evaluation and prediction have in common."""


class ScoringSettings(CacheOptions, HoldoutOptions, Settings):
    """The settings of the jobs that read a labelled dataset.

    Args:
        unit: The unit of surface distances. The default is "mm" if the files have a spacing.
    """

    unit: DistanceUnit | None = None


class PredictionSettings(Settings):
    """The settings of `inference.yaml`, besides the inherited option groups.

    Args:
        subnet: One of the plan's `networks`, to use instead of the ensemble.
        output_format: The file format of masks: "nifti", "nrrd", "png", "dicom-seg" or "rtstruct".
        uncertainty: Whether prediction also writes an entropy map.
        probabilities: Whether prediction also writes the probability of each class.
        patients: Groups of case names, each of one patient. They override the patients that are inferred.
    """

    subnet: str | None = None
    output_format: OutputFormat = "nifti"
    uncertainty: bool = False
    probabilities: bool = False
    patients: tuple[Names, ...] = ()

    @model_validator(mode="after")
    def _check_subnet(self) -> Self:
        if self.subnet is not None and self.plan.networks.count(self.subnet) != (len(self.weights_paths) or 1):
            raise ValueError(
                f"subnet: should name one of {list(self.plan.networks)} that is in each file of weights once "
                f"(got {self.subnet!r})"
            )
        return self

    @property
    def subnet_indices(self) -> list[int]:
        """The indices of the plan's `networks` that predict."""
        return [index for index, name in enumerate(self.plan.networks) if self.subnet in (None, name)]


class EvaluationSettings(ScoringSettings, PredictionSettings):
    """The settings of `evaluate.yaml`. All fields are inherited."""


class TrainingSettings(ForegroundOptions, SplitOptions, ScoringSettings):
    """The settings of `train.yaml`, which a method's settings subclass. The config reads the fields below.

    Args:
        recipe: The name of the set of default values, such as "paper", "fast" or "demo".
        use_unlabeled: False trains the labelled-only baseline.
        replace_layers: Whether `weights` may have other classes or channels. Their layers for those are replaced.
        encoder_weights: What the encoder of a `resnet18` starts from, unless there are `weights`. It is a
            .safetensors file, or the name of a model on the Hugging Face Hub.
        rotation: The maximum rotation of a patch, in degrees.
        mirror: The axes, of 0 and 1, that are flipped at random. True means both.
        plain_weak_view: Whether teachers receive a patch before it is warped.
        appearance_change: The strength of the intensity augmentation.
        learning_rate: The optimiser's learning rate, before the schedule.
        momentum: The optimiser's momentum.
        weight_decay: The optimiser's weight decay.
    """

    recipe: str
    use_unlabeled: bool = True
    replace_layers: bool = False
    encoder_weights: EncoderSource | None = None
    rotation: Annotated[NonNegativeFloat, Field(le=180)] = 0
    mirror: bool | tuple[Literal[0, 1], ...] = False
    plain_weak_view: bool = False
    appearance_change: NonNegativeFloat = 1
    learning_rate: PositiveFloat = 0.01
    momentum: ProperFraction = 0.9
    weight_decay: NonNegativeFloat = 1e-4

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        if self.encoder_weights and "resnet18" not in self.plan.networks:
            raise ValueError(
                f"encoder_weights: needs resnet18 in networks (got {list(self.plan.networks)}). "
                "Plan the bundle with --encoder_weights"
            )
        return self

    @property
    def needs_unlabeled(self) -> bool:
        """Whether unlabelled scans are read at all."""
        return self.use_unlabeled

    @property
    def is_demo(self) -> bool:
        return self.recipe == "demo"


class WeightedLossSettings(TrainingSettings):
    """The settings of a method that trains `network_count` networks with a weighted unlabelled loss.

    Args:
        unlabeled_weight: λ, the weight of the unlabelled loss after its ramp-up.
        ramp_share: The fraction of the run that the ramp-up takes.
    """

    network_count: ClassVar[int] = 1

    unlabeled_weight: NonNegativeFloat = 0.1
    ramp_share: Probability = 1

    @model_validator(mode="after")
    def _check_network_count(self) -> Self:
        if len(self.plan.networks) != self.network_count:
            raise ValueError(
                f"networks: this method trains exactly {self.network_count} (got {list(self.plan.networks)})"
            )
        return self

    def compute_unlabeled_weight(self, progress: float) -> float:
        """Return λ when the fraction `progress` of the run is complete."""
        return self.unlabeled_weight * gaussian_ramp(progress, self.ramp_share)
