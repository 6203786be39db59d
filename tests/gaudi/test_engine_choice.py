"""What `--engine auto` takes on Gaudi, and the mode that the bridge finds when torch is imported."""

import json
import subprocess
import sys

import pytest

from support.engine_records import store_choice
from warmbatch_worker.architectures.table import model_types
from warmbatch_worker.startup.device_identity import DeviceIdentity


@pytest.fixture
def doctor(tmp_path, clean_environment):
    """Return what `doctor` says of the device and the model, and the lazy mode at each import of torch."""

    def call(model):
        log = tmp_path / "calls"
        command = [
            sys.executable,
            "-m",
            "warmbatch",
            "doctor",
            "--json",
            "--model",
            model,
            "--store",
            tmp_path / "store",
        ]
        done = subprocess.run(command, env=clean_environment | {"STANDIN_LOG": str(log)}, capture_output=True)
        said = {finding["check"]: finding["message"] for finding in json.loads(done.stdout)}
        imports = [call for call in map(json.loads, log.read_text().splitlines()) if call["call"] == "import torch"]
        return said["device"], said["model"], [call["environment"]["PT_HPU_LAZY_MODE"] for call in imports]

    return call


def test_the_table_lists_the_types_for_which_optimum_habana_has_static_shapes():
    from optimum.habana.transformers.generation import MODELS_OPTIMIZED_WITH_STATIC_SHAPES

    assert model_types(lambda each: each.gaudi.static_shapes) == sorted(MODELS_OPTIMIZED_WITH_STATIC_SHAPES)


def test_a_type_without_them_gets_the_planned_engine_and_its_mode(doctor, stock):
    device, model, lazy_modes = doctor(stock["phi3"][0])
    assert ("compile mode" in device, "planned engine" in model, lazy_modes) == (True, True, ["0"])


def test_another_process_names_the_card_so_that_the_choice_can_still_set_the_mode(doctor, stock, tmp_path):
    from habana_frameworks.torch import hpu

    card = DeviceIdentity("hpu", hpu.get_device_name(), "bfloat16")
    store_choice(tmp_path / "store", stock["llama"][0], "planned graphs", device=card)
    device, model, lazy_modes = doctor(stock["llama"][0])
    assert ("graphs mode" in device, lazy_modes) == (True, ["0", "1"])
    assert "Using the planned engine in graphs mode, which `calibrate` chose" in model
