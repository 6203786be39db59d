"""Opens the tables that a recipe's file names, and checks the recipe against them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from warmbatch.formats.images.sources import AllowedImages, folder_of_table
from warmbatch.formats.table.reader import ReadOptions, Table, read_table
from warmbatch.jobs.formats.table import TABLE
from warmbatch.notes import collected_notes, collecting_notes
from warmbatch.recipes.definition.pipeline import Pipeline, build_pipeline
from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.state.records import StoredTable
from warmbatch.recipes.state.run_context import RunContext, is_dated
from warmbatch.recipes.state.tables import describe, image_addresses
from warmbatch.recipes.steps.fields import TableColumn, TableFile
from warmbatch.storage.overwrites import NamedPath, model_files
from warmbatch.validation.yaml_file import ConfigError, YamlFile, at
from warmbatch_worker.options import as_key, spelling


@dataclass(frozen=True)
class CheckedRecipe:
    """A pipeline while its file's tables are open, which is all that is needed to create a run."""

    file: RecipeFile
    pipeline: Pipeline
    open_tables: dict[str, Table]
    notes: list[str]

    @property
    def source_address(self) -> str:
        source = self.pipeline.recipe.source
        return self.pipeline.context.path(self.file.addresses[source.table]) if source else ""

    def allowed_images(self) -> AllowedImages:
        source = self.pipeline.recipe.source
        if source is None:
            return AllowedImages()
        folder = folder_of_table(self.source_address)
        return AllowedImages(own_folder=folder, path=self.file.media_path, domains=source.allowed_media_domains)

    def image_addresses(self) -> Iterator[str]:
        """Yield the path or web address of each image in the source that a step shows to a model."""
        if source := self.pipeline.recipe.source:
            yield from image_addresses(self.open_tables[source.table], self.pipeline.columns.images)

    @property
    def is_dated(self) -> bool:
        """Return whether a template or a path uses `run`, so that another date makes another dataset."""
        return self.pipeline.columns.is_dated or any(map(is_dated, self.file.addresses.values()))


def check_without_tables(file: RecipeFile, context: RunContext) -> Pipeline:
    """Check the recipe as far as that needs no table."""
    recipe = file.recipe
    with YamlFile(file.file, file.text).with_lines():
        for place, table in recipe.tables():
            with at(*place):
                context.path(table.table)
        return build_pipeline(recipe, context, {})


def files_read(file: RecipeFile, context: RunContext) -> list[NamedPath]:
    """Return the files that a run of the recipe reads, which no output may overwrite."""
    files = [NamedPath("the recipe", file.file)]
    for model in check_without_tables(file, context).models:
        files += model_files("the recipe's model", model.name)
    files += [NamedPath("the recipe's table", context.path(address)) for address in file.addresses.values()]
    files += [NamedPath("the recipe's schema", address) for address in file.schema_files]
    return files


@contextmanager
def load(file: RecipeFile, context: RunContext) -> Iterator[CheckedRecipe]:
    draft = check_without_tables(file, context)
    tables: dict[str, StoredTable] = {}
    open_tables: dict[str, Table] = {}
    sheets: dict[str, str | None] = {}
    with spelling(as_key, only=TableFile.model_fields), ExitStack() as stack:
        with collecting_notes(quietly=True), YamlFile(file.file, file.text).with_lines():
            for place, table in draft.recipe.tables():
                path = table.table
                if sheets.setdefault(path, table.sheet) != table.sheet:
                    raise ConfigError(
                        f"A recipe reads one sheet of {path}; save the other as a file of its own.", *place
                    )
                if path in tables:
                    continue
                wanted = list(draft.columns.assumed)
                if isinstance(table, TableColumn) and table.column:
                    wanted.append(table.column)
                with at(*place):
                    address = context.path(file.addresses[path])
                    options = ReadOptions(wanted, table.encoding, table.backslash_escapes, table.sheet)
                    open_tables[path] = stack.enter_context(read_table(address, TABLE.input_files(address), options))
                    tables[path] = describe(open_tables[path], table.encoding)
            pipeline = build_pipeline(draft.recipe, context, tables)
            notes = collected_notes()
        yield CheckedRecipe(file=file, pipeline=pipeline, open_tables=open_tables, notes=notes)
