"""Reads a recipe's file, with the JSON schemas that it names.

Every command imports this module. `spec` brings the steps, and with them Arrow and NumPy, which are slow to import, so
it is imported only when a recipe is validated.
"""

import os
import posixpath
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import field

from warmbatch.formats.text_files import read_text
from warmbatch.recipes.state.run_context import is_dated
from warmbatch.storage.addresses import file_at, is_remote
from warmbatch.validation.json_text import parse_json
from warmbatch.validation.yaml_file import Place, YamlFile, at, checked
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.record import Record

if TYPE_CHECKING:
    from warmbatch.recipes.definition.spec import Recipe


class RecipeFile(Record, frozen=True):
    """A recipe that needs no other file but its tables. A schedule stores it in this form."""

    file: str
    text: str
    values: dict[str, Any] = field(name="given")  # The parsed file, with the JSON schemas that it names filled in.
    addresses: dict[str, str] = field(default_factory=dict)  # Each table's address, by its path in the file.
    schema_files: list[str] = field(default_factory=list)
    media_path: str | None = None  # The address of the source's `allowed_local_media_path`.

    @property
    def recipe(self) -> "Recipe":
        from warmbatch.recipes.definition.spec import Recipe

        return Recipe.model_validate(self.values)


def read_recipe_file(address: str) -> RecipeFile:
    folder = posixpath.dirname(address) if is_remote(address) else os.path.dirname(absolute(address))  # noqa: PTH120
    return parse_recipe_file(address, read_text(file_at(address)), folder)


def parse_recipe_file(name: str, text: str, folder: str | None) -> RecipeFile:
    """Paths in the text are relative to the folder. Without a folder, it may name only s3:// addresses."""
    from warmbatch.recipes.definition.spec import Recipe

    yaml = YamlFile(name, text)
    schema_files = []
    addresses = {}
    with yaml.with_lines():
        for place, step in _steps_with_schema_text(yaml.value):
            with at(*place):
                schema = step["json_schema"]
                if not schema.lstrip().startswith("{"):
                    schema_files.append(_resolve(schema, folder))
                    schema = read_text(file_at(schema_files[-1]))
                step["json_schema"] = _parse_schema(schema)
        recipe = checked(Recipe, yaml.value)
        with at("source", "allowed_local_media_path"):
            given = recipe.source.allowed_local_media_path if recipe.source else None
            media_path = given and _resolve(given, folder)
        for place, table in recipe.tables():
            with at(*place):
                is_dated(table.table)  # It refuses a path that is not a valid template.
                addresses[table.table] = _resolve(table.table, folder)
    return RecipeFile(
        file=name, text=text, values=yaml.value, addresses=addresses, schema_files=schema_files, media_path=media_path
    )


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def _steps_with_schema_text(values: Any) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Yield each `generate` whose schema is a path or JSON text. The values have not been validated yet."""
    steps = values.get("steps") if isinstance(values, dict) else None
    if not isinstance(steps, list):
        return
    for number, step in enumerate(steps):
        generate = step.get("generate") if isinstance(step, dict) else None
        if isinstance(generate, dict) and isinstance(generate.get("json_schema"), str):
            yield ("steps", number, "generate", "json_schema"), generate


def _parse_schema(text: str) -> Any:
    try:
        return parse_json(text, subject="It")
    except BadRequest as error:
        raise Refused(f"Cannot read `json_schema`. {error}") from None


def _resolve(path: str, folder: str | None) -> str:
    if "://" in path:
        return path
    if folder is None:
        raise Refused(f"There is no folder here for {path} to be in; give an s3:// address.")
    if not is_remote(folder):
        return absolute(os.path.join(folder, os.path.expanduser(path)))  # noqa: PTH111, PTH118
    bucket, _, key = f"{folder}/{path}".removeprefix("s3://").partition("/")
    address = f"s3://{bucket}/{posixpath.normpath(key)}"
    return f"{address}/" if path.endswith("/") else address
