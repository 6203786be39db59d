"""A warm model that one thread drives and any number of threads feed."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.engines.base import Engine, Sequence, dummy_run
from warmbatch_worker.errors import BadRequest, NotFinite, OutOfMemory, Refused
from warmbatch_worker.profile import DeviceCounts, DeviceMemory, WorkerProfile
from warmbatch_worker.request import Request
from warmbatch_worker.result import Failure, RequestResult, RunningRows
from warmbatch_worker.text.base import Processor

_POLL_SECONDS = 0.05  # How soon a waiting thread notices a stop.

Fault = OutOfMemory | NotFinite  # A fault ends all that was running, though one row may have caused it.


class WeightSwapper(Protocol):
    """Puts new weights into a warm model. Both methods may raise `Refused`, and then nothing has changed."""

    def check(self, models: Models) -> None:
        """Check that the models could be swapped in, as far as is possible without reading the weights."""

    def swap(self, models: Models) -> tuple[Processor, str]:
        """Serve the models, and return the processor and the variant that go with them."""


@dataclass(eq=False)
class _PendingRequest:
    key: int
    request: Request
    sequences: list[Sequence]
    unfinished: int
    finished: "SimpleQueue[_PendingRequest | Fault]"
    added_at: float = 0.0  # On the worker's shared clock.
    seconds: float = 0.0  # Its finished sequences' share of the engine's time.

    @property
    def used_tokens(self) -> int:
        """The tokens of all answers, and of each prompt once."""
        prompts = sum(len(sequence.prompt) for sequence in self.sequences if sequence.counts_prompt)
        return prompts + sum(len(sequence.tokens) for sequence in self.sequences)


class Worker:
    """One thread calls `serve`. The others open a `RequestStream` each, which reaches it through a queue."""

    def __init__(
        self,
        engine: Engine,
        processor: Processor,
        profile: WorkerProfile,
        memory: Callable[[], DeviceMemory],
        padded_share: Callable[[], float | None] = lambda: None,
        swapper: WeightSwapper | None = None,
        device_counts: Callable[[], DeviceCounts] = DeviceCounts,
    ) -> None:
        self._device_counts = device_counts
        self._swapper = swapper
        self.engine = engine
        self.processor = processor
        self.profile = profile
        self.memory = memory
        self.padded_share = padded_share
        self.tokens_left = math.inf  # It stops once the requests that it has finished have used that many.
        self._stopping = False
        self._stopped = False
        self._step_began = time.monotonic()
        self._shared_clock = 0.0  # It advances by each step's time, divided among the open sequences.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[Sequence, _PendingRequest] = {}
        # One stream at a time holds this, from opening until the engine has room for the next one.
        self._admission = threading.Semaphore()
        self._has_submitted = False

    @property
    def is_stopping(self) -> bool:
        return self._stopping

    @property
    def open_samples(self) -> int:
        """The number of sequences that are running or waiting."""
        return len(self._owners)

    @property
    def step_seconds(self) -> float:
        """The time that the current step has taken so far. It is next to nothing while `serve` is idle."""
        return max(0.0, time.monotonic() - self._step_began)

    def stop(self) -> None:
        """End `serve` after the current step. This is safe in a signal handler."""
        self._stopping = True

    def restart(self) -> None:
        """Allow `serve` to be called again, after it has returned and every stream is closed."""
        self._stopping = self._stopped = False

    def serve(self) -> None:
        """Drive the engine until stopped. Call it on the thread that warmed the model, which owns the thread pool.

        A lack of memory ends only the open streams. So do NaNs, if the model still answers.
        """
        try:
            while not self._stopping:
                self._run_commands()
                if self._has_submitted and self.engine.has_room:
                    self._has_submitted = False
                    self._admission.release()
                if self._owners:
                    self._step()
        finally:
            self._stopping = self._stopped = True

    @property
    def swapper(self) -> WeightSwapper:
        if self._swapper is None:
            raise Refused(f"The {self.profile.engine} engine cannot take new weights; start a worker for them.")
        return self._swapper

    def swap_weights(self, models: Models) -> None:
        """Swap in new weights. Call it on the engine's thread, while no stream is open."""
        assert not self._owners
        began = time.perf_counter()
        main = models.main
        self.processor, variant = self.swapper.swap(models)
        self.profile = replace(
            self.profile,
            model=main.name,
            version=main.version,
            variant=variant,
            has_reasoning=self.processor.has_reasoning,
            startup={"weights": round(time.perf_counter() - began, 3)},
        )

    def run_between_steps(self, action: Callable[[], None]) -> bool:
        """Run the action on the engine's thread and wait for it, however long it takes.

        Return False if the worker stops first. If the action raises `Refused`, so does this call.
        """
        outcome: Future[None] = Future()

        def command() -> None:
            self._step_began = math.inf
            try:
                action()
                outcome.set_result(None)
            except Refused as refusal:
                outcome.set_exception(refusal)

        self._commands.put(command)
        while not wait([outcome], _POLL_SECONDS).done:
            if self._stopping:
                return False
        outcome.result()
        return True

    def is_healthy(self) -> bool:
        """Return whether, after a step has failed, the model still answers a request that is known to be harmless."""
        try:
            self.engine.reset()
            dummy_run(self.engine, tokens=1)
        except Exception:
            return False
        return True

    def open_stream(self) -> "RequestStream | None":
        """Wait until the engine has room for more requests. Return None if the worker stops first."""
        return RequestStream(self) if self._wait_for_admission() else None

    def wait_for_room(self) -> None:
        """Wait as `open_stream` does, without opening a stream."""
        if self._wait_for_admission():
            self._admission.release()

    def _wait_for_admission(self) -> bool:
        while not self._stopping:
            if self._admission.acquire(timeout=_POLL_SECONDS):
                return True
        return False

    def _step(self) -> None:
        fault: Fault
        try:
            began = time.perf_counter()
            sequences = self.engine.step()
            self._shared_clock += (time.perf_counter() - began) / len(self._owners)
            self._deliver(sequences)
            return
        except OutOfMemory as error:
            fault = OutOfMemory(*error.args)
        except NotFinite as error:
            if not self.is_healthy():
                raise
            fault = NotFinite(*error.args)
        # Only here has the traceback let go of the step's tensors.
        for finished in {pending.finished for pending in self._owners.values()}:
            finished.put(type(fault)(*fault.args))
        self._owners.clear()
        self.engine.reset()

    def _run_commands(self) -> None:
        try:
            while True:
                self._step_began = time.monotonic()
                idle = not self._owners and not self._has_submitted
                self._commands.get(block=idle, timeout=_POLL_SECONDS)()
        except Empty:
            return

    def _add(self, batch: list[_PendingRequest]) -> None:
        owners = {sequence: pending for pending in batch for sequence in pending.sequences}
        self._owners.update(owners)
        for pending in batch:
            pending.added_at = self._shared_clock
        self.engine.add(list(owners))
        self._has_submitted = True

    def _abort(self, batch: list[_PendingRequest]) -> None:
        unfinished = [sequence for pending in batch for sequence in pending.sequences if sequence in self._owners]
        for sequence in unfinished:
            del self._owners[sequence]
        self.engine.abort(unfinished)

    def _deliver(self, sequences: list[Sequence]) -> None:
        if sequences and (counts := self._device_counts()) != self.profile.device_counts:
            self.profile = replace(self.profile, device_counts=counts)
        for sequence in sequences:
            pending = self._owners.pop(sequence)
            pending.unfinished -= 1
            pending.seconds += self._shared_clock - pending.added_at
            if not pending.unfinished:
                pending.finished.put(pending)
                self.tokens_left -= pending.used_tokens
        if self.tokens_left <= 0:
            self.stop()


class RequestStream:
    """One batch of requests on its way through a worker. Text is handled on the caller's thread, not the engine's."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._submitted = False
        self._refused: dict[int, RequestResult] = {}
        self._pending: dict[int, _PendingRequest] = {}
        self._finished: SimpleQueue[_PendingRequest | Fault] = SimpleQueue()
        self.error: Fault | None = None  # Why no more results will come.
        self.collected_seconds = 0.0  # The share of the engine's time that the last results of `collect` have had.

    @property
    def done(self) -> bool:
        return not self._pending and not self._refused

    @property
    def stopped(self) -> bool:
        """Whether the worker has delivered the last result that this stream will get."""
        return self._worker._stopped

    @property
    def running(self) -> RunningRows:
        requests = (pending.sequences for pending in self._pending.values())
        begun = [sequences for sequences in requests if any(each.prompt_computed or each.tokens for each in sequences)]
        sequences = [sequence for each in begun for sequence in each]
        return RunningRows(
            rows=len(begun),
            prompt_computed=sum(each.prompt_computed for each in sequences),
            completion_tokens=sum(len(each.tokens) for each in sequences),
            tokens_to_limit=sum(each.params.max_tokens - len(each.tokens) for each in sequences if not each.finished),
        )

    def fits(self, request: Request, today: float) -> bool:
        """Return whether the request's prompt leaves room for its answer."""
        return self._worker.processor.fits(request, today)

    def submit(self, requests: Iterable[tuple[int, Request]], today: float) -> None:
        """Hand over the batch, once, each request under a key. `today` is the time that chat templates see."""
        assert not self._submitted
        for key, request in requests:
            if self._worker._stopping:
                break
            try:
                sequences = self._worker.processor.to_sequences(request, today)
                for sequence in sequences:
                    self._worker.engine.check(sequence)
                self._pending[key] = _PendingRequest(
                    key=key, request=request, sequences=sequences, unfinished=len(sequences), finished=self._finished
                )
            except BadRequest as error:
                self._refused[key] = Failure.of(error)
        self._worker._commands.put(partial(self._worker._add, list(self._pending.values())))
        self._submitted = True

    def collect(self, seconds: float) -> dict[int, RequestResult]:
        """Return the results that arrive in the next `seconds`, or sooner if all are in or the worker stops."""
        results = self._refused
        self._refused = {}
        self.collected_seconds = 0.0
        deadline = time.monotonic() + seconds
        while self._pending and (time.monotonic() < deadline or self.stopped):
            try:
                pending = self._finished.get(timeout=_POLL_SECONDS)
            except Empty:
                if self.stopped:
                    break
                continue
            if isinstance(pending, Fault):
                self.error = pending
                break
            del self._pending[pending.key]
            self.collected_seconds += pending.seconds
            results[pending.key] = self._worker.processor.to_result(pending.request, pending.sequences)
        return results

    def close(self) -> None:
        """Give up whatever is unfinished."""
        if not self._submitted:
            self._pending.clear()
            self.submit([], today=0.0)  # This lets the next stream in.
        self._worker._commands.put(partial(self._worker._abort, list(self._pending.values())))
        self._pending.clear()
