"""The files that a run of a recipe reads."""

from warmbatch.recipes.definition.loading import check_without_tables
from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.state.run_context import RunContext
from warmbatch.storage.overwrites import Named, model_files


def files_read(script: RecipeFile, occasion: RunContext) -> list[Named]:
    files = [Named("the recipe", script.file)]
    for model in check_without_tables(script, occasion).models:
        files += model_files("the recipe's model", model.name)
    files += [Named("the recipe's table", occasion.path(address)) for address in script.addresses.values()]
    files += [Named("the recipe's schema", address) for address in script.schema_files]
    return files
