"""The rule for the name of a recipe or a schedule, which becomes a part of store keys."""

import re
from typing import Annotated

from pydantic import AfterValidator


def is_valid_name(text: str) -> bool:
    return re.fullmatch("[A-Za-z0-9][A-Za-z0-9._-]{0,62}", text) is not None


def _check_name(text: str) -> str:
    if not is_valid_name(text):
        raise ValueError(
            "should be up to 63 letters, digits, dots, underscores and dashes, and begin with a letter or digit"
        )
    return text


Name = Annotated[str, AfterValidator(_check_name)]
