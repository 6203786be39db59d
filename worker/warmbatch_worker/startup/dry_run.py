"""A worker's handling of text without its model: what `plan` counts with."""

from functools import partial

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.choose import open_device
from warmbatch_worker.loading.source import Models
from warmbatch_worker.text.base import Processor


class Rehearsal:
    def __init__(self, models: Models, settings: WorkerSettings) -> None:
        """A device that is named need not be here."""
        device = open_device(settings).name if settings.device == "auto" else settings.device
        from warmbatch_worker.checkpoints import model as loading
        from warmbatch_worker.engines.row_checks import check_row
        from warmbatch_worker.loading.adapters import tokenizer_source
        from warmbatch_worker.runners.padded import padded_facts
        from warmbatch_worker.startup.resolve import outline
        from warmbatch_worker.text.embedding_processor import EmbeddingProcessor
        from warmbatch_worker.text.processor import ModelFacts, TextProcessor

        loading.quieten()
        plan, config = outline(models, settings, device), loading.stock_config(models.main)
        config = config.get_text_config() if plan.engine == "vllm" else config
        self.engine, self.context = plan.engine, plan.context
        self.check = partial(check_row, plan.engine, device, settings)  # As the engine checks each sample.
        self._tokenizer = tokenizer = loading.load_tokenizer(tokenizer_source(models))
        self.processor: Processor
        if plan.embedding:
            self.processor = EmbeddingProcessor(tokenizer, plan, config.vocab_size)
            return
        ends, virtual = (
            loading.end_tokens(config, tokenizer, loading.generation_config(models.main)),
            plan.adaptation.length,
        )
        facts = ModelFacts(
            plan.context, plan.context, config.vocab_size, ends, virtual_tokens=virtual, adapters=models.adapter_names
        )
        if plan.engine == "padded":
            facts = padded_facts(config, settings.decoding, plan.context, ends, virtual)
        self.processor = TextProcessor(tokenizer, facts)

    def text_of(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))
