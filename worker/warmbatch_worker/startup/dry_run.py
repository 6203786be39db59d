"""A worker's handling of text without its model, with which `plan` counts tokens."""

from dataclasses import replace

from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.engine_choice import with_gaudi_default
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.choose import open_device, silence_torchao
from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.profile import BatchSize
from warmbatch_worker.text.base import Processor


class DryRun:
    """Tokenizes and checks rows as a worker with these settings would. A device that is named need not be here."""

    def __init__(self, models: Models, settings: WorkerSettings) -> None:
        silence_torchao()
        self._device = open_device(with_gaudi_default(settings, models)) if settings.device == "auto" else None
        device = self._device.name if self._device else settings.device
        # These load torch, which on Gaudi must come after the device is opened.
        from warmbatch_worker.checkpoints import model as checkpoint
        from warmbatch_worker.loading.adapters import tokenizer_source
        from warmbatch_worker.startup.resolve import resolve_without_device

        checkpoint.silence_transformers()
        self._resolved = resolve_without_device(models, settings, device)
        self._tokenizer = checkpoint.load_tokenizer(tokenizer_source(models))
        self.engine = self._resolved.engine
        self.context = self._resolved.context
        self.processor = self._make_processor()

    def check(self, sequence: Sequence) -> None:
        """Raise `BadRequest` where the engine would."""
        from warmbatch_worker.engines.row_checks import check_row

        check_row(self.engine, self._resolved.device, self._resolved.settings, sequence)

    def batch_size(self, prompt: int, answer: int) -> BatchSize | None:
        """Return how many such rows run together, or None if that is unknown. Raise `Refused` if nothing fits.

        A card that is named is not opened: Gaudi is taken to be a Gaudi 2, and CUDA's cards differ too much.
        """
        from warmbatch_worker.startup.batch_size import BatchSizer

        resolved = self._resolved
        named = resolved.settings.device
        if self.engine not in ("planned", "padded") or named == "cuda":
            return None
        if named == "hpu":
            return BatchSizer.on_gaudi_2(resolved).size(prompt, answer)
        return BatchSizer.on(self._device or open_device(resolved.settings), resolved).size(prompt, answer)

    def text_of(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def _make_processor(self) -> Processor:
        from warmbatch_worker.checkpoints import model as checkpoint
        from warmbatch_worker.loading.images import image_facts_of
        from warmbatch_worker.runners.padded import padded_facts
        from warmbatch_worker.text.encoder.choose import encoder_processor
        from warmbatch_worker.text.processor import ModelFacts, TextProcessor

        resolved = self._resolved
        if resolved.engine == "vllm":
            config = checkpoint.read_hf_config(resolved.models.main).get_text_config()
        else:
            config = checkpoint.read_config(resolved.models.main)
        if resolved.embedding:
            return encoder_processor(self._tokenizer, resolved, config.vocab_size)
        end_tokens = checkpoint.end_tokens(config, self._tokenizer, checkpoint.generation_config(resolved.models.main))
        virtual_tokens = resolved.adaptation.length
        if resolved.engine == "padded":
            facts = padded_facts(config, resolved.settings.decoding, resolved.context, end_tokens, virtual_tokens)
        else:
            facts = ModelFacts(
                context=resolved.context,
                open_ended_context=resolved.context,
                vocabulary_size=config.vocab_size,
                end_tokens=end_tokens,
                virtual_tokens=virtual_tokens,
                adapters=resolved.models.adapter_names,
            )
        return TextProcessor(self._tokenizer, replace(facts, images=image_facts_of(resolved)))
