"""The example notebook, in a real kernel and on the real small model."""

import nbformat
import pytest
from nbclient import NotebookClient

from support.manual import ROOT


@pytest.mark.slow
def test_the_notebook_runs_and_shows_progress():
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    outputs = notebook.cells[-2].outputs
    assert "6/6" in "".join(output.text for output in outputs if output.output_type == "stream")
    (table,) = (output.data["text/plain"] for output in outputs if output.output_type == "execute_result")
    assert table.count("True") + table.count("False") == 6
