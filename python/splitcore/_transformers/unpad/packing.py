"""Moves tensors between a padded batch and the packed one, and builds the packed batch's mask."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from splitcore._mask import Mask
from splitcore._transformers.kernel_masks import KernelMask
from splitcore._transformers.lazy import defer
from splitcore._transformers.lazy_mask import LazyMask
from splitcore._transformers.pattern import Geometry, Pattern


class Packing:
    """Which tokens of a padded batch are packed: the real ones, and the first of every row.

    The pooler and most heads read a row's first token, even if it is padding. Such a token is
    packed as a query, and hidden as a key, so its result is that of the stock model.

    `real` is boolean [batch, tokens], and false at padding.
    """

    def __init__(self, real: Tensor) -> None:
        packed = real.clone()
        packed[:, 0] = True
        self._shape = real.shape
        self._rows, self._columns = packed.nonzero(as_tuple=True)
        self._is_key = self.pack(real)
        self._q_lens: list[int] = []
        self._kv_lens: list[int] = []
        for queries, keys in zip(packed.sum(1).tolist(), real.sum(1).tolist(), strict=True):
            if queries > keys:  # A sequence with no queries takes the first key, which hides it.
                self._q_lens.append(0)
                self._kv_lens.append(1)
            self._q_lens.append(queries)
            self._kv_lens.append(keys)

    def pack(self, padded: Tensor) -> Tensor:
        """Turns [batch, tokens, ...] into [1, packed tokens, ...]."""
        return padded[self._rows, self._columns][None]

    def unpack(self, packed: Tensor) -> Tensor:
        """Turns [1, packed tokens, width] into [batch, tokens, width], with zeros elsewhere."""
        padded = packed.new_zeros(*self._shape, packed.shape[2])
        padded[self._rows, self._columns] = packed[0]
        return padded

    def mask(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        """Returns a lazy mask in which a token sees the real tokens of its own row.

        With `window`, it sees only that many on each side. They are counted in the packed batch, so
        all padding must then be on the right.
        """
        tokens, device = len(self._rows), self._rows.device
        band = {} if window is None else {"left": window, "right": window}
        geometry = Geometry(1, tokens, tokens, **band).as_tensor()
        pattern = Pattern(geometry, used=self._is_key, documents=self._rows[None])
        keywords = {"layout": "thd", "q_lens": self._q_lens, "kv_lens": self._kv_lens}
        compact = KernelMask({**keywords, "mask": Mask(window, window)}, pattern=pattern)
        shape = 1, 1, tokens, tokens
        make_dense = partial(pattern.additive, shape, dtype, device)
        return defer(make_dense, compact, shape, dtype, device, _PackedMask)


class _PackedMask(LazyMask):
    """A lazy mask that stays lazy when it is detached, as reentrant checkpointing does to it.

    Its dense form grows with the square of the whole batch's tokens.
    """

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default and (mask := args[0]).dense is None:
            return defer(mask.make_dense, mask.compact, mask.shape, mask.dtype, mask.device, cls)
        return super().__torch_dispatch__(func, types, args, kwargs)
