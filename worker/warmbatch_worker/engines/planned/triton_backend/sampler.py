"""The sampler for cards, with its draw in one kernel."""

from torch import Tensor

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.device_sampler.tables import args_table
from warmbatch_worker.engines.planned.triton_backend.kernels.draw import draw
from warmbatch_worker.engines.sampler import GREEDY, SamplingArgs
from warmbatch_worker.engines.transfers import upload


class TritonSampler(DeviceSampler):
    widths = (32, 64, 128, 256, 512, 1024, 2048)  # Nothing is compiled for a width, so they can fit closely.

    def warm_up(self, logits: Tensor) -> None:
        super().warm_up(logits)
        for each in (logits, logits.float()):
            self._draw(each, [GREEDY])

    def _check_and_draw(
        self, logits: Tensor, sequences: dict[int, Sequence], row_args: list[SamplingArgs]
    ) -> tuple[Tensor, Tensor]:
        processed = self._process(logits, sequences)
        finite, tokens = _draw(processed, row_args)
        return finite if processed is logits else self._check(logits), tokens  # A mask could have hidden a NaN.

    def _draw(self, logits: Tensor, row_args: list[SamplingArgs]) -> Tensor:
        return _draw(logits, row_args)[1]


def _draw(logits: Tensor, row_args: list[SamplingArgs]) -> tuple[Tensor, Tensor]:
    if not any(args.temperature for args in row_args):
        return draw(logits, None)
    return draw(logits, upload(args_table(row_args, *logits.shape), logits))
