"""Rows choose their LoRA adapter by `model`, in one batch over one base."""

import json
import shutil

import pytest

from support.batches import bodies, completion
from support.models.adapters import ROWS, peft_tokens, save_adapter, save_loras
from support.models.decoders import save_model
from support.workers import prompt_of, request, tokens, worker_for
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading import row_adapters
from warmbatch_worker.startup.resolve import resolve_without_device


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    return save_loras(tmp_path_factory.mktemp("loras"))


@pytest.fixture
def flags(loras):
    return [word for name, folder in loras.items() for word in ("--adapter", f"{name}={folder}")]


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {}),
        ("llama", {"static_shapes": True}),
        ("llama", {"speculate": "ngram"}),
        ("gemma2", {}),
        ("phi3", {}),
        ("gpt2", {}),
    ],
)
def test_a_mixed_batch_has_the_tokens_of_peft(variant, settings, tmp_path):
    adapters = save_loras(tmp_path, variant)
    worker = worker_for(save_model(tmp_path / "base", variant=variant), adapter=adapters, max_num_seqs=16, **settings)
    expected = {name: peft_tokens(folder, ROWS, variant) for name, folder in (adapters | {"": None}).items()}
    assert len({str(each) for each in expected.values()}) == 4
    # The same prompts for each, so that a prefix that was shared would show.
    asked = [request(*row, adapter=name) for row in ROWS for name in expected]
    assert tokens(worker, asked) == [expected[name][at] for at in range(len(ROWS)) for name in expected]


def test_a_batch_file_names_each_rows_adapter_and_a_misspelt_one_fails_alone(run, output, loras, flags, model_folder):
    names = ["tall", str(model_folder), "all", "al", None]
    rows = [completion(prompt_of(30), max_tokens=3, return_token_ids=True, model=name) for name in names]
    assert run(rows, *flags).status == 3
    tall, base, every, misspelt, unnamed = bodies(output)
    for body, name in ((tall, "tall"), (base, None), (every, "all"), (unnamed, None)):
        assert [body["choices"][0]["token_ids"]] == peft_tokens(loras.get(name), [(30, 3)])
        assert body["model"] == (name or str(model_folder))
    assert len({body["system_fingerprint"] for body in (tall, base, every, unnamed)}) == 3
    assert misspelt["error"]["code"] == "model_not_found"
    assert "all, some, tall" in misspelt["error"]["message"]

    swapped = "--adapter", f"all={loras['tall']}", "--adapter", f"tall={loras['all']}", *flags[2:4]
    assert run(rows, *swapped).stats["rows"]["reused"] == 0
    assert bodies(output)[0]["choices"] == every["choices"]


def test_a_table_chooses_in_its_model_column(ask, tmp_path, flags, loras):
    (table := tmp_path / "table.csv").write_text("Model,text\nall,Hi\n,Hi\nsome,Hi\nnone,Hi\n")
    question = "--prompt", "{{ text }}", "--max-tokens", 6
    mixed = ask(table, *question, *flags).rows
    alone = [ask(table, *question, *own).rows[0] for own in (["--adapter", loras["all"]], [])]
    assert [row["output"] for row in mixed[:2]] == [row["output"] for row in alone]
    assert mixed[0]["output"] != mixed[1]["output"]
    assert [bool(row["error"]) for row in mixed] == [False, False, False, True]
    table.write_text("text\nHi\n")
    assert "'model'" in ask(table, *question, *flags).err


def test_a_variable_gives_paths_with_spaces_and_one_on_each_line(run, output, tmp_path, monkeypatch):
    save_adapter(folder := tmp_path / "my adapter", "lora")
    monkeypatch.setenv("WARMBATCH_ADAPTER", f"a={folder}\nb={folder}")
    assert run([completion(model="b")]).status == 0
    monkeypatch.setenv("WARMBATCH_ADAPTER", str(folder))
    assert run([completion()]).stats["worker"]["variant"].startswith("adapter ")


def test_what_rows_cannot_choose_is_refused_at_the_start(run, output, tmp_path, loras):
    save_adapter(tmp_path / "ia3", "ia3")
    save_adapter(tmp_path / "other", "lora", hidden_size=24)
    save_adapter(dora := tmp_path / "dora", "lora")
    described = json.loads((dora / "adapter_config.json").read_text())
    (dora / "adapter_config.json").write_text(json.dumps(described | {"use_dora": True}))
    one = "--adapter", f"a={loras['all']}"
    cases = {
        "is a IA3": ["--adapter", f"a={tmp_path / 'ia3'}"],
        "use_dora": ["--adapter", f"a={dora}"],
        str(tmp_path / "other"): ["--adapter", f"a={tmp_path / 'other'}"],
        "Two adapters are for a": [*one, *one],
        "an adapter for all rows": [*one, "--adapter", loras["some"]],
        "--tensor-parallel cannot be combined": [*one, "--tensor-parallel", 2],
        "padded engine does not support": [*one, "--engine", "padded"],
    }
    for cause, flags in cases.items():
        outcome = run([completion(model="a")], *flags)
        assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert "name that base with --model" in run([completion(model="a")], *one, model=None).err
    assert not output.exists()


def test_an_adapter_that_was_trained_on_another_chat_template_is_refused(loras, model_folder, tmp_path):
    adapter = shutil.copytree(loras["tall"], tmp_path / "adapter")
    shutil.copy(model_folder / "chat_template.jinja", adapter)
    flags = WorkerOptions(adapter=[f"a={adapter}"])
    plan = resolve_without_device(flags.find_models(str(model_folder)), flags.settings(), "cpu")
    row_adapters.check(plan)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(Refused, match="a chat template of its own"):
        row_adapters.check(plan)
