"""What a worker says when it is asked for a card that torch does not find."""

import pytest
import torch

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.cuda import Cuda
from warmbatch_worker.errors import Refused


@pytest.mark.parametrize(("built_for", "said"), [(None, "install a CUDA build"), ("13.0", "driver support CUDA 13.0")])
def test_the_remedy_depends_on_the_build_of_torch(monkeypatch, built_for, said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    with pytest.raises(Refused, match=said):
        Cuda(WorkerSettings(), 0)
