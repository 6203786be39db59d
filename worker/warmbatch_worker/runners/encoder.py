"""The model runner of the encoder engine. Each rank is one pipeline stage of one data-parallel copy of the model."""

from collections.abc import Callable
from typing import Any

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
from warmbatch_worker.text.encoder.choose import encoder_processor

_PACKS_PER_STAGE = 4  # In a step. With more, stages wait less for each other.


class EncoderModelRunner(ModelRunner):
    def create_engine(self) -> tuple[Engine, Processor]:
        settings = self.resolved.settings
        resolved = self.resolved
        packer = Packer(
            context=resolved.context,
            max_rows=settings.max_num_seqs,
            max_tokens=self.device.step_tokens(settings),
            is_static=self._is_static,
        )
        packs = self._copies * (1 if self._stages == 1 else _PACKS_PER_STAGE * self._stages)
        processor = encoder_processor(self.tokenizer, resolved, read_config(resolved.models.main).vocab_size)
        return EncoderEngine(self.encode, packer, packs), processor

    def warm_up(self, engine: Engine) -> None:
        assert isinstance(engine, EncoderEngine)
        for shape in list(reversed(engine.packer.shapes)) * self._graphs.warm_up_runs:
            self.encode([Pack([TokenizedText((0,))], shape)] * self._copies)
        dummy_run(engine, tokens=0)

    @on_every_rank
    @torch.inference_mode()
    def encode(self, packs: list[Pack]) -> Tensor:
        """Encode the packs, which the copies take in turn. Only rank 0 returns the vectors."""
        copy, stage = divmod(self.device.rank, self._stages)
        done = [self._run_stage(pack, stage) for pack in packs[copy :: self._copies]]
        if self.device.rank:
            if stage == self._stages - 1:
                for vectors in done:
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
        return self.resolved.settings.copies

    @property
    def _stages(self) -> int:
        return self.resolved.settings.pipeline_parallel

    @property
    def _is_static(self) -> bool:
        return self.device.has_static_shapes(self.resolved.settings)

    def _prepare_model(self, model: Any) -> Any:
        assert self.resolved.embedding
        number = self.device.rank % self._stages
        stage = PipelineStage(
            model,
            layout=self.resolved.embedding,
            context=self.resolved.context,
            number=number,
            stage_layers=self.resolved.stage_layers,
        )
        return stage.eval()

    def _accelerate(self) -> None:
        self._graphs = self.device.encoder_graphs(self.model, self.resolved)
        self._like = next(self.model.layers.parameters()).new_empty(0)
        self._width = self.model.width
        self._run: Callable[..., object] = self._graphs.record(self.model)

    def _run_stage(self, pack: Pack, stage: int) -> Tensor:
        tokens, spans = (torch.from_numpy(array).to(self._like.device) for array in _arrays(pack))
        inputs = self._like.new_empty(pack.size, self._width) if stage else tokens
        if stage:
            distributed.recv(inputs, self.device.rank - 1)
        out = self._run(inputs, spans, tuple(pack.groups), pack.shape is not None)
        assert isinstance(out, Tensor)
        self._graphs.boundary()
        if stage < self._stages - 1:
            distributed.send(out.contiguous(), self.device.rank + 1)
            return torch.empty(0)
        return out.clone()  # A graph writes its next result in the same place.

    def _received_vectors(self, pack: Pack, rank: int) -> Tensor:
        assert self.resolved.embedding
        rows = sum(group.rows for group in pack.groups)
        vectors = torch.empty(rows, self.resolved.embedding.dimensions, device=self._like.device)
        distributed.recv(vectors, rank)
        return vectors


def _arrays(pack: Pack) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens over their positions and types, and each text's span. Empty rows repeat the first text."""
    texts = pack.texts
    rows = [text.tokens for text in texts]
    if pack.shape:
        texts = texts + texts[:1] * (pack.shape.rows - len(texts))
        rows = [text.tokens + (0,) * (pack.shape.length - len(text.tokens)) for text in texts]
    sizes = np.array([len(row) for row in rows])
    starts = np.cumsum(sizes) - sizes
    positions = np.arange(sizes.sum()) - np.repeat(starts, sizes)
    lengths, unpooled, second = np.array([(len(text.tokens), text.unpooled, text.second_text) for text in texts]).T
    types = positions >= np.repeat(lengths - second, sizes)
    return np.stack([np.concatenate(rows), positions, types]), np.stack([lengths, unpooled, starts], 1)
