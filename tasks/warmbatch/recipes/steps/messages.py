"""`output.messages` lays each row out as a conversation. It runs as the last step."""

from warmbatch.recipes.state.batches import RecipeRow
from warmbatch.recipes.steps.base import BuildContext, RecipeStep, StepOptions, StepOutput
from warmbatch.recipes.steps.fields import Jinja
from warmbatch.validation.yaml_file import at


class Messages(StepOptions):
    system: Jinja | None = None
    user: Jinja
    assistant: Jinja


class MessagesStep(RecipeStep):
    def __init__(self, options: Messages, context: BuildContext) -> None:
        self._templates = {}
        for role, text in options:
            if text is not None:
                with at(role):
                    self._templates[role] = context.columns.template(text, role)
        context.columns.add("messages", [{"role": "string", "content": "string"}])

    def process_row(self, row: RecipeRow) -> StepOutput:
        messages = [{"role": role, "content": render(row.cells)} for role, render in self._templates.items()]
        return [row.with_cells({"messages": messages})]
