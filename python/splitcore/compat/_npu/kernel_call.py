"""A call of our attention, with the options that only Ascend's operators have."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from splitcore import _native
from splitcore._arrays import borrow
from splitcore._call import borrow_options
from splitcore._mask import Mask, borrow_mask
from splitcore._quantized import Quantized, borrow_operand, data_of


@dataclass(frozen=True, eq=False, repr=False)
class Coded(Quantized):
    """A `Quantized` that skips its checks, because it may have a form from cache_forms.py."""

    # True if the scales and offsets are [batch, heads, position in the sequence, width], although
    # the codes are paged or packed.
    by_position: bool = False

    def __post_init__(self) -> None:
        pass


@dataclass
class KernelCall:
    """The arguments of one native call. The layout is "bshd", or "thd" if q has three axes."""

    q: Tensor | Coded
    k: Tensor | Coded
    v: Tensor | Coded
    mask: Mask | None = None
    # Keyword arguments of `splitcore.attention`.
    options: dict[str, Any] = field(default_factory=dict)
    # The fields of `ascend::Options`, in src/ascend/attention.h.
    ascend_options: dict[str, Any] = field(default_factory=dict)

    def run(self, out: Tensor, lse: Tensor | None = None) -> None:
        """Computes into `out` and `lse`. The caller must have checked that they are writable."""
        ascend_options: dict[str, Any] = {
            name: borrow(value, name) if isinstance(value, Tensor) else value
            for name, value in self.ascend_options.items()
        }
        _native.ascend_attention(
            borrow_operand(self.q, "q"),
            borrow_operand(self.k, "k"),
            borrow_operand(self.v, "v"),
            layout="thd" if data_of(self.q).ndim == 3 else "bshd",
            options=borrow_options(self.q, **self.options),
            mask=None if self.mask is None else borrow_mask(self.mask),
            out=out,
            lse=lse,
            **ascend_options,
        )
