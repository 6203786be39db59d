"""Finds the adapter that a row's `model` names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from warmbatch.validation.problems import show
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Request


class Adapters(NamedTuple):
    names: Sequence[str]
    base: Sequence[str]  # These name the model without any adapter.

    def chosen_by(self, model: Any, request: Request) -> Request:
        """Return the request with its adapter. An unknown name fails, so that it never gets the base model's answer."""
        if model in (None, "", *self.base):
            return request
        if (name := str(model)) not in self.names:
            known = ", ".join([*self.names, *self.base[:1]])
            raise BadRequest(
                f"There is no model or adapter {show(name)}; use one of {known}.", "model", "model_not_found"
            )
        return replace(request, adapter=name)
