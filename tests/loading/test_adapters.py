"""Each kind of PEFT adapter gives PEFT's own tokens, on each engine."""

import json
import shutil

import peft
import pytest
import torch

from support.batches import answers, chat
from support.models.adapters import KINDS, ROWS, save_adapter
from support.models.decoders import CONTEXT, VOCABULARY, byte_level_tokenizer, save_model, tiny_model
from support.workers import choices, prompt_of, request, stock_tokens, tokens, worker_for
from warmbatch_worker.config.settings import Fp8Settings
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.request import Chat, Reporting, Request, Stopping

REQUESTS = [request(*row) for row in ROWS]
ENGINES = {
    "planned": {},
    "static": {"static_shapes": True, "max_num_batched_tokens": 32},
    "padded": {"engine": "padded"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_pefts(kind, model_folder, tmp_path):
    expected = save_adapter(tmp_path, kind)
    assert expected != stock_tokens(tiny_model(), ROWS)
    for settings in ENGINES.values():
        assert tokens(worker_for(model_folder, adapter=tmp_path, **settings), REQUESTS) == expected, settings


@pytest.mark.parametrize(
    ("variant", "kind"),
    [("gemma3", "prompt"), ("gpt2", "prompt"), ("gpt2", "prefix"), ("gpt2", "lora"), ("t5", "prompt"), ("t5", "lora")],
)
def test_other_families(variant, kind, tmp_path):
    expected = save_adapter(tmp_path / "adapter", kind, variant)
    worker = worker_for(save_model(tmp_path / "base", variant=variant), adapter=tmp_path / "adapter")
    assert tokens(worker, REQUESTS) == expected


@pytest.mark.parametrize("kind", ["prompt", "prefix"])
@pytest.mark.parametrize("engine", ["planned", "padded"])
def test_virtual_tokens_take_room_and_are_not_the_rows_own(kind, engine, model_folder, tmp_path):
    save_adapter(tmp_path, kind)
    worker, room = worker_for(model_folder, adapter=tmp_path, engine=engine), CONTEXT - {"prompt": 5, "prefix": 7}[kind]
    ((filling,),) = choices(worker, [request(room - 20, None, repetition_penalty=1.3, stopping={"ignore_eos": True})])
    assert filling.token_count == 20
    with pytest.raises(BadRequest, match=f"has {room} tokens, but the context holds {room}"):
        choices(worker, [request(room, 1)])


def test_a_prompt_is_scored_and_counted_without_its_virtual_tokens(model_folder, tmp_path):
    save_adapter(tmp_path, "prompt")
    worker, prompt = worker_for(model_folder, adapter=tmp_path), prompt_of(9)
    asked = Request([prompt], 0, stopping=Stopping(1), reporting=Reporting(prompt_logprobs=0, return_token_ids=True))
    worker.engine.add(sequences := worker.processor.to_sequences(asked, 0.0))
    result = worker.processor.to_result(asked, worker.engine.step())
    logprobs = (
        peft.PeftModel.from_pretrained(tiny_model(), tmp_path)(torch.tensor([prompt])).logits[0, 5:].log_softmax(-1)
    )
    assert (result.prompt_tokens, result.answers[0].prompt_token_ids, len(sequences[0].prompt)) == (9, prompt, 14)
    ours = [position.token.logprob for position in result.answers[0].prompt_logprobs[1:]]
    assert ours == pytest.approx([logprobs[at, token].item() for at, token in enumerate(prompt[1:])], abs=1e-3)


def test_an_adapter_finds_its_base_or_falls_back_to_the_one_given(run, output, model_folder, tmp_path):
    rows, moved = [chat(f"Row {at}", max_tokens=9) for at in range(3)], tmp_path / "moved"
    save_adapter(adapter := tmp_path / "adapter", "lora", base=shutil.copytree(model_folder, tmp_path / "base"))
    assert run(rows, model=adapter).stats["worker"]["variant"].startswith("adapter ")
    adapted = answers(output)
    (tmp_path / "base").rename(moved)
    lost = run(rows, model=adapter)
    assert (lost.status, f"--model BASE --adapter {adapter}" in lost.err) == (2, True)
    assert (run(rows, model=moved).status, answers(output) == adapted) == (0, False)
    given = run(rows, "--adapter", adapter, model=moved)
    assert (given.stats["rows"]["reused"], answers(output), "it is applied to" in given.err) == (0, adapted, True)


def test_an_adapter_brings_its_added_tokens_and_its_template(model_folder, tmp_path):
    model, tokenizer = tiny_model(), byte_level_tokenizer()
    tokenizer.add_tokens([f"<added {at}>" for at in range(40)])
    tokenizer.chat_template = "<added 39>{{ messages[0].content }}"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trained = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    prompt = torch.tensor([tokenizer.encode("<added 39>Hi", add_special_tokens=False)])
    assert prompt[0, 0] >= VOCABULARY
    expected = trained.generate(input_ids=prompt, max_new_tokens=6)[0, prompt.shape[1] :].tolist()
    asked = request(Chat([{"role": "user", "content": "Hi"}]), 6)
    assert tokens(worker_for(model_folder, adapter=tmp_path), [asked]) == [expected]


@pytest.mark.parametrize(
    ("kind", "other"),
    [
        *((kind, {"hidden_size": 64}) for kind in ("lora", "prefix", "prompt")),
        *((kind, {"num_hidden_layers": 3}) for kind in ("lora", "prefix")),
        ("prefix", {"num_hidden_layers": 1}),
    ],
    ids=str,
)
def test_an_adapter_for_another_model_is_refused(model_folder, tmp_path, kind, other):
    save_adapter(tmp_path, kind, **other)
    with pytest.raises(Refused, match="Cannot load the adapter"):
        worker_for(model_folder, adapter=tmp_path)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"task_type": "SEQ_CLS"}, "trained for SEQ_CLS"),
        ({"peft_type": "MULTITASK_PROMPT_TUNING"}, "use one of PROMPT_TUNING"),
        ({"num_virtual_tokens": 200}, "raise --max-model-len"),
    ],
)
def test_an_adapter_that_cannot_serve_is_refused(model_folder, tmp_path, change, said):
    save_adapter(tmp_path, "prompt")
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Refused, match=said):
        worker_for(model_folder, adapter=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "engine"), [("lora", "padded"), ("prompt", "planned"), ("prefix", "padded"), ("adaption", "planned")]
)
def test_fp8_is_calibrated_for_the_adapter(model_folder, tmp_path, kind, engine):
    save_adapter(tmp_path / "adapter", kind)
    settings = {"fp8": Fp8Settings(min_agreement=0.25), "engine": engine, "store": tmp_path / "store"}
    keys = [
        worker_for(model_folder, adapter=one, **settings).profile.variant[:12] for one in (None, tmp_path / "adapter")
    ]
    assert keys[0] != keys[1]
