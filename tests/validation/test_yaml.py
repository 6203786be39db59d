"""One YAML 1.2 reader serves recipes, schedules, `--config` and the teams file."""

import json
from typing import Annotated

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from warmbatch.api.auth import ApiKeys
from warmbatch.api.options import ServerOptions
from warmbatch.cli.flags.config_file import apply_config
from warmbatch.validation.yaml_file import YamlFile
from warmbatch_worker.errors import Refused


@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n"])
def test_scalars_follow_yaml_1_2_and_codes_keep_their_spelling(directive):
    texts = ["NO", "yes", "on", "2:30", "2026-01-01", "2024-13-45", "007", "0x1F", "12e999", ".nan", "=", "-_"]
    file = YamlFile("f", f"{directive}[{', '.join(texts)}, 1e3, 10_000, 0, -0.5, ~, true, '1', !!str 2]")
    assert json.dumps(file.value) == json.dumps([*texts, 1000.0, 10000, 0, -0.5, None, True, "1", "2"])


def test_merged_keys_yield_to_own_and_earlier_ones():
    file = YamlFile("f", "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 0, <<: [*a, *b]}")
    assert file.value["c"] == {"x": 0, "y": 1, "z": 2}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "200,000 values"),
        ("0: &0 {}\n" + "".join(f"{n + 1}: &{n + 1} {{{f'<<: *{n} , ' * 9}}}\n" for n in range(12)), "200,000 values"),
        (f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 2000}]", "characters"),
        ("a: 1\nb: &b [*b]", "line 2: .* holds itself"),
        ("[" * 200, "line 1: It is nested"),
        ("a: 1\n'a': 2", "line 2: A key .a. is there twice"),
        ("a: 1\nb: !!binary aGk=", "line 2: A tag"),
        ("a: 1\n!mine b: 2", "line 2: A tag"),
        ("a: !!set {b}", "line 1: A tag"),
        ("a: 1\n---\nb: 2", "line 2: This is not valid"),
        ('a: "\\UFFFFFFFF"', "not valid YAML"),
        ("%YAML 1.7\n---\na: 1", "not valid YAML"),
    ],
    ids=range(12),
)
def test_what_is_refused(text, said):
    with pytest.raises(Refused, match=said):
        YamlFile("f", text)


PIECES = [*"ab:-[]{},&*!?|>'\"\n #\\\0._", "<<", "!!int ", "!!null ", "\\ud800", ": ", "1", "%YAML ", "---"]


@given(st.lists(st.sampled_from([*PIECES, "hunter2"])))
def test_any_text_is_read_or_refused_without_quoting_a_secret(parts):
    try:
        json.dumps(YamlFile("f", "".join(parts), has_secrets=True).value, allow_nan=False)
    except Refused as error:
        assert str(error).startswith("f")
        assert "hunter2" not in str(error)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=20), inner)))
def test_json_is_read_as_json(value):
    text = json.dumps(value).replace("\x7f", "\\u007f")
    assert YamlFile("f", text).value == value


@pytest.fixture
def flags_from(tmp_path):
    """Return the values that a command gets from a file of settings."""

    def read(name, content, encoding="utf-8"):
        (path := tmp_path / name).write_text(content, encoding)
        app, seen = typer.Typer(), {}

        def configure(context: typer.Context):
            apply_config(context, path)

        @app.command()
        def run(
            config: Annotated[str, typer.Option(callback=configure, is_eager=True)] = "",
            choice: list[str] | None = None,
            system_prompt: str = "unset",
            raw: bool = False,
        ):
            seen.update(choice=choice, system_prompt=system_prompt, raw=raw)

        assert CliRunner().invoke(app, [], catch_exceptions=False).exit_code == 0
        return seen

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_setting_reaches_its_flag_as_written(flags_from, encoding):
    choices = ["yes", "no", "007", "1.10", "true", "2024-01-01", "null", "1e3", "12:30", "süß"]
    flags = flags_from("c.yaml", f"choice: [{', '.join(choices)}]\nraw: yes\nsystem-prompt:", encoding)
    assert flags == {"choice": choices, "raw": True, "system_prompt": "unset"}


def test_toml_is_known_in_any_case_and_keeps_spellings(flags_from):
    flags = flags_from("C.TOML", "choice = [true, 1.10, 2024-01-01, 3]\nraw = true")
    assert (flags["choice"], flags["raw"]) == (["true", "1.10", "2024-01-01", "3"], True)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("c.yaml", "raw: true\nraw: false", "line 2: A key is there twice"),
        ("c.yaml", "system-prompt: a\nsystem_prompt: hunter2", "line 2: --system-prompt is set twice"),
        ("c.yaml", "system-prompt: *hunter2", "line 1: This is not valid YAML"),
        ("c.yaml", "system-prompt: !hunter2", "line 1: A tag"),
        ("c.yaml", "{broker:redis://:hunter2@host}", "an unknown setting"),
        ("c.toml", "[hunter2]\n[hunter2]", "not valid TOML .at line 2"),
        ("c.toml", "system-prompt = 2024-01-01T10:00:00Z", "put it in quotes"),
    ],
)
def test_a_wrong_config_is_refused_without_quoting_a_secret(flags_from, name, content, said):
    with pytest.raises(Refused, match=said) as refused:
        flags_from(name, content)
    assert "hunter2" not in str(refused.value).partition(name)[2]


def test_teams_and_keys_that_yaml_1_1_would_respell(tmp_path):
    (file := tmp_path / "teams.yaml").write_text("no: {keys: [2024-01-01, 007]}\n42: {keys: [on]}", "utf-16")
    keys = ApiKeys(None, ServerOptions(model=("m",), teams=file))
    assert [keys.team_of(key).name for key in ("2024-01-01", "007", "on")] == ["no", "no", "42"]
