"""Conversations of several turns, in a step's prompt and in the dataset."""

import json

import pytest


def said(*turns):
    return [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


def test_a_history_comes_between_the_system_message_and_the_prompt(harness):
    harness.table("docs.csv", "doc", "cats")
    (row,) = harness.rows("""
        source: docs.csv
        steps:
          - generate: {column: first, prompt: "About {{ doc }}?"}
          - generate:
              column: second
              system: Be brief.
              history: [user: "Tell me of {{ doc }}.", {role: assistant, content: "{{ first }}"}]
              prompt: More?
        output:
          messages: [user: "{{ doc }}", assistant: "{{ first }}", user: "And?", assistant: "{{ second }}"]
    """)
    asked = said("system", "Be brief.", "user", "Tell me of cats.", "assistant", "About cats?", "user", "More?")
    assert harness.requests[-1].prompts[0].messages == asked
    assert row["messages"] == said("user", "cats", "assistant", "About cats?", "user", "And?", "assistant", "More?")


def test_a_column_of_messages_is_continued(harness):
    talk = said("user", "{{ 1 + 1 }}", "assistant", "Hello")
    harness.table("in.jsonl", *(json.dumps({"messages": each}) for each in (talk, [], [{"role": "user"}])))
    done = harness.run("""
        source: in.jsonl
        steps: [generate: {column: reply, history: messages, prompt: Bye}]
        output: {messages: [column: messages, user: Bye, assistant: "{{ reply }}"]}
    """)
    end = said("user", "Bye", "assistant", "Bye")
    assert [row["messages"] for row in done.rows] == [talk + end, end]
    assert [request.prompts[0].messages for request in harness.requests if request.prompts[0].messages[1:]] == [
        talk + end[:1]
    ]
    assert "`messages` must be a list of chat messages" in done.rejected[0]["reason"]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("history: talk", "'talk'"),
        ("history: [{user: a, assistant: b}]", "exactly one of"),
        ("history: [usr: a]", "user"),
        ("history: [user: '{{ dok }}']", "did you mean 'doc'"),
        ("history: [user: a], raw: true", "needs the chat template"),
    ],
)
def test_a_wrong_history_is_refused_with_its_line(harness, keys, problem):
    refused = harness.run(f"source: docs.csv\nsteps:\n  - generate: {{column: a, prompt: b, {keys}}}")
    assert (refused.status, problem in refused.err, "line 5" in refused.err) == (2, True, True), refused.err
