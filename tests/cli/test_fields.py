"""Each field of a request, from the file to the result, against transformers where it has the same idea."""

import json
from collections import Counter

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion

from support.batches import bodies, chat, completion, read_lines
from support.models.decoders import CONTEXT, byte_level_tokenizer, save_model, tiny_model

TOKENIZER, MODEL = byte_level_tokenizer(), tiny_model()
PROMPT = TOKENIZER.encode("The sky is")


@pytest.fixture
def ask(run, output):
    """The first choice for each body."""

    def call(*rows, **options):
        outcome = run([{"return_token_ids": True} | row for row in rows], **options)
        assert outcome.status == 0, outcome.err
        for body in bodies(output):
            (ChatCompletion if body["object"] == "chat.completion" else Completion).model_validate(body, strict=True)
        return [body["choices"][0] for body in bodies(output)]

    return call


def greedy(prompt=PROMPT, count=6, adjust=lambda logits, tokens: None):
    tokens = []
    for _ in range(count):
        logits = MODEL(torch.tensor([prompt + tokens])).logits[0, -1]
        adjust(logits, tokens)
        tokens.append(int(logits.argmax()))
    return tokens


def test_a_chat_result_is_what_openai_would_write(ask, output, model_folder):
    (choice,) = ask(chat())
    (row,) = read_lines(output)
    body = row["response"]["body"]
    prompt = TOKENIZER.apply_chat_template(chat()["messages"], add_generation_prompt=True, return_dict=False)
    assert (list(row), row["error"], row["response"]["status_code"]) == (
        ["id", "custom_id", "response", "error"],
        None,
        200,
    )
    assert (body["model"], body["prompt_token_ids"]) == (str(model_folder), prompt)
    assert (choice["token_ids"], choice["finish_reason"]) == (greedy(prompt), "length")
    assert choice["message"]["content"] == TOKENIZER.decode(greedy(prompt), skip_special_tokens=True)
    assert body["usage"] == {"prompt_tokens": len(prompt), "completion_tokens": 6, "total_tokens": len(prompt) + 6}


def test_default_lengths(ask, output):
    text, talk = ask({"prompt": "Hi", "ignore_eos": True}, chat(max_tokens=None, ignore_eos=True))
    assert len(text["token_ids"]) == 16
    assert (talk["finish_reason"], bodies(output)[1]["usage"]["total_tokens"]) == ("length", CONTEXT)


def test_several_prompts_and_samples_are_numbered_prompt_by_prompt(ask, output):
    ask(completion([PROMPT, PROMPT[:2]], n=2))
    (body,) = bodies(output)
    expected = [greedy(), greedy(), greedy(PROMPT[:2]), greedy(PROMPT[:2])]
    assert [(choice["index"], choice["token_ids"]) for choice in body["choices"]] == list(enumerate(expected))
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (len(PROMPT) + 2, 24)


def test_seeds(ask, output):
    warm = completion(temperature=1.5, n=3)
    ask(warm | {"seed": 1}, warm | {"seed": 1}, warm | {"seed": -5}, warm, warm)
    rows = [[tuple(choice["token_ids"]) for choice in body["choices"]] for body in bodies(output)]
    assert rows[0] == rows[1]
    assert len({sample for row in rows for sample in row}) == 12


def test_best_of_keeps_the_likeliest(ask, output):
    warm = completion(temperature=1.0, seed=3, ignore_eos=True)
    ask(warm | {"n": 5, "logprobs": 0}, warm | {"best_of": 5, "n": 2})
    every, best = bodies(output)
    ranked = sorted(every["choices"], key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    assert [(choice["text"], choice["logprobs"]) for choice in best["choices"]] == [
        (c["text"], None) for c in ranked[:2]
    ]


def test_each_cut_off_for_sampling_can_make_it_greedy(ask):
    rows = [completion(temperature=2, **cut) for cut in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {})]
    *narrow, wide = [choice["token_ids"] for choice in ask(*rows)]
    assert narrow == [greedy()] * 3
    assert wide != greedy()


def test_logprobs_and_echo(ask):
    text, scoring, talk = ask(
        completion(echo=True, logprobs=2, prompt_logprobs=2, presence_penalty=0.01),
        completion(echo=True, logprobs=2, max_tokens=0),
        chat(logprobs=True, top_logprobs=3, prompt_logprobs=1),
    )
    tokens = torch.tensor(PROMPT + greedy())
    exact = MODEL(tokens[None]).logits[0, :-1].log_softmax(-1)
    logprobs = text["logprobs"]
    assert logprobs["token_logprobs"] == pytest.approx([0, *exact.gather(1, tokens[1:, None])[:, 0].tolist()], abs=1e-4)
    assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == pytest.approx(
        exact.amax(1).tolist(), abs=1e-4
    )
    assert (logprobs["tokens"][:4], logprobs["text_offset"][:5]) == (["<s>", "The", " sky", " is"], [0, 0, 3, 7, 10])
    assert text["text"] == "The sky is" + TOKENIZER.decode(greedy(), skip_special_tokens=True)
    assert (scoring["text"], scoring["token_ids"], "prompt_logprobs" in scoring) == ("The sky is", [], False)
    assert scoring["logprobs"] == {name: values[:4] for name, values in logprobs.items()}
    assert [
        entry[str(token)]["rank"] for entry, token in zip(text["prompt_logprobs"][1:], PROMPT[1:], strict=True)
    ] == [int((row > row[token]).sum()) + 1 for row, token in zip(exact, PROMPT[1:], strict=False)]
    for entry in talk["logprobs"]["content"]:
        assert len(entry["top_logprobs"]) == 3
        assert entry["top_logprobs"][0] == {key: entry[key] for key in ("token", "logprob", "bytes")}


@pytest.mark.parametrize(("frequency", "presence"), [(1.5, 0), (0, 2), (-2, 0), (0, -2)])
def test_frequency_and_presence_penalties(ask, frequency, presence):
    def penalize(logits, tokens):
        for token, count in Counter(tokens).items():
            logits[token] -= frequency * count + presence

    (choice,) = ask(completion(max_tokens=50, ignore_eos=True, frequency_penalty=frequency, presence_penalty=presence))
    assert choice["token_ids"] == greedy(count=50, adjust=penalize) != greedy(count=50)


@pytest.mark.parametrize("penalty", [1.0, 1.8, 0.6])
def test_a_short_row_beside_a_long_one_is_as_it_is_alone(ask, penalty):
    prompts = [TOKENIZER.encode("Hi"), list(range(3, 203))]
    choices = ask(*(completion(prompt, max_tokens=30, repetition_penalty=penalty) for prompt in prompts))
    for prompt, choice in zip(prompts, choices, strict=True):
        options = {"max_new_tokens": 30, "do_sample": False, "repetition_penalty": penalty}
        assert choice["token_ids"] == MODEL.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def test_bias_and_allowed_tokens(ask):
    first = greedy()[0]
    forced, banned, allowed = ask(
        completion(logit_bias={"40": 100}),
        completion(logit_bias={str(first): -100}),
        completion(allowed_token_ids=[8, 9]),
    )
    assert forced["token_ids"] == [40] * 6
    assert first not in banned["token_ids"]
    assert set(allowed["token_ids"]) <= {8, 9}


def test_bad_words_block_only_the_token_that_would_finish_them(ask):
    x, y, sky = TOKENIZER.convert_tokens_to_ids(["x", "y", "Ġsky"])
    pair, word = ask(
        completion(logit_bias={str(x): 100, str(y): 60}, bad_words=["xx"]),
        completion(logit_bias={str(sky): 100, str(y): 60}, bad_words=["sky"]),
    )
    assert (pair["text"], word["text"]) == ("xyxyxy", "yyyyyy")


def test_a_row_that_rules_out_every_token_fails_alone(run, output):
    assert run([completion(allowed_token_ids=[1], min_tokens=2), completion()]).status == 3
    assert [body.get("error", {}).get("code") for body in bodies(output)] == ["no_token_allowed", None]


def test_a_row_whose_result_would_be_enormous_fails_alone(run, output):
    assert run([completion([5] * 240, n=1024, echo=True, logprobs=20), completion()]).status == 3
    assert "5,000,000 scores" in bodies(output)[0]["error"]["message"]


def test_endings(ask):
    eager = {"logit_bias": {"1": 100}}
    ended, ignored, delayed, own, shown = ask(
        completion(**eager),
        completion(**eager, ignore_eos=True),
        completion(**eager, min_tokens=3),
        completion(stop_token_ids=[greedy()[2]], ignore_eos=True),
        completion(**eager, ignore_eos=True, skip_special_tokens=False, stop="s><"),
    )
    assert (ended["token_ids"], ended["text"], ended["finish_reason"]) == ([1], "", "stop")
    assert (ignored["token_ids"], ignored["finish_reason"]) == ([1] * 6, "length")
    assert delayed["token_ids"] == [*greedy()[:3], 1]
    assert (own["token_ids"], own["stop_reason"], own["text"]) == (
        greedy()[:3],
        greedy()[2],
        TOKENIZER.decode(greedy()[:2]),
    )
    assert (shown["text"], shown["stop_reason"]) == ("</", "s><")


def test_any_of_the_models_end_tokens_ends_a_row(ask, tmp_path):
    short = PROMPT[:2]
    folder = save_model(tmp_path / "model", eos_token_id=greedy(short)[3])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, greedy()[1]]}))
    choices = ask(completion(), completion(short), completion(logit_bias={"1": 100}), model=folder)
    assert [choice["token_ids"] for choice in choices] == [greedy()[:2], greedy(short)[:4], [1]]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}


def test_template_and_truncation_fields_reach_the_prompt(ask, output):
    opened = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
    ask(
        chat(chat_template_kwargs={"mood": "glad"}, add_generation_prompt=False),
        chat(messages=opened, continue_final_message=True),
        chat("word " * 500, truncate_prompt_tokens=-1),
    )
    first, second, third = (body["prompt_token_ids"] for body in bodies(output))
    assert TOKENIZER.batch_decode([first, second]) == ["<s>[glad]user: Hi<end>", "<s>user: Hi<end>assistant: So"]
    assert len(third) == CONTEXT - 6
    assert TOKENIZER.decode(third).endswith("assistant:")
