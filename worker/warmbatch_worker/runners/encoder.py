"""The encoder's part in the start-up, and how its devices work together. Each is a rank: a stage of one copy."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, distributed

from warmbatch_worker.checkpoints.model import read_config
from warmbatch_worker.engines.base import Engine, dummy_run
from warmbatch_worker.engines.encoder.engine import EncoderEngine
from warmbatch_worker.engines.encoder.packs import Pack, Packer, TokenizedText
from warmbatch_worker.engines.encoder.stage import PipelineStage
from warmbatch_worker.runners.base import ModelRunner, on_every_rank
from warmbatch_worker.text.base import Processor
from warmbatch_worker.text.embedding_processor import EmbeddingProcessor

_PACKS_PER_STAGE = 4  # In a step. With more, stages wait less for each other.


class EncoderModelRunner(ModelRunner):
    def engine(self) -> tuple[Engine, Processor]:
        settings, resolved = self.resolved.settings, self.resolved
        packer = Packer(resolved.context, settings.max_num_seqs, self.device.step_tokens(settings), self._is_static)
        packs = self._copies * (1 if self._stages == 1 else _PACKS_PER_STAGE * self._stages)
        processor = EmbeddingProcessor(self.tokenizer, resolved, read_config(resolved.models.main).vocab_size)
        return EncoderEngine(self.encode, packer, packs), processor

    def warm_up(self, engine: Engine) -> None:
        assert isinstance(engine, EncoderEngine)
        for shape in list(reversed(engine.packer.shapes)) * self._graphs.warm_up_runs:
            self.encode([Pack([TokenizedText((0,))], shape)] * self._copies)
        dummy_run(engine, tokens=0)

    @on_every_rank
    @torch.inference_mode()
    def encode(self, packs: list[Pack]) -> Tensor:
        """Copies take the packs in turn. Only rank 0 returns the vectors."""
        copy, stage = divmod(self.device.rank, self._stages)
        done = [self._pass_on(pack, stage) for pack in packs[copy :: self._copies]]
        if self.device.rank:
            for vectors in done if stage == self._stages - 1 else ():
                distributed.send(vectors.contiguous(), 0)
            return torch.empty(0)
        parts = []
        for at, pack in enumerate(packs):
            last_rank = (at % self._copies + 1) * self._stages - 1
            vectors = self._received_vectors(pack, last_rank) if last_rank else done[at // self._copies]
            parts.append(vectors.cpu()[: len(pack.texts)])
        return torch.cat(parts)

    @property
    def _copies(self) -> int:
        return self.resolved.settings.data_parallel

    @property
    def _stages(self) -> int:
        return self.resolved.settings.pipeline_parallel

    @property
    def _is_static(self) -> bool:
        return self.device.has_static_shapes(self.resolved.settings)

    def _adopt(self) -> None:
        assert self.resolved.embedding
        number = self.device.rank % self._stages
        self.model = PipelineStage(
            self.model, self.resolved.embedding, self.resolved.context, number, self._stages
        ).eval()

    def _accelerate(self) -> None:
        self._graphs = self.device.encoder_graphs(self.model, self.resolved)
        self._like = next(self.model.layers.parameters()).new_empty(0)
        self._width = self.model.width
        self._run: Callable[..., object] = self._graphs.record(self.model)

    def _pass_on(self, pack: Pack, stage: int) -> Tensor:
        tokens, spans = (torch.from_numpy(array).to(self._like.device) for array in _arrays(pack))
        inputs = self._like.new_empty(pack.size, self._width) if stage else tokens
        if stage:
            distributed.recv(inputs, self.device.rank - 1)
        out = self._run(inputs, spans, tuple(pack.blocks), pack.shape is not None)
        assert isinstance(out, Tensor)
        self._graphs.boundary()
        if stage < self._stages - 1:
            distributed.send(out.contiguous(), self.device.rank + 1)
            return torch.empty(0)
        return out.clone()  # A graph writes its next result in the same place.

    def _received_vectors(self, pack: Pack, rank: int) -> Tensor:
        assert self.resolved.embedding
        rows = sum(block.rows for block in pack.blocks)
        vectors = torch.empty(rows, self.resolved.embedding.dimensions, device=self._like.device)
        distributed.recv(vectors, rank)
        return vectors


def _arrays(pack: Pack) -> tuple[np.ndarray, np.ndarray]:
    """Tokens over their positions, and each text's span. Empty seats repeat the first text."""
    texts = pack.texts + pack.texts[:1] * (pack.shape.rows - len(pack.texts) if pack.shape else 0)
    rows = [text.tokens + (0,) * (pack.shape.length - len(text.tokens) if pack.shape else 0) for text in texts]
    tokens = np.stack([np.concatenate(rows), np.concatenate([np.arange(len(row)) for row in rows])])
    return tokens, np.array([(len(text.tokens), text.unpooled) for text in texts])
