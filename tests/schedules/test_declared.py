"""Keeping the store in step with a file of schedules."""

import json

import pytest

from warmbatch.fleet.schedules.declared import keep_declared, read_declared
from warmbatch.fleet.schedules.records import definition_log, latest_definition
from warmbatch.storage.addresses import store_at

JOB = {"input": "s3://logs/in.csv", "options": {"model": "echo", "prompt": "{{ text }}", "max_tokens": 8}}
RECIPE = {
    "recipe": "name: r\nsource: s3://logs/in.csv\nmodel: echo\nsteps:\n  - generate: {column: a, prompt: '{{ text }}'}"
}


@pytest.fixture
def store(tmp_path):
    return store_at(str(tmp_path / "store"))


@pytest.fixture
def declare(store, tmp_path):
    def call(now, **settings):
        file = tmp_path / "schedules.yaml"
        file.write_text(json.dumps({"schedules": [{"name": "s", "cron": "@daily", **settings}]}))
        keep_declared(store, "s", read_declared(str(file))["s"], now)

    return call


@pytest.mark.parametrize("work", [JOB, RECIPE], ids=["job", "recipe"])
def test_a_declared_schedule_is_stored_again_only_when_it_changes(store, declare, work):
    declare(1000.0, **work)
    declare(1001.0, **work)
    assert len(definition_log(store, "s").numbers()) == 1

    declare(1002.0, **work, priority=5)
    declare(1003.0, **work, priority=5)
    stored = latest_definition(store, "s")
    assert (stored.version, stored.priority, stored.since) == (1, 5, 1000.0)


def test_a_new_order_of_a_schemas_properties_is_a_change(store, declare):
    for order in ("ab", "ba"):
        schema = {"type": "object", "properties": {name: {"type": "integer"} for name in order}}
        declare(1000.0, input=JOB["input"], options=JOB["options"] | {"json_schema": json.dumps(schema)})
    assert list(latest_definition(store, "s").options["json_schema"]["properties"]) == ["b", "a"]
