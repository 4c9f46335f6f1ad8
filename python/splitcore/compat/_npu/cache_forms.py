"""Copies the two forms of cache that only Ascend has into forms that `attention` takes.

- An NZ pool is [pages, heads, pieces, slots, piece width]. A token's row is its pieces joined.
- Scales by position are [batch, heads, position in the sequence, width]. They are indexed by a
  token's position, even though its codes lie in a pool of pages or in a packed tensor.

Only the pages in use are copied, however large the pool is. Without pages, only the scales and
offsets are copied.
"""

from dataclasses import replace

import torch
from torch import Tensor

from splitcore._arrays import checked_tensor
from splitcore._quantized import data_of
from splitcore.compat._npu.kernel_call import Coded, KernelCall

MX_BLOCK = 32
_FACTORS = "a scale or offset of key or value"


def use_plain_forms(call: KernelCall) -> None:
    """If K or V has either form, replaces the call's caches and page table with plain copies."""
    if not any(_is_by_position(x) or data_of(x).ndim == 5 for x in (call.k, call.v)):
        return
    lens, table = call.options["kv_lens"], call.options["page_table"]
    if table is None:
        call.k, call.v = (_with_packed_scales(x, lens) for x in (call.k, call.v))
        return
    by_position = _is_by_position(call.k) or _is_by_position(call.v)
    pages = _PagesInUse(checked_tensor(table, "block_table"), lens, data_of(call.k), by_position)
    call.k, call.v = pages.copy(call.k, "key"), pages.copy(call.v, "value")
    call.options["page_table"] = pages.table
    if (rope := call.options["qk_extra"]) is not None:
        call.options["qk_extra"] = rope[0], pages.copy(rope[1], "key_rope")


def _is_by_position(cache: Tensor | Coded) -> bool:
    return isinstance(cache, Coded) and cache.by_position


def _in_use(lens: list[int], entries: int, tokens_each: int = 1) -> Tensor:
    """Returns [batch, entries], which is true where an entry holds any of its sequence's tokens."""
    first_tokens = torch.arange(entries, device="cpu") * tokens_each
    return first_tokens < torch.tensor(lens, dtype=torch.int64, device="cpu")[:, None]


def _with_packed_scales(cache: Tensor | Coded, lens: list[int]) -> Tensor | Coded:
    """Lays the scales and offsets of packed sequences end to end, as their codes are."""
    if not (isinstance(cache, Coded) and cache.by_position):
        return cache
    if cache.block_axis == "tokens":
        # MX blocks along the tokens restart with each sequence, which `attention` cannot express.
        # Each element gets a float scale instead.
        scale = cache.scale.view(torch.float8_e8m0fnu).float().repeat_interleave(MX_BLOCK, dim=2)
        cache = replace(cache, scale=scale, format="fp8_e4m3", block_axis="dim")

    def packed(factors: Tensor) -> Tensor:
        factors = checked_tensor(factors, _FACTORS)
        return factors.transpose(1, 2)[_in_use(lens, factors.shape[2])]

    offset = None if cache.offset is None else packed(cache.offset)
    return replace(cache, scale=packed(cache.scale), offset=offset, by_position=False)


class _PagesInUse:
    """The pages that hold a call's tokens.

    A page that several sequences use is copied once. With scales by position, which may differ
    between those sequences, it is copied once for each, in the order of the page table.
    """

    def __init__(self, table: Tensor, lens: list[int], pool: Tensor, by_position: bool) -> None:
        self._pool_pages, self._slots = len(pool), pool.shape[3 if pool.ndim == 5 else 1]
        self._in_use = _in_use(lens, table.shape[1], self._slots)
        for sequence, index in (self._in_use & ((table < 0) | (table >= len(pool)))).nonzero():
            raise ValueError(
                f"page_table[{sequence}, {index}] is {table[sequence, index]}; "
                f"expected one of the pool's {len(pool)} pages"
            )
        self._ids = table[self._in_use].long()
        copies = torch.arange(len(self._ids), device="cpu")
        if not by_position:
            self._ids, copies = self._ids.unique(return_inverse=True)
        # The page table of the copies.
        self.table = copies.new_zeros(table.shape).masked_scatter(self._in_use, copies)

    def copy(self, cache: Tensor | Coded, name: str) -> Tensor | Coded:
        """Returns a copy of the cache's pages in use, as [pages, slots, heads, width]."""
        if isinstance(cache, Coded):
            scale, offset = (
                None if factors is None else self._copy_factors(factors, cache.by_position)
                for factors in (cache.scale, cache.offset)
            )
            data = self.copy(cache.data, name)
            return replace(cache, data=data, scale=scale, offset=offset, by_position=False)
        if len(cache) != self._pool_pages:
            raise ValueError(f"{name} has {len(cache)} pages; expected key's {self._pool_pages}")
        pages = checked_tensor(cache, name)[self._ids]
        return pages.permute(0, 3, 1, 2, 4).flatten(3) if pages.ndim == 5 else pages

    def _copy_factors(self, factors: Tensor, by_position: bool) -> Tensor:
        """Returns the scales or offsets that go with the copied pages."""
        factors = checked_tensor(factors, _FACTORS)
        if not by_position:
            # With four axes, they have an entry for each page. Otherwise they apply to every page.
            return factors[self._ids] if factors.ndim == 4 else factors
        sequences, indices = self._in_use.nonzero(as_tuple=True)
        # The unused slots of a sequence's last page may lie past the last position.
        positions = indices[:, None] * self._slots + torch.arange(self._slots, device="cpu")
        return factors[sequences[:, None], :, positions.clamp(max=factors.shape[2] - 1)]
