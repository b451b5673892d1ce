"""Says which work-items compute which elements.

Neighbouring work-items are the lanes of a vector, so they should read neighbouring elements.
"""

import enum
from dataclasses import dataclass

GROUP_ITEMS = 256  # A work-group has at most this many work-items.


class Owner(enum.Enum):
    """The unit that computes one row. In a pointwise kernel, a row is one element."""

    ITEM = "work-item"
    SUB_GROUP = "sub-group"
    WORK_GROUP = "work-group"


@dataclass(frozen=True)
class Mapping:
    owner: Owner
    group: tuple[int, int]
    fast_dims: int = 0  # This many of the last row dimensions run along the fast axis of the grid.
    vector: int = 1  # A work-item that owns its rows computes this many neighbouring ones.
    interleaves: bool = False  # Whether neighbouring work-items belong to neighbouring rows, and not to one row.
    # The stores and the loads may be adjacent along different row dimensions. Then this holds the number of the one
    # along which the vectors lie, and that of the other.
    transposes: tuple[int, int] | None = None

    @property
    def lanes(self) -> int:
        return 1 if self.owner is Owner.ITEM else self.group[1]
