"""`--engine auto` follows a job's pin, and else the choice that `calibrate` stored."""

import json
import os
import shutil

import pytest

from support.batches import completion, write_batch
from support.engine_records import store_choice
from warmbatch.errors import Unreachable
from warmbatch.jobs.records import ModelPin
from warmbatch.local.shared_engine import with_shared_engine
from warmbatch.models import resolve
from warmbatch.models.engine_selection import predict_engine, select_engine
from warmbatch.storage.addresses import store_at
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.checkpoints.source import Models, ModelSource, find_model
from warmbatch_worker.config.settings import Fp8Settings, GaudiOptions, LoadingOptions, WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup.candidates import Candidate, candidates_for
from warmbatch_worker.startup.device_identity import DeviceIdentity

ROWS = [completion([5, 6, 7 + at], max_tokens=4, ignore_eos=True) for at in range(6)]
GAUDI2 = DeviceIdentity("hpu", "GAUDI2", "bfloat16")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.delenv("PT_HPU_LAZY_MODE", raising=False)
    return tmp_path / ".warmbatch"


def on_gaudi(model, store, **settings):
    """Return the engine and the mode that would be taken, and the note."""
    models = Models(find_model(str(model)))
    chosen, note = predict_engine(models, WorkerSettings(device="hpu", **settings), store_at(str(store)))
    return chosen.engine, chosen.gaudi.hpu_mode, note


def test_run_doctor_and_plan_follow_the_last_choice_and_say_so(run, warmbatch, store, model_folder, tmp_path):
    store_choice(store, model_folder, "planned", "padded")
    store_choice(store, model_folder, "padded", "planned")
    said = "Using the padded engine, which `calibrate` chose on cpu"
    done = run(ROWS)
    assert (done.stats["worker"]["engine"], said in done.err) == ("padded", True)

    flags = "--model", model_folder, "--dtype", "float32", "--store", store
    finding = json.loads(warmbatch("doctor", "--json", *flags).out)[2]
    assert ("padded engine)" in finding["message"], said in finding["message"]) == (True, True)
    plan = json.loads(warmbatch("plan", write_batch(tmp_path / "rows.jsonl", ROWS), "--json", *flags).out)
    assert (plan["engine"], said in plan["notes"][0]) == ("padded", True)


def test_a_resumed_job_keeps_its_engine_and_a_new_one_takes_the_choice(run, store, model_folder):
    store_choice(store, model_folder, "padded")
    assert run(ROWS, "--token-budget", 7, "--shard-rows", 1, "--max-num-seqs", 1).status == 1
    store_choice(store, model_folder, "planned")
    resumed = run(ROWS)
    assert (resumed.status, resumed.stats["worker"]["engine"]) == (0, "padded")
    assert "with which the job began" in resumed.err
    assert run(ROWS, "--no-reuse").stats["worker"]["engine"] == "planned"


def test_an_engine_that_is_named_is_not_given_the_job_of_another(run, store, model_folder):
    store_choice(store, model_folder, "padded")
    rows = [*ROWS, completion([5, 6, 7], max_tokens=1, prompt_logprobs=0)]
    assert run(rows).status == 3
    named = run(rows, "--engine", "planned")
    assert (named.status, named.stats["rows"]["reused"], named.stats["worker"]["engine"]) == (0, 0, "planned")
    assert run(rows, "--engine", "planned").stats["rows"]["reused"] == len(rows)


def test_a_recipe_that_another_engine_made_is_not_passed_off_as_the_named_one_s(
    warmbatch, store, model_folder, tmp_path
):
    store_choice(store, model_folder, "padded")
    (tmp_path / "docs.csv").write_text("doc\nfirst\n")
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"name: more\nsource: docs.csv\nrows: 1\nsteps:\n"
        f"  - generate: {{column: more, prompt: '{{{{ doc }}}}', model: {model_folder}, choice: [a, b]}}\n"
    )
    command = "recipe", "run", recipe, "-o", tmp_path / "made", "--dtype", "float32"
    made = warmbatch(*command)
    assert made.status == 0, made.err
    refused = warmbatch(*command, "--engine", "planned")
    assert (refused.status, "began with the padded engine" in refused.err) == (2, True)


def test_a_damaged_choice_stops_the_start_until_it_is_replaced(run, warmbatch, store, model_folder):
    store_choice(store, model_folder, "padded")
    (record,) = (store / "engines").rglob("*.json")
    record.write_text(record.read_text().replace("padded", "planned"))
    refused = run(ROWS)
    assert (refused.status, "is damaged; run `warmbatch calibrate`" in refused.err) == (2, True)
    assert warmbatch("doctor", "--model", model_folder, "--dtype", "float32", "--store", store).status == 1
    store_choice(store, model_folder, "padded")
    assert run(ROWS).stats["worker"]["engine"] == "padded"


def test_a_store_that_cannot_be_read_is_not_taken_for_one_without_a_choice(store, model_folder):
    class Down(DirectoryStore):
        def list(self, prefix):
            raise Unreachable("No answer.")

    with pytest.raises(Unreachable):
        select_engine(Models(find_model(str(model_folder))), WorkerSettings(), Down(store))


def test_a_choice_for_another_kind_of_card_is_not_followed(store, model_folder):
    store_choice(store, model_folder, "padded", device=DeviceIdentity("cpu", "another", "float32"))
    models = Models(find_model(str(model_folder)))
    chosen, note = select_engine(models, WorkerSettings(dtype="float32"), store_at(str(store)))
    assert (chosen.engine, "another kind of device" in note) == ("auto", True)


@pytest.mark.parametrize(
    ("settings", "expected", "said"),
    [
        ({}, ("padded", "compile"), "padded engine in compile mode, which `calibrate` chose on GAUDI2"),
        ({"max_num_seqs": 7, "max_model_len": 99}, ("padded", "compile"), "which `calibrate` chose"),
        ({"speculate": "ngram"}, ("planned", "auto"), "does not support --speculate"),
        ({"task": "score"}, ("planned", "auto"), "the fastest that does"),
        ({"gaudi": GaudiOptions(hpu_mode="graphs")}, ("padded", "graphs"), "--hpu-mode graphs asks for another"),
        ({"gaudi": GaudiOptions(hpu_mode="eager")}, ("auto", "eager"), "Using the default engine"),
        ({"fp8": Fp8Settings()}, ("auto", "auto"), "Using the default engine"),
        ({"tensor_parallel": 2}, ("auto", "auto"), "Using the default engine"),
        ({"loading": LoadingOptions(disk_offload=True)}, ("auto", "auto"), "but with another"),
        ({"dtype": "float32"}, ("auto", "auto"), "Using the default engine"),
        ({"engine": "planned"}, ("planned", "auto"), ""),
    ],
)
def test_a_choice_holds_only_where_it_suits_the_worker(store, model_folder, settings, expected, said):
    store_choice(store, model_folder, "padded compile", "planned compile", "padded graphs", device=GAUDI2)
    engine, mode, note = on_gaudi(model_folder, store, **settings)
    assert ((engine, mode), said in (note or "")) == (expected, True)


def test_the_operators_lazy_mode_rules_out_a_choice(store, model_folder, monkeypatch):
    store_choice(store, model_folder, "planned compile", "padded graphs", device=GAUDI2)
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    engine, mode, note = on_gaudi(model_folder, store)
    assert (engine, mode, "contradicts PT_HPU_LAZY_MODE=1" in note) == ("padded", "auto", True)


@pytest.mark.parametrize(
    ("pinned", "mode"),
    [*((f"--hpu-mode={mode}", mode) for mode in ("compile", "lazy", "eager")), ("", "auto"), (None, "auto")],
)
def test_a_pin_gives_the_mode_too(store, model_folder, pinned, mode):
    pin = ModelPin("v1", "bfloat16", "padded", 0.0, settings=pinned)
    models = Models(find_model(str(model_folder)))
    chosen, _ = select_engine(models, WorkerSettings(device="hpu"), store_at(str(store)), pin)
    assert (chosen.engine, chosen.gaudi.hpu_mode) == ("padded", mode)


def of_type(model_folder, tmp_path, model_type):
    folder = shutil.copytree(model_folder, tmp_path / model_type)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def test_on_gaudi_the_padded_engine_does_not_suit_weights_that_stay_on_disk(store, model_folder):
    models = Models(find_model(str(model_folder)))
    settings = WorkerSettings(device="hpu", loading=LoadingOptions(disk_offload=True))
    suitable = [
        each for each in candidates_for(models, settings, "hpu") if not each.why_unsuitable(models, settings, "hpu")
    ]
    assert suitable == [Candidate("planned", "eager")]


def test_no_choice_makes_auto_compile_for_every_token(store, model_folder, tmp_path):
    phi3 = of_type(model_folder, tmp_path, "phi3")
    store_choice(store, phi3, "padded graphs", device=GAUDI2)
    engine, _, note = on_gaudi(phi3, store)
    assert (engine, "no static shapes for phi3" in note) == ("auto", True)


def test_the_models_of_a_recipe_on_gaudi_agree_on_one_engine(store, model_folder, tmp_path):
    llama, phi3, opt = (
        Models(find_model(str(of_type(model_folder, tmp_path, name)))) for name in ("llama", "phi3", "opt")
    )

    def shared(*generators, pin=None, **options):
        settings = WorkerSettings(device="hpu", **options)
        return with_shared_engine(list(generators), settings, store_at(str(store)), pin).engine

    assert (shared(llama, opt), shared(llama, phi3)) == ("padded", "planned")
    assert shared(llama, phi3, pin=ModelPin("v1", "bfloat16", "padded", 0.0)) == "padded"
    assert shared(opt, phi3) == "planned"  # OPT gets a trial, though only on one rank.
    with pytest.raises(Refused, match="share one engine"):
        shared(opt, phi3, tensor_parallel=2)


def test_a_recipe_on_gaudi_sets_engine_and_mode_before_its_first_model(harness, model_folder, tmp_path, monkeypatch):
    folders = {f"scribe-{name}": of_type(model_folder, tmp_path, name) for name in ("llama", "phi3")}
    started = []

    def start_worker(models, settings, *_):
        started.append((settings.engine, os.environ["PT_HPU_LAZY_MODE"]))
        return harness.start_worker(models)

    monkeypatch.setattr(os, "environ", {name: os.environ[name] for name in os.environ if not name.startswith("PT_")})
    monkeypatch.setattr(resolve, "start_worker", start_worker)
    monkeypatch.setattr(resolve, "find_model", lambda name, *_: ModelSource(name, "v1", folders[name]))
    recipe = """
        source: docs.csv
        rows: 2
        steps:
          - generate: {column: first, prompt: "{{ doc }}", model: scribe-llama}
          - generate: {column: second, prompt: "{{ first }}", model: scribe-phi3}
    """
    assert (len(harness.rows(recipe, "--device", "hpu")), started) == (2, [("planned", "0")] * 2)
