from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from splitcore import _native
from splitcore._arrays import Array, borrow
from splitcore._numbers import integer, integers

Align = Literal["bottom_right", "top_left"]
PerSequence = int | Sequence[int]


@dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each query sees.

    In a sequence of q queries and k keys, query i stands at p = i + offset, plus k - q when
    `align` is "bottom_right". It sees key j if p - left <= j <= p + right (None is unbounded) or
    j < prefix, unless `tree` or `keep` is false there.

    `left`, `right`, `offset` and `prefix` take one value or one per sequence. `keep` is boolean
    and broadcasts to [batch, q_heads, queries, keys]. `tree` is boolean [batch or 1, q, q] for the
    longest q, and says which of the last q keys each query sees.
    """

    left: PerSequence | None = None
    right: PerSequence | None = None
    align: Align = "bottom_right"
    offset: PerSequence = 0
    prefix: PerSequence = 0
    tree: Array | None = None
    keep: Array | None = None

    def __post_init__(self) -> None:
        if self.align not in ("bottom_right", "top_left"):
            raise ValueError(f"align is {self.align!r}; expected 'bottom_right' or 'top_left'")
        for field in ("left", "right", "offset", "prefix"):
            value = getattr(self, field)
            # Defaults are skipped, which saves time when a mask is made for each call.
            if value is not getattr(Mask, field):
                name = f"mask.{field}"
                is_one = not isinstance(value, Sequence) and getattr(value, "ndim", 0) == 0
                plain = integer(value, name) if is_one else tuple(integers(value, name))
                object.__setattr__(self, field, plain)

    @classmethod
    def causal(cls, align: Align = "bottom_right") -> "Mask":
        """Each query sees the keys up to its own position."""
        return cls(right=0, align=align)

    @classmethod
    def window(
        cls, left: PerSequence | None, right: PerSequence | None = 0, align: Align = "bottom_right"
    ) -> "Mask":
        """A sliding window. A model's "window of W" is left = W - 1."""
        return cls(left=left, right=right, align=align)


def borrow_mask(mask: Mask) -> _native.Mask:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; expected a splitcore.Mask "
            "(give a boolean array as Mask(keep=...), and an additive one as bias=...)"
        )
    return _native.Mask(
        mask.left,
        mask.right,
        mask.align == "top_left",
        mask.offset,
        mask.prefix,
        None if mask.tree is None else borrow(mask.tree, "mask.tree"),
        None if mask.keep is None else borrow(mask.keep, "mask.keep"),
    )
