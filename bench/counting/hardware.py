"""The cards that are counted for, and their rooflines."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str
    device: str  # The value of `--device`.
    memory: int  # The bytes that a process can allocate.
    bandwidth: float  # Bytes a second, to and from the card's memory.
    flops: float  # Matrix arithmetic a second, in bfloat16.
    fp8_flops: float

    def seconds(self, moved: int, flops: int, fp8_flops: int) -> float:
        """Return the least time for this much traffic and arithmetic, which are taken to overlap fully."""
        return max(moved / self.bandwidth, flops / self.flops + fp8_flops / self.fp8_flops)


# The memory is what optimum-habana's examples print. The bandwidth is assumed: it is what their 142 tokens a second
# for MPT-7B imply, and 78% of the nominal 2.45 TB/s. The arithmetic is the nominal peak, which FP8 doubles.
GAUDI_2 = Card(name="Gaudi 2", device="hpu", memory=int(94.62 * GIB), bandwidth=1.9e12, flops=432e12, fp8_flops=864e12)

# A copy reaches 3.0 TB/s on this card and a large product 798 TFLOP/s; the bandwidth here is assumed to be lower.
H100 = Card(name="H100", device="cuda", memory=int(79.2 * GIB), bandwidth=2.8e12, flops=790e12, fp8_flops=1580e12)
