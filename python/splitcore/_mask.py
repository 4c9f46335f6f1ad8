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
    """Which keys each query sees. The default mask hides nothing.

    In a sequence of q queries and k keys, query i has the position p = i + offset, plus k - q when
    `align` is "bottom_right". It sees key j if p - left <= j <= p + right, or if j < prefix, unless
    `tree` or `keep` is false there. `left`, `right`, `offset` and `prefix` each take one value, or
    one for each sequence.

    Attributes:
        left, right: how many keys a query sees before and after its own position. None sets no
            limit, and either may be negative.
        align: "bottom_right" puts the last query at the last key, and "top_left" puts the first
            query at the first key.
        offset: added to every query's position.
        prefix: the number of leading keys that every query sees, whatever `left` and `right` are.
        tree: which of the last q keys each query sees, as in speculative decoding. It is boolean
            [batch or 1, q, q] for the longest q.
        keep: a dense boolean mask that broadcasts to [batch, q_heads, queries, keys].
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
            # Convert to an int or a tuple of ints. Skipping the defaults saves time when a mask
            # is made for each call.
            if value is not getattr(Mask, field):
                name = f"mask.{field}"
                is_one = not isinstance(value, Sequence) and getattr(value, "ndim", 0) == 0
                plain = integer(value, name) if is_one else tuple(integers(value, name))
                object.__setattr__(self, field, plain)

    @classmethod
    def causal(cls, align: Align = "bottom_right") -> "Mask":
        """Returns the mask in which each query sees the keys up to its own position."""
        return cls(right=0, align=align)

    @classmethod
    def window(
        cls, left: PerSequence | None, right: PerSequence | None = 0, align: Align = "bottom_right"
    ) -> "Mask":
        """Returns a sliding window. A model's "window of W" is left = W - 1."""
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
