"""Watches for what slows a card down in silence: compilations after the warm-up, and operations that run on the CPU."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from warmbatch_worker.devices.base import Device
from warmbatch_worker.profile import DeviceCounts

log = logging.getLogger(__name__)


class DeviceMonitor:
    """Make it when the warm-up has ended, and use it on the engine's thread."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._ignored_compilations = device.compilations()
        self._ignored_fallbacks: Counter[str] = Counter()
        self._logged = DeviceCounts()

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Leave out what happens in the block, because it is not done for rows."""
        compilations = self._device.compilations()
        fallbacks = self._device.cpu_fallbacks()
        yield
        self._device.synchronize()
        self._ignored_compilations += self._device.compilations() - compilations
        self._ignored_fallbacks += self._device.cpu_fallbacks() - fallbacks

    def counts(self) -> DeviceCounts:
        """Return the counts so far. The first late compilation and each operation's first fallback are logged."""
        counts = DeviceCounts(
            late_compilations=self._device.compilations() - self._ignored_compilations,
            cpu_fallbacks=dict(self._device.cpu_fallbacks() - self._ignored_fallbacks),
        )
        if counts.late_compilations and not self._logged.late_compilations:
            log.warning(
                f"The card is compiling graphs after its warm-up ({counts.late_compilations:,} so far), and rows wait "
                "for each. The statistics and the metrics count them from here on."
            )
        if operations := sorted(counts.cpu_fallbacks.keys() - self._logged.cpu_fallbacks.keys()):
            log.warning(f"Gaudi's bridge runs these operations on the CPU, which is slow: {', '.join(operations)}.")
        self._logged = counts
        return counts
