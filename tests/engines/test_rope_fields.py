"""A configuration that transformers 5 has saved means the same under transformers 4.55, where this test runs again."""

import json

import pytest
import torch

from support.models.encoders import save_plain_encoder
from warmbatch_worker.checkpoints.model import load_encoder
from warmbatch_worker.checkpoints.source import find_model

LINEAR = {"rope_type": "linear", "factor": 4.0}
WIDE = {"rope_type": "default", "rope_theta": 500.0}
NARROW = {"rope_type": "default", "rope_theta": 20.0}


@pytest.mark.parametrize(
    ("family", "older", "newer"),
    [
        ("qwen2", {"rope_theta": 500.0}, WIDE),
        ("qwen2", {"rope_theta": 500.0, "rope_scaling": LINEAR}, WIDE | LINEAR),
        (
            "gemma3",
            {"rope_theta": 500.0, "rope_scaling": LINEAR, "rope_local_base_freq": 20.0},
            {"full_attention": WIDE | LINEAR, "sliding_attention": NARROW},
        ),
        (
            "modernbert",
            {"global_rope_theta": 500.0, "local_rope_theta": 20.0},
            {"full_attention": WIDE, "sliding_attention": NARROW},
        ),
    ],
)
def test_both_spellings_give_the_same_states(tmp_path, family, older, newer):
    path = save_plain_encoder(tmp_path, family) / "config.json"
    rest = {name: value for name, value in json.loads(path.read_text()).items() if "rope" not in name}

    def states(fields):
        path.write_text(json.dumps(rest | fields))
        return load_encoder(find_model(str(tmp_path)), torch.float32)(torch.arange(3, 40)[None]).last_hidden_state

    assert torch.equal(states({"rope_parameters": newer}), states(older))
    assert not torch.allclose(states({}), states(older), atol=1e-3)
