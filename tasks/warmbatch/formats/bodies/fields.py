"""The kinds of value that the fields of a request's body take."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_N = 1024
MAX_PHRASES = 4096  # Stop strings, and bad words.


def whole(value: Any) -> Any:
    """Return a whole float as an integer. Data frames write the integers of a column with gaps as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def integer_key(value: Any) -> Any:
    """Return a key of digits as an integer, since the keys of a JSON object are always text."""
    return int(value) if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 12 else value


Integer = Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(whole)]
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(whole)]
TokenIds = list[Annotated[int, Field(ge=0, lt=2**31)]]
Phrases = Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=MAX_PHRASES), BeforeValidator(_listed)]
Alternatives = Annotated[int, Field(ge=0, le=20), BeforeValidator(whole)]
Samples = Annotated[int, Field(ge=1, le=MAX_N), BeforeValidator(whole)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Verbosity = Literal["low", "medium", "high"]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class Nested(Strict):
    """An object within a body, where null means the default too."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given
