"""What is noted while an input is read reaches whoever submitted it, and stays with the job."""

import json

import pytest
from celery import Celery

from support.fleet import TIMEOUT, until
from warmbatch.notes import collected_notes, collecting_notes, note

TABLE = "text,output\na,1\nb\n"
NOTES = ("There is already a column 'output'", "fewer cells than its header")


@pytest.mark.slow
def test_every_way_to_submit_shows_and_keeps_the_notes(local_fleet, serve, warmbatch, tmp_path, monkeypatch):
    controller, _, api = local_fleet.controller(), local_fleet.worker(), serve(local_fleet)
    monkeypatch.setenv("WARMBATCH_API_KEY", "own-key")
    (table := tmp_path / "in.csv").write_text(TABLE)
    asked = "submit", table, "--model", "echo", "--raw", "--prompt", "{{ text }}", "--max-tokens", 1
    for way in ([], ["--wait"], ["--url", api.url], ["--url", api.url, "--wait", "--stats", tmp_path / "stats.json"]):
        done = warmbatch(*asked, *way)
        shown = warmbatch("status", job := done.out.strip()).out
        assert [(done.err.count(text), shown.count(text)) for text in NOTES] == [(1, 1), (1, 1)], done.err
    notes = json.loads((tmp_path / "stats.json").read_text())["notes"]
    assert api.openai.batches.retrieve(f"batch_{job}").notes == notes == api.client.job(job).retry().status().notes

    with Celery("other", broker=local_fleet.server.url, set_as_current=False) as app:
        options = {"model": "echo", "prompt": "{{ text }}", "raw": True, "max_tokens": 1, "team": "search"}
        task = app.send_task("warmbatch.submit", [[{"text": "a", "output": 1}]], options, queue="warmbatch").id
    assert NOTES[0] in " ".join(until(lambda: local_fleet.client.find(task)).wait(TIMEOUT).notes)
    assert api.client.find(task) is None  # The job is another team's.
    assert [text for text in NOTES if text in controller.log.read_text()] == []


def test_an_input_cannot_make_a_record_of_any_size():
    with collecting_notes(quietly=True):
        for number in [*range(150), 0]:
            note(f"Note {number}.")
        assert collected_notes()[99:] == ["Note 99.", "50 more notes are left out."]
