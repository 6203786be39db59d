"""What a release stored for recipes and schedules opens in every later one. Never edit the folders here."""

import json
import shutil
from pathlib import Path

import pytest

from warmbatch.fleet.schedules.records import Launch, Schedule, Trigger
from warmbatch.recipes.state import records
from warmbatch.storage.records import decode, encode

pytestmark = pytest.mark.parametrize("version", range(1, records.FORMAT + 1))


@pytest.fixture
def frozen(harness, version):
    folder = Path(__file__).with_name(f"format-{version}")
    shutil.copytree(folder / "store", harness.store)
    shutil.copy(folder / "docs.csv", harness.folder)
    return folder


@pytest.mark.parametrize("method", ["exact", "minhash", "embedding"])
def test_a_run_is_written_again_and_its_stored_fingerprints_still_match(harness, frozen, method):
    """Two runs took the first four documents, and the second stored the fingerprints of the first."""
    docs = (frozen / "docs.csv").read_text().splitlines()[1:]
    assert harness.warmbatch("recipe", "results", method, "-o", harness.output, "--store", harness.store).status == 0
    assert [row["text"] for row in harness.read("data/*")] == docs[2:4]
    third = harness.run((frozen / f"{method}.yaml").read_text(), "--seed", 3, head="")
    assert [row["text"] for row in third.rows] == docs[4:6]


def test_a_schedule_is_listed_as_it_was(harness, frozen):
    (now,) = json.loads(harness.warmbatch("schedule", "list", "--json", "--store", harness.store).out)
    assert json.loads((frozen / "schedule.json").read_text()).items() <= now.items()


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [
        ("recipes/runs/*/run.json", records.Run),
        ("recipes/runs/*/basis.json", records.Baseline),
        ("recipes/runs/*/end.json", records.RunEnd),
        ("recipes/runs/*/published.json", records.PublishedDataset),
        ("recipes/runs/*/rounds/*/plan.json", records.RoundPlan),
        ("recipes/runs/*/rounds/*/outcome.json", records.RoundResult),
        ("recipes/runs/*/rounds/*/steps/*.json", records.StepResult),
        ("schedules/defined/*/*.json", Schedule),
        ("schedules/fired/*/*.json", Trigger),
        ("schedules/launched/*/*.json", Launch),
    ],
)
def test_each_record_is_still_written_with_the_same_bytes(version, pattern, kind):
    paths = list(Path(__file__).with_name(f"format-{version}").glob(f"store/{pattern}"))
    assert paths
    for path in paths:
        assert encode(decode(kind, path.read_bytes(), path.name)) == path.read_bytes()


@pytest.mark.parametrize("method", ["exact", "minhash", "embedding"])
def test_a_stored_run_is_found_again_by_the_command_that_began_it(harness, frozen, method):
    again = harness.run((frozen / f"{method}.yaml").read_text(), "--seed", 2, head="")
    stored = {path.name for path in (frozen / "store/recipes/names" / method).iterdir()}
    assert (again.stats["run"] in stored, harness.prompts) == (True, [])
