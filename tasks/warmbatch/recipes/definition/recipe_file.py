"""Reads a recipe's file, with the schemas that it names."""

import os
import posixpath
from collections.abc import Iterator
from typing import Any

from msgspec import field

from warmbatch.formats.text_files import read_text
from warmbatch.recipes.definition.spec import Recipe, TableFile
from warmbatch.recipes.state.run_context import is_dated
from warmbatch.storage.addresses import file_at, is_remote
from warmbatch.validation.json_text import parse_json
from warmbatch.validation.yaml_file import Place, YamlFile, at, checked
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.record import Record


class RecipeFile(Record, frozen=True):
    """A recipe as a schedule keeps it, which needs nothing else but its tables."""

    file: str
    text: str
    given: dict[str, Any]  # Its values, with the schemas that it names.
    addresses: dict[str, str] = field(default_factory=dict)  # Of its tables, by their path in the file.
    schema_files: list[str] = field(default_factory=list)

    @property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.given)


def read_recipe_file(address: str) -> RecipeFile:
    folder = posixpath.dirname(address) if is_remote(address) else os.path.dirname(absolute(address))  # noqa: PTH120
    return parse_recipe_file(address, read_text(file_at(address)), folder)


def parse_recipe_file(name: str, text: str, folder: str | None) -> RecipeFile:
    """Without a folder, it may name only s3:// addresses."""
    file, schema_files = YamlFile(name, text), []
    with file.with_lines():
        for place, step in _generate_steps(file.value):
            with at(*place):
                if isinstance(path := step.get("json_schema"), str):
                    is_inline = path.lstrip().startswith("{")
                    if not is_inline:
                        schema_files.append(_resolved(path, folder))
                    step["json_schema"] = _schema(path if is_inline else read_text(file_at(schema_files[-1])))
        addresses = {}
        for place, table in tables_in(checked(Recipe, file.value)):
            with at(*place):
                is_dated(table.table)
                addresses[table.table] = _resolved(table.table, folder)
    return RecipeFile(name, text, file.value, addresses, schema_files)


def tables_in(recipe: Recipe) -> Iterator[tuple[Place, TableFile]]:
    if recipe.source:
        yield ("source",), recipe.source
    for name, sampler in recipe.sample.items():
        if sampler.examples:
            yield ("sample", name, "examples"), sampler.examples
    for number, step in enumerate(recipe.steps):
        for place, against in enumerate(step.dedupe.against if step.dedupe else ()):
            yield ("steps", number, "dedupe", "against", place), against


def _generate_steps(given: Any) -> Iterator[tuple[Place, dict[str, Any]]]:
    steps = given.get("steps") if isinstance(given, dict) else None
    for number, step in enumerate(steps if isinstance(steps, list) else ()):
        if isinstance(step, dict) and isinstance(step.get("generate"), dict):
            yield ("steps", number, "generate", "json_schema"), step["generate"]


def _schema(text: str) -> Any:
    try:
        return parse_json(text, subject="It")
    except BadRequest as error:
        raise Refused(f"Cannot read `json_schema`. {error}") from None


def _resolved(path: str, folder: str | None) -> str:
    if "://" in path:
        return path
    if folder is None:
        raise Refused(f"There is no folder here for {path} to be in; give an s3:// address.")
    if not is_remote(folder):
        return absolute(os.path.join(folder, os.path.expanduser(path)))  # noqa: PTH111, PTH118
    bucket, _, key = f"{folder}/{path}".removeprefix("s3://").partition("/")
    return f"s3://{bucket}/{posixpath.normpath(key)}{'/' * path.endswith('/')}"


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
