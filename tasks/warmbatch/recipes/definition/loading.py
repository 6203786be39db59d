"""Checks a recipe against its tables."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from warmbatch.formats.table.reader import ReadOptions, Table, read_table
from warmbatch.jobs.formats.table import TABLE
from warmbatch.notes import collected_notes, collecting_notes
from warmbatch.recipes.definition.pipeline import Pipeline, build_pipeline
from warmbatch.recipes.definition.recipe_file import RecipeFile, tables_in
from warmbatch.recipes.state.records import StoredTable
from warmbatch.recipes.state.run_context import RunContext, is_dated
from warmbatch.recipes.state.tables import describe
from warmbatch.validation.yaml_file import YamlFile, at


@dataclass(frozen=True)
class CheckedRecipe:
    script: RecipeFile
    occasion: RunContext
    pipeline: Pipeline
    tables: dict[str, StoredTable]
    contents: dict[str, Table]
    notes: list[str]

    @property
    def source(self) -> str:
        source = self.script.recipe.source
        return self.occasion.path(self.script.addresses[source.table]) if source else ""

    @property
    def is_dated(self) -> bool:
        return self.pipeline.flow.is_dated or any(map(is_dated, self.script.addresses.values()))


def check_without_tables(script: RecipeFile, occasion: RunContext) -> Pipeline:
    """As far as that needs no table."""
    with YamlFile(script.file, script.text).with_lines():
        for place, table in tables_in(script.recipe):
            with at(*place):
                occasion.path(table.table)
        return build_pipeline(script.recipe, occasion, {})


@contextmanager
def load(script: RecipeFile, occasion: RunContext) -> Iterator[CheckedRecipe]:
    recipe, wanted = script.recipe, check_without_tables(script, occasion).flow.assumed
    tables: dict[str, StoredTable] = {}
    contents: dict[str, Table] = {}
    with ExitStack() as open_tables:
        with collecting_notes(quietly=True), YamlFile(script.file, script.text).with_lines():
            for place, table in tables_in(recipe):
                if table.table not in tables:
                    with at(*place):
                        address = occasion.path(script.addresses[table.table])
                        names = [*wanted, *filter(None, [getattr(table, "column", None)])]
                        options = ReadOptions(names, table.encoding, table.backslash_escapes)
                        content = read_table(address, TABLE.input_files(address), options)
                        contents[table.table] = open_tables.enter_context(content)
                        tables[table.table] = describe(contents[table.table], table.encoding)
            pipeline, notes = build_pipeline(recipe, occasion, tables), collected_notes()
        yield CheckedRecipe(script, occasion, pipeline, tables, contents, notes)
