"""Runs recipes through the command line, without a real model."""

import json
from textwrap import dedent

import pyarrow.parquet as pq

from support.scribe import prompt_of, scribe


class RecipeHarness:
    """A folder in which recipes run through the command, on the fake model of support/scribe.py."""

    def __init__(self, warmbatch, folder):
        self.warmbatch = warmbatch
        self.folder = folder
        self.file = folder / "recipe.yaml"
        self.output = folder / "out"
        self.store = folder / ".warmbatch"
        self.loaded = []
        self.requests = []
        self.prompts = []
        self.table("docs.csv", "doc", *(f"doc {number}" for number in range(10)))

    def table(self, name, *lines):
        (self.folder / name).write_text("\n".join(lines) + "\n")

    def start_worker(self, models, *_):
        self.loaded.append(models.main.name)
        return scribe(models.main.name, models.main.version, asked=self._note)

    def _note(self, request):
        self.requests.append(request)
        self.prompts.append(prompt_of(request))

    def run(self, text, *flags, head="name: test\nmodel: scribe\n"):
        self.file.write_text(head + dedent(text).lstrip("\n"))
        outcome = self.warmbatch("recipe", "run", self.file, "-o", self.output, *flags)
        if outcome.status in (0, 3) and "--preview" not in flags:
            outcome.stats = json.loads((self.output / "_run.json").read_text())
            outcome.rows, outcome.rejected = self.read("data/*"), self.read("rejected/*")
        return outcome

    def rows(self, text, *flags):
        outcome = self.run(text, *flags)
        assert outcome.status == 0, outcome.err
        return outcome.rows

    def read(self, pattern):
        return [row for path in sorted(self.output.glob(pattern)) for row in pq.read_table(path).to_pylist()]
