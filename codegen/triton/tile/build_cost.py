"""Estimates how long Triton takes to build a kernel, so that no kernel's straight-line code grows without bound."""

from dataclasses import dataclass

# Triton's coalescing pass walks the whole kernel for each load and store. Triton 3.6 takes about 15 s for this many
# steps. The limit can go once that pass takes linear time.
_MOST_STEPS = 150_000


@dataclass(frozen=True)
class BuildCost:
    """The size of a piece of a kernel's source."""

    accesses: int = 0  # This counts loads and stores.
    operations: int = 0

    def __add__(self, other: "BuildCost") -> "BuildCost":
        return BuildCost(self.accesses + other.accesses, self.operations + other.operations)

    def __mul__(self, copies: int) -> "BuildCost":
        return BuildCost(self.accesses * copies, self.operations * copies)

    @property
    def is_affordable(self) -> bool:
        return self.accesses * self.operations <= _MOST_STEPS


# This is the cost of a plain load or store, with its address, its mask and its cast.
ACCESS = BuildCost(1, 3)
