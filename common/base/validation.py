"""Validation of typed values that come from YAML or the command line."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from common.base.errors import InputError

# MONAI evaluates a string in a config that begins with one of these.
CONFIG_SYNTAX_PREFIXES = ("$", "@", "%")


def _parse_number(value: object) -> object:
    if isinstance(value, bool):  # A flag without a value arrives as True, which would validate as 1.
        raise ValueError("needs a number")
    if isinstance(value, str):  # YAML reads 1e-4 and 6e3 as strings.
        with suppress(ValueError):
            return float(value)
    return value


NonNegativeInt = Annotated[int, BeforeValidator(_parse_number), Field(ge=0)]
PositiveInt = Annotated[int, BeforeValidator(_parse_number), Field(ge=1)]
FiniteFloat = Annotated[float, BeforeValidator(_parse_number), Field(allow_inf_nan=False)]
NonNegativeFloat = Annotated[float, BeforeValidator(_parse_number), Field(ge=0, allow_inf_nan=False)]
PositiveFloat = Annotated[float, BeforeValidator(_parse_number), Field(gt=0, allow_inf_nan=False)]
Probability = Annotated[NonNegativeFloat, Field(le=1)]
ProperFraction = Annotated[float, BeforeValidator(_parse_number), Field(ge=0, lt=1)]


def _parse_name(value: object) -> object:
    """Undo Fire's and MONAI's changes to a string, and strip the space that escapes a leading $, @ or %."""
    is_name = isinstance(value, str | int) and not isinstance(value, bool)
    return str(value).strip().replace("::", "#") if is_name else value


def _split_names(value: object) -> object:
    return [name for name in str(value).split(",") if name.strip()] if isinstance(value, str | int) else value


_Name = Annotated[str, BeforeValidator(_parse_name), Field(min_length=1)]
Names = Annotated[tuple[_Name, ...], BeforeValidator(_split_names)]


class StrictModel(BaseModel):
    """An immutable model that rejects unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)

    @classmethod
    def validate_values(cls, values: Mapping[str, Any], heading: str = "Invalid settings") -> Self:
        """Create a model from `values`, or raise one `InputError` that lists each invalid field below `heading`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError.from_messages(heading, list(map(_format_error, error.errors()))) from None


def _format_error(details: Mapping[str, Any]) -> str:
    reason: str = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not details["loc"]:
        return reason
    reason = "is missing" if details["type"] == "missing" else f"{reason} (got {details['input']!r})"
    return f"{details['loc'][0]}: {reason}"


def parse_path(value: object) -> Path:
    """Convert `value` to an absolute path, undoing Fire's and MONAI's changes to it."""
    if isinstance(value, bool) or value == "":
        raise ValueError("needs a path")
    if not isinstance(value, str | int | Path):
        raise ValueError("was not read as a path; begin it with ./")
    path = Path(str(value)).expanduser().absolute()
    return path if path.exists() else Path(str(path).replace("::", "#"))  # MONAI replaces every # with ::.


UserPath = Annotated[Path, BeforeValidator(parse_path)]
