"""All of a request reaches the prompt, whatever the template would drop or refuse. Each template has one such habit."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.models.vocabularies import tokenizer_of
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Encoding, Tools
from warmbatch_worker.text.prompts import PromptEncoder

TOOLS = Tools([{"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}])
LIST_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
TAGGED_CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"


def template(message="{{ m.content }}", call=TAGGED_CALL, calls="m.tool_calls", tools=LIST_TOOLS):
    each_call = f"{{% for call in {calls} %}}{call}{{% endfor %}}"
    return f"{tools}{{% for m in messages %}}[{{{{ m.role }}}}]{message}{each_call}{{% endfor %}}"


def refusing(condition):
    return f"{{{{ raise_exception('No') if {condition} }}}}"


HABITS = {
    "none": template(),
    "no-tools": template(call="", tools="{# tools <tool_call> #}"),
    "no-calls": template(call=""),
    "first-system-only": template("{{ m.content if m.role != 'system' or loop.first }}"),
    "no-system": template(refusing("m.role == 'system'") + "{{ m.content }}"),
    "alternates": template(refusing("m.role != ['user', 'assistant'][loop.index0 % 2]") + "{{ m.content }}"),
    "no-results": template("{{ m.content if m.role != 'tool' }}"),
    "nine-character-ids": template(call=refusing("call.id | length != 9") + TAGGED_CALL),
    "arguments-as-text": template(call="{{ call.function.name + '(' + call.function.arguments + ')' }}"),
    "arguments-unquoted": template(call="{{ call.function.name }}({{ call.function.arguments }})"),
    "first-call-only": template(calls="(m.tool_calls or [])[:1]"),
    "calls-or-words": template("{{ m.content if not m.tool_calls }}"),
    "needs-description": template(tools="{% for t in tools or [] %}{{ t.function.description + '' }}{% endfor %}")
    + LIST_TOOLS,
    "parts": template("{% for part in m.content %}{{ part.text }}{% endfor %}"),
}


def printed(source, messages, tools=None, **options):
    tokenizer = tokenizer_of(template=source)
    return tokenizer.decode(
        PromptEncoder(tokenizer, 4096).encode(Chat(messages, **options), Encoding(), 99, 0.0, tools)
    )


def says(role, content):
    return {"role": role, "content": content}


def round_of_calls(words, *ports):
    calls = [
        {"id": f"call_Ab12Cd34{port}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
        for port in ports
    ]
    results = [says("tool", f"high at {port}") | {"tool_call_id": f"call_Ab12Cd34{port}"} for port in ports]
    return [says("assistant", words) | {"tool_calls": calls}, *results]


HISTORY = [says("user", "Tide?"), *round_of_calls("", "Leith")]


@pytest.mark.parametrize("habit", HABITS)
def test_no_part_of_any_conversation_is_lost(habit):
    tokenizer = tokenizer_of(template=HABITS[habit])
    encoder = PromptEncoder(tokenizer, 4096)

    @settings(max_examples=25)
    @given(st.lists(st.sampled_from(["system", "user", "assistant", 1, 2]), min_size=1, max_size=5), st.booleans())
    def check(turns, has_tools):
        messages, expected = [], []
        for at, turn in enumerate(turns):
            ports = [] if isinstance(turn, str) else [f"port{at}{number}" for number in range(turn)]
            messages += round_of_calls(f"words{at}", *ports) if ports else [says(turn, f"words{at}")]
            expected += [f"words{at}", *(f'{{"port": "{port}"}}' for port in ports), *(f"at {port}" for port in ports)]
        text = tokenizer.decode(encoder.encode(Chat(messages), Encoding(), 99, 0.0, TOOLS if has_tools else None))
        assert [text.count(part) for part in expected] == [1] * len(expected)
        assert (json.dumps(TOOLS.functions[0]["parameters"]["properties"]) in text) == has_tools

    check()


@pytest.mark.parametrize(
    ("habit", "messages", "expected"),
    [
        ("none", [says("system", "a"), says("system", "b"), says("user", "c")], "[system]a[system]b[user]c"),
        ("first-system-only", [says("system", "a"), says("system", "b"), says("user", "c")], "[system]a\n\nb[user]c"),
        ("first-system-only", [says("user", "a"), says("system", "b")], "[user]a[user]b"),
        ("no-system", [says("system", "a"), says("user", "b")], "[user]a\n\nb"),
        ("arguments-as-text", HISTORY, '[user]Tide?[assistant]tide({"port": "Leith"})[tool]high at Leith'),
    ],
)
def test_a_conversation_changes_no_more_than_it_must(habit, messages, expected):
    assert printed(HABITS[habit], messages) == expected


def test_each_result_follows_its_own_call_under_a_new_id():
    call = refusing("call.id | length != 9 or loop.length > 1") + "{{ call.id }} {{ call.function | tojson }}"
    calling, first, second = round_of_calls("", "Leith", "Oban")
    text = printed(template("{{ m.tool_call_id }} {{ m.content }}", call), [calling, second, first])
    assert text == "".join(
        f'[assistant] {new} {{"name": "tide", "arguments": {{"port": "{port}"}}}}[tool]{new} high at {port}'
        for new, port in (("call00001", "Oban"), ("call00000", "Leith"))
    )


def test_an_old_style_function_call_is_printed():
    calling = says("assistant", "") | {"function_call": {"name": "tide", "arguments": '{"port": "Leith"}'}}
    assert "Leith" in printed(HABITS["none"], [calling, says("function", "4 m") | {"name": "tide"}])


def test_a_call_without_the_function_wrapper_is_printed():
    calling = says("assistant", "") | {"tool_calls": [{"name": "tide", "arguments": {"port": "Leith"}}]}
    assert '{"port": "Leith"}' in printed(template(call="{{ call.function | tojson if call.function }}"), [calling])


def test_content_is_never_printed_as_python_writes_it():
    skips_what_is_empty = "{% for m in messages if m.content %}" + template(tools="").partition("%}")[2]
    text = printed(skips_what_is_empty, HISTORY)
    assert ("Leith" in text, "'text':" in text) == (True, False)


def test_tools_choose_the_template_that_is_named_for_them():
    named = {"default": "default" + HABITS["no-tools"], "tool_use": "tool_use" + HABITS["none"]}
    assert printed(named, HISTORY[:1]) == "default[user]Tide?"
    assert printed(named, HISTORY[:1], TOOLS).startswith('tool_use{"type": "function", "function": {"name": "tide"')


@pytest.mark.parametrize(
    ("source", "choice", "opener", "is_in_words"),
    [
        (template(call="[TOOL_CALLS] [{{ call.function | tojson }}]") + "{# <tool_call> #}", "auto", "[TOOL_CALLS]", 0),
        (template(call="") + '<tool_call>{"name": …, "arguments": …}</tool_call>', "auto", "<tool_call>", 0),
        (template(call="<{{ call.function.name }}>{{ call.function.arguments | tojson }}"), "auto", "<tool_call>", 1),
        (template(call="<{{ call.function.name }}>{{ call.function.arguments | tojson }}"), "required", "", 0),
    ],
)
def test_the_style_of_calls_is_the_one_that_is_printed(source, choice, opener, is_in_words):
    tools = Tools(TOOLS.functions, choice)
    assert PromptEncoder(tokenizer_of(template=source), 99).template.call_style(tools).opener == opener
    assert ("You can use these tools" in printed(source, HISTORY[:1], tools)) == is_in_words


@pytest.mark.parametrize(
    ("source", "messages", "variables", "said"),
    [
        ("{{ messages[-1].content }}", [says("user", "a"), says("assistant", "b")], {}, r"leave out `messages\[0\]`"),
        (refusing("true"), HISTORY, {}, "refused the messages: No"),
        (template() + "{# documents #}", HISTORY, {"documents": [{"text": "a"}]}, r"`documents\[0\].text`"),
        (template(), [says("assistant", "") | {"tool_calls": [{"id": "a"}]}], {}, "`function` with a `name`"),
    ],
)
def test_what_cannot_be_printed_fails_the_row_by_name(source, messages, variables, said):
    with pytest.raises(BadRequest, match=said):
        printed(source, messages, template_variables=variables)


def test_an_effort_goes_to_a_template_that_prints_it_and_harms_no_other():
    assert printed("{{ reasoning_effort }}" + template(), HISTORY[:1], reasoning_effort="low") == "low[user]Tide?"
    assert printed(template(), HISTORY[:1], reasoning_effort="low") == "[user]Tide?"
