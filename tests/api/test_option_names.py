"""An error names an option as its caller wrote it, whichever way the job came in."""

import ast
import re
from pathlib import Path

import pytest

import warmbatch as package
from support.fleet import TIMEOUT, until
from warmbatch import Client, Refused
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.fleet.schedules.declared import read_declared
from warmbatch_worker.options import as_flag, as_key, as_keyword, option_name, option_set_to, spelling

ASKING = {"model": "echo", "prompt": "{{ text }}"}
# Each mistake, with the option that its message must name.
MISTAKES = [
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": 7.0}, "temperature"),
    ({"top_k": 5}, "top_k"),
    ({"thinking_budget": -5}, "thinking_budget"),
    ({"prompt_name": "query"}, "prompt_name"),
    ({"regex": "("}, "regex"),
    ({"prompt": "{{ text "}, "prompt"),
]
# These show only once the table has been read.
MISTAKES_IN_THE_INPUT = [({"id_column": "absent"}, "id_column"), ({"offset": 9}, "offset")]


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("text,other\na,b\n")
    return path


def flags(options):
    return [word for name, value in options.items() for word in (as_flag(name), value)]


def assert_names_key(message, name):
    assert f"`{name}`" in message and not re.search(r"--\w", message), message


def assert_names_flag(message, name):
    assert as_flag(name) in message and f"`{name}`" not in message, message


@pytest.mark.parametrize(
    ("spell", "expected"),
    [
        (as_flag, ["--top-k", "--no-thinking", "--dtype float32"]),
        (as_keyword, ["`top_k`", "`thinking=False`", "`dtype='float32'`"]),
        (as_key, ["`top_k`", "`thinking: false`", "`dtype: float32`"]),
    ],
)
def test_the_three_spellings(spell, expected):
    with spelling(spell):
        assert [option_name("top_k", 5), option_name("thinking", False), option_set_to("dtype", "float32")] == expected


def test_a_spelling_for_some_options_leaves_the_others_as_they_were():
    with spelling(as_key, only=["top_k"]):
        assert (option_name("top_k"), option_name("store")) == ("`top_k`", "--store")
    assert option_name("top_k") == "--top-k"


def test_the_command_line_names_flags_and_the_client_keywords(local_fleet, warmbatch, table):
    for mistake, name in MISTAKES + MISTAKES_IN_THE_INPUT:
        refused = warmbatch("submit", table, *flags(ASKING | mistake))
        assert refused.status == 2
        assert_names_flag(refused.err, name)
        with pytest.raises(Refused) as raised:
            local_fleet.client.submit(table, **ASKING | mistake)
        assert_names_key(str(raised.value), name)


def test_the_client_names_its_own_keywords_too():
    with pytest.raises(Refused, match=r"^`broker` must be an address"):
        Client("store", "amqp://127.0.0.1")
    with pytest.raises(Refused, match="no option `max_token`; did you mean `max_tokens`"):
        Client("store").submit([], max_token=1)


def test_a_variable_a_config_key_and_a_file_flag_are_named_as_they_were_written(
    warmbatch, table, tmp_path, monkeypatch
):
    (config := tmp_path / "config.yaml").write_text("max_tokens: 0\n")
    assert "`max_tokens` in --config should be" in warmbatch("submit", table, "--config", config).err
    (system := tmp_path / "system.txt").write_text("Be brief.")
    local = "run", table, "-o", tmp_path / "out.jsonl"
    assert "--system-file is for tables" in warmbatch(*local, "--system-file", system).err
    assert "--label should" in warmbatch("submit", table, "--label", f"a={'b' * 600}").err
    monkeypatch.setenv("WARMBATCH_PRIORITY", "5000")
    assert "WARMBATCH_PRIORITY should be" in warmbatch("submit", table).err


@pytest.mark.parametrize(("mistake", "name"), MISTAKES)
def test_a_schedule_file_names_the_key_and_its_line(tmp_path, mistake, name):
    options = [f"      {key}: {value!r}" for key, value in (ASKING | mistake).items()]
    lines = ["schedules:", "  - name: s", "    cron: 0 * * * *", "    input: s3://b/t.csv", "    options:", *options]
    (file := tmp_path / "schedules.yaml").write_text("\n".join(lines))
    with pytest.raises(Refused) as raised:
        read_declared(str(file))
    assert_names_key(str(raised.value), name)
    if name != "prompt":  # A template's own error does not say which key holds it.
        assert f"line {len(lines)}:" in str(raised.value)


@pytest.mark.slow
def test_through_the_api_each_caller_gets_its_own_spelling(local_fleet, serve, warmbatch, table, monkeypatch):
    local_fleet.controller()
    api = serve(local_fleet)
    until(lambda: api.http.get("/fleet").json()["has_controller"])
    file_id = api.upload(table.read_bytes(), "table.csv").id
    for mistake, name in MISTAKES + MISTAKES_IN_THE_INPUT:
        reply = api.http.post("/jobs", json={"input_file_ids": [file_id], "options": ASKING | mistake})
        if reply.is_success:
            message = api.client.job(reply.json()["id"]).wait(TIMEOUT).error
        else:
            message = reply.json()["error"]["message"].replace("`options.", "`")
        assert_names_key(message, name)

    monkeypatch.setenv("WARMBATCH_API_KEY", "own-key")
    for mistake, name in MISTAKES_IN_THE_INPUT:
        assert_names_flag(warmbatch("submit", table, "--url", api.url, *flags(ASKING | mistake)).err, name)


def test_no_message_outside_the_command_line_spells_a_jobs_option_as_a_flag():
    """The exceptions speak of a worker's flag of the same name, or are stored in a shard, which has one spelling."""
    root = Path(package.__file__).parent
    names = {*SubmitOptions.model_fields, *RetryOptions.model_fields, "with_retries"} - {"model", "revision", "dtype"}
    pattern = re.compile(rf"(?:{'|'.join(as_flag(name) for name in names)})(?![\w-])")
    found = {
        (str(path.relative_to(root)), flag)
        for path in root.rglob("*.py")
        if path.relative_to(root).parts[0] != "cli" and path.name != "options.py"
        for text in strings_in(path)
        for flag in pattern.findall(text)
    }
    assert found == {
        ("formats/images/sources.py", "--allowed-local-media-path"),
        ("formats/images/web.py", "--allowed-media-domains"),
        ("formats/table/rows.py", "--id-column"),
        ("validation/json_text.py", "--encoding"),
    }


def strings_in(path):
    """Return the strings of a module but its docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [value for value in constants if isinstance(value, str)]
