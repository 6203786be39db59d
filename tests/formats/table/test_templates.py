"""A template sees only data, and no filter or operator makes up a value."""

import json
import re
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2.filters import FILTERS

from support.tables import as_parquet, prompts_of, rows_at, saved_as
from warmbatch.formats.row import Row
from warmbatch.formats.table.requests import RequestBuilder
from warmbatch.formats.table.templates import Expression, Template
from warmbatch.jobs.options import InputOptions
from warmbatch.storage import records
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.options import as_keyword, spelling


def prompt(template, **cells):
    """Return the row's prompt, or its failure."""
    (found,) = prompts_of(json.dumps(cells), "t.jsonl", template)
    return found


@pytest.mark.parametrize(
    ("template", "a", "expected"),
    [
        ("{{ a }}", "{{ 7 * 7 }} {% raw %}<b>", "{{ 7 * 7 }} {% raw %}<b>"),
        ("{{ a.items }}", {"items": [1, "é"]}, '[1, "é"]'),
        ("{{ a | tojson }}", {"z": "<é>", "b": None}, '{"z": "<é>", "b": null}'),
        ("{% if a %}x{% endif %}{{ a is none }}{{ a or '-' }}\n", None, "True-\n"),
        ("{{ 'x' ~ a }} {{ a | string }} {{ '%s' % [a] }}", ["b", None], 'x["b", null] ["b", null] [["b", null]]'),
        ("{{ '{}'.format(a[:1]) }} {{ a | join('+') }}", [{"b": True}, 2], '[{"b": true}] {"b": true}+2'),
        ("{{ a | map('upper') }} {{ a | reverse }}", ["b", "c"], '["B", "C"] ["c", "b"]'),
        ("{{ a.keys() }} {{ a | items }}", {"b": 1}, '["b"] [["b", 1]]'),
        ("{% for k, v in a.items() %}{{ loop.index }}{{ k }}{{ v | default('-') }}{% endfor %}", {"b": None}, "1b-"),
        ("{% for g in a | groupby('k') %}{{ g.grouper }}{{ g.list | length }}{% endfor %}", [{"k": "x"}] * 2, "x2"),
        ("{% macro m(x) %}<{{ x }}>{% endmacro %}{{ m(a.title()) }}{{ 'y' if a == 'z' }}", "b c", "<B C>"),
        ("{{ a.title | default('none') }} {{ a.count is defined }} {{ 1 if a.lower else 0 }}", "b", "none False 0"),
        ("{{ a | int * 2 }} {{ a | float }} {{ '-' * 3 }}", " 21.0 ", "42 21.0 ---"),
        ("{{ a | int(7) }} {{ a | int | default(8) }} {{ a | float(default=0.5) }}", "N/A", "7 8 0.5"),
        ("{{ a | int }} {{ 'ff' | int(base=16) }}", "12345678901234567890123", "12345678901234567890123 255"),
        ("{{ a == '5' }} {{ a == 6 }} {{ a not in ['4'] }} {{ 1 < a | int <= 5 }}", "5", "True False True True"),
        ("{{ a | length }} {{ a[1] }} {{ a | list | join('.') }} {{ 1 if a }}", "[no]", "4 n [.n.o.] 1"),
        ("{{ a or '-' }} {{ a | default('-', true) }} {{ 1 if a != '' }}", "0", "0 0 1"),
        ("{{ a | e ~ '<' }}", "&", "&amp;<"),
    ],
)
def test_what_a_template_prints(template, a, expected):
    assert prompt(template, a=a) == expected


def test_a_column_may_have_the_name_of_one_of_jinjas_globals():
    assert prompt("{{ range }} {{ dict }}", range=2, dict=3) == "2 3"


@pytest.mark.parametrize(
    ("template", "a", "said"),
    [
        ("{{ a | join }}", ["b", None], r"`a\[1\]` has no value"),
        ("{{ ('b' if not a).y }}", [1], "inline if"),
        ("{{ a | tojson }}", None, "`a` has no value"),
        ("{{ a | map('upper') | join }}", None, "`a` has no value"),
        ("{{ a.get('b') }}", {}, "has no value"),
        ("{{ a.values() | join }}", {"b": None}, "`b` has no value"),
        ("{{ a | first }}", [], "sequence was empty"),
        ("{{ 'x' ~ a.title }}", "b", "`title` has no value"),
        ("{{ '{0.title}'.format(a) }}", "b", "`title` has no value"),
        ("{{ a | map(attribute='count') | join }}", ["b"], "`count` has no value"),
        ("{{ a.real }}", 5, "`real` has no value"),
        ("{{ a.encode() }}", "b", "not text, a number"),
        ("{% for x in a %}{{ loop }}{% endfor %}", [1], "not text, a number"),
        ("{{ a | int }}", "1,200", '`a` is "1,200", which is not a number'),
        ("{{ a.price | trim | float }}", {"price": "nan"}, '`price` is "nan", which is not a number'),
        ("{{ a | int }}", "2024_01", "not a number"),
        ("{% if a | int == 0 %}free{% endif %}", "N/A", "not a number"),
        ("{% if a | float %}x{% endif %}", "N/A", "not a number"),
        ("{{ a | map('int') | sum }}", ["1", "x"], "not a number"),
        ("{{ a * 2 }}", "$5", r"is text; add `\| int`"),
        ("{{ a + a }}", "5", r"is text; add `\| int`"),
        ("{{ a == 5 }}", "5", r"is text; add `\| int`"),
        ("{{ a in [4, 5] }}", "5", r"is text; add `\| int`"),
        ("{{ a > '10' }}", "9", r"is text; add `\| int`"),
        ("{{ a | max }}", ["9", "10"], r"is text; add `\| int`"),
        ("{{ a == true }}", "True", "compare it with 'True' in quotes"),
        ("{% if a %}urgent{% endif %}", "False", "would count as true"),
        ("{{ 'x' if 1 and a }}", "0.0", "would count as true"),
        ("{{ not a }}", "FALSE", "would count as true"),
        ("{{ a | round }}", "1.5", r"is text; add `\| int`"),
        ("{{ a | join(', ') }}", "b;c", "is text, not a list"),
        ("{{ a[0] }}", "['b', 'c']", "is text, not a list"),
        ("{{ a | length }}", "[1, 2]", "is text, not a list"),
        ("{{ a | join(', ') }}", "['b', 'c']", "is text, not a list"),
        ("{% for x in a %}{{ x }}{% endfor %}", "['b']", "is text, not a list"),
    ],
)
def test_a_row_fails_rather_than_get_a_wrong_prompt(template, a, said):
    assert re.search(said, prompt(template, a=a).message)


PYTHONS_OWN = re.compile(r" at 0x|<built-in|<generator|Undefined|None|Decimal|Markup|dict_|\('|\['|\{'", re.IGNORECASE)
steps = st.sampled_from(
    [f" | {name}" for name in FILTERS if name != "random"]
    + [" | map('string')", " | batch(1)", " | slice(2)", " | groupby('b')", " | attr('title')", "[:1]", "[0]", " ~ ''"]
    + [".b", ".title", ".items()", ".values()", ".get('c')", ".copy()", ".split()", ".partition('b')", ".real"]
)
cells = st.sampled_from(["b c", 2, Decimal("0E-9"), None, ["b", None], {"b": [None], "c": None}, [{"b": "x"}]])


@settings(max_examples=600)
@given(cells, st.lists(steps, min_size=1, max_size=3))
def test_nothing_of_pythons_ever_prints(cell, chain):
    expression = "a"
    for step in chain:
        expression = f"({expression}{step})"
    try:
        printed = Template("{{ " + expression + " }}", "--prompt").render({"a": cell})
    except BadRequest as error:
        assert str(error)
    else:
        assert not PYTHONS_OWN.search(printed)


def test_a_decimal_is_a_number():
    template = "{{ a }} {{ a * 2 }} {{ a * 0.5 }} {{ a >= 9.99 }} {{ '%.1f' | format(a) }} {{ a - a }} {{ not a - a }}"
    found = prompts_of(as_parquet({"a": [Decimal("9.990000000")]}), "t.parquet", template)
    assert found == ["9.990000000 19.980000000 4.9950000000 True 10.0 0 True"]


def test_a_row_that_is_shortened_later_has_the_same_values():
    options = {"prompt": "{{ text }} {{ a * 2 }} {{ b }}", "truncate": "text"}
    with saved_as(as_parquet({"text": ["long"], "a": [Decimal("1.5")], "b": [float("inf")]}), "t.parquet") as address:
        (row,) = rows_at(address, **options)
    stored = records.decode(Row, records.encode(row), "key").truncation
    builder = RequestBuilder(InputOptions(raw=True, **options).prompt_spec())
    assert builder.truncated_request(stored.cells, stored.names, row.request, lambda _: True).prompts == ["lon 3.0 inf"]


def test_an_expression_follows_the_same_rules():
    assert Expression("a | int > 1 and b.title is none", "`filter`").value({"a": "2", "b": "x"}) is True
    assert Expression("a.title", "`filter`").value({"a": "x"}) is None
    for text in ("a == 2", "b | int", "b"):
        with pytest.raises(BadRequest):
            Expression(text, "`filter`", is_condition=True).value({"a": "2", "b": "False"})


@pytest.mark.parametrize(
    ("template", "own"),
    [
        ("<s> {{ a }}</s>", ["<s>", "</s>"]),
        ("{{ '<s>' ~ a }}{{ [a, a] | join('[SEP]') }}", ["<s>", "[SEP]"]),
        ("{% macro turn(x) %}<s>{{ x }}{% endmacro %}{% set end = '</s>' %}{{ turn(a) }}{{ end }}", ["<s>", "</s>"]),
        ("{% if a == '<s>' %}{{ a | replace('<s>', '<s><s>') }}!{% endif %}", ["!"]),
    ],
)
def test_only_a_raw_templates_own_text_can_make_control_tokens(template, own):
    with saved_as('{"a": "<s>"}', "t.jsonl") as address:
        (row,) = rows_at(address, template)
    assert [row.request.prompts[0][start:end] for start, end in row.request.encoding.control_spans] == own


@pytest.mark.parametrize(
    "text",
    [
        "<s> {{ a }} </s>\n",
        "{{ a }}{{ 1 }}{{ 'text' }}",
        "<u>{% for each in b %} [{{ each }}]{% else %}none{% endfor %}{% if a %}<x>{% endif %}",
        "{% raw %}{{ a }}{% endraw %} {%- set c = a | upper -%} {{ c }} end",
    ],
)
@settings(deadline=None, max_examples=25)
@given(a=st.text(alphabet="<s> \n\0\ufffcx1"), b=st.lists(st.text(alphabet="<s> "), max_size=3))
def test_one_rendering_finds_the_same_own_text_as_two(text, a, b):
    once = Template(text, "--prompt")
    twice = Template("{% macro unused() %}{% endmacro %}" + text, "--prompt")
    assert (bool(once._with_placeholders), bool(twice._with_placeholders)) == (True, False)
    cells = {"a": a, "b": b}
    assert once.render_with_own_spans(cells) == twice.render_with_own_spans(cells)


def test_a_raw_template_that_edits_its_own_text_fails():
    failure = prompt("{% filter replace('<s>', '') %}<s>{% endfilter %}{{ a }}", a="x")
    assert failure.message.startswith("--prompt edits its own text")


def test_a_refusal_spells_options_as_the_caller_does_and_a_stored_failure_does_not():
    with spelling(as_keyword):
        with pytest.raises(Refused, match=r"^`prompt` needs the column 'b'"):
            prompt("{{ b }}", a="x")
        failure = prompt("{{ a }}", a=None)
    assert (failure.param, failure.message.endswith("in --prompt.")) == ("a", True)


@pytest.mark.parametrize(
    "template", ["{{ a.__class__.__mro__ }}", "{{ a * 10**9 }}", "{{ [a].append(1) }}", "{{ a + 1 }}"]
)
def test_a_template_stays_in_its_sandbox(template):
    assert prompt(template, a="x").message.startswith("--prompt failed on it")


@pytest.mark.parametrize(
    ("template", "said"),
    [("{{ a }", "not a valid Jinja"), ("{% include 'x' %}", "other templates"), ("Say {a}", r"write \{\{ a \}\}")],
)
def test_a_mistaken_template_is_refused(template, said):
    with pytest.raises(Refused, match=said):
        prompt(template, a="x")


@pytest.mark.parametrize(
    "template",
    [
        "{% for word in text.split() %}{{ text }}{% endfor %}",
        "{% for a in text.split() %}{% for b in text.split() %}{% endfor %}{% endfor %}",
        "{% for word in text.split() %}" + "own text " * 999 + "{% endfor %}",
        "{{ text.replace(' ', text) }}",
        "{{ text | replace(' ', text) }}",
        "{{ text.split() | join(text) }}",
        "{{ text | center((text | length) ** 2) }}",
    ],
)
def test_a_template_that_runs_away_on_a_long_cell_fails_that_row_alone(template):
    short, long = prompts_of(f"text\na b\n{'word ' * 40_000}\n", "t.csv", template)
    assert (isinstance(short, str), "too much work for one row" in long.message) == (True, True)


def test_a_long_cell_may_pass_through_several_filters():
    template = "{{ text.split() | map('lower') | unique | list | length }}"
    assert prompts_of(f"text\n{'A b ' * 150_000}\n", "t.csv", template) == ["2"]
