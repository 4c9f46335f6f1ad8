"""Counts what a block mask leaves visible. A plan's items do not say: they span hidden blocks."""

from typing import Any

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]

# The most elements in a temporary array. Longer work is done in pieces.
_MOST_ELEMENTS = 1 << 18
# More tokens than any sequence has, but few enough for sums and products to fit in 64 bits.
_UNBOUNDED = 1 << 31


class KeptBlocks:
    """The blocks of a checked problem, which is the `problem` of `Plan.to_dict`."""

    def __init__(self, problem: dict[str, Any], blocks: npt.NDArray[np.bool_]) -> None:
        self._mask = problem["mask"]
        self.q_heads: int = problem["q_heads"]
        self.group: int = self.q_heads // problem["kv_heads"]
        # The queries and the keys of each sequence.
        self.lengths: list[tuple[int, int]] = [
            (queries, problem["shared_prefix_len"] + keys)
            for queries, keys in zip(problem["q_lens"], problem["kv_lens"], strict=True)
        ]
        self.block_queries, self.block_keys = (
            min(size, _UNBOUNDED) for size in self._mask["block_size"]
        )
        blocks = blocks.reshape((1,) * (4 - blocks.ndim) + blocks.shape)
        self.given_grid: tuple[int, ...] = blocks.shape[2:]
        # The rows and columns of blocks that the longest sequences reach. The array may have more.
        self.grid = self._grid_over(*np.max([(0, 0), *self.lengths], axis=0).tolist())
        self._blocks = np.broadcast_to(
            blocks[:, :, : self.grid[0], : self.grid[1]],
            (len(self.lengths), blocks.shape[1], *self.grid),
        )
        self._heads_each: int = self.q_heads // blocks.shape[1]  # Query heads that share blocks.

    @property
    def differ_within_groups(self) -> bool:
        """Whether the query heads of a KV head have blocks of their own."""
        return self._heads_each < self.group

    @property
    def has_band(self) -> bool:
        """Whether the queries of one row of blocks may see different keys."""
        return self._mask["left"] is not None or self._mask["right"] is not None

    def visible_pairs(self) -> int:
        """Counts the pairs of a query and a key that the whole mask allows, over all heads."""
        pairs = 0
        for sequence, (queries, keys) in enumerate(self.lengths):
            for first in range(0, queries, _MOST_ELEMENTS):
                some = np.arange(first, min(first + _MOST_ELEMENTS, queries))
                counts = self.keys_before(sequence, range(self.q_heads), some, np.array([keys]))
                pairs += int(counts.sum())
        return pairs * self._heads_each

    def keys_before(
        self, sequence: int, heads: range, queries: Integers, edges: Integers
    ) -> Integers:
        """Counts the keys before each edge that each query sees, as [queries, edges].

        The counts are summed over the distinct blocks of these query heads. The queries ascend.
        """
        counts = np.zeros((len(queries), len(edges)), np.int64)
        keys = self.lengths[sequence][1]
        if keys == 0:
            return counts
        blocks = self._blocks_of(sequence, heads)
        rows, row_index = np.unique(queries // self.block_queries, return_inverse=True)
        prefix, begin, end = self._window(sequence, queries[:, None])
        step = max(_MOST_ELEMENTS // (len(blocks) * self.grid[1]), 1)
        for first in range(0, len(rows), step):
            part = slice(*np.searchsorted(row_index, [first, first + step]))
            kept = blocks[:, rows[first : first + step]].sum(axis=0)
            ends = np.minimum(edges, prefix), edges.clip(begin[part], end[part]), begin[part]
            in_prefix, to_edge, to_window = self._kept_before(kept, row_index[part] - first, ends)
            counts[part] = in_prefix + to_edge - to_window
        return counts

    def tiles_in(self, item: dict[str, Any]) -> int:
        """Counts the tiles of an item that reach into a kept block."""
        first_row, end_row = item["rows"]
        if "row_step" in item:
            head = item["kv_heads"][0] * self.group + first_row % self.group
            heads = range(head, head + 1)
        else:
            heads = range(*(head * self.group for head in item["kv_heads"]))
        top, bottom = (row // self.group // self.block_queries for row in (first_row, end_row - 1))
        kept = self._blocks_of(item["sequence"], heads)[:, top : bottom + 1].any(axis=(0, 1))
        kept_before = np.concatenate([[0], kept.cumsum()])
        tiles = 0
        for begin, end in key_ranges(item):
            firsts = np.arange(begin, end, item["tile_keys"])
            lasts = np.minimum(firsts + item["tile_keys"], end) - 1
            left, right = firsts // self.block_keys, lasts // self.block_keys + 1
            tiles += int(np.count_nonzero(kept_before[right] > kept_before[left]))
        return tiles

    def _grid_over(self, queries: int, keys: int) -> tuple[int, int]:
        return -(-queries // self.block_queries), -(-keys // self.block_keys)

    def _blocks_of(self, sequence: int, heads: range) -> npt.NDArray[np.bool_]:
        """Returns the distinct blocks of some query heads, as [heads, rows, columns]."""
        return self._blocks[
            sequence, heads[0] // self._heads_each : heads[-1] // self._heads_each + 1
        ]

    def _kept_before(
        self, kept: Integers, rows: Integers, ends: tuple[Integers, ...]
    ) -> list[Integers]:
        """For each array of key positions, counts the kept keys before them in `kept[rows]`."""
        through = kept.cumsum(axis=1)
        counts = []
        for keys in ends:
            columns = np.minimum(keys // self.block_keys, self.grid[1] - 1)
            beyond = (columns + 1) * self.block_keys - keys
            place = rows[:, None], columns
            counts.append(through[place] * self.block_keys - kept[place] * beyond)
        return counts

    def _window(self, sequence: int, queries: Integers) -> tuple[int, Integers, Integers]:
        """Returns the end of the mask's prefix, and each query's range of keys after the prefix."""
        left, right, offset, prefix = (
            value[sequence] if isinstance(value := self._mask[name], list) else value
            for name in ("left", "right", "offset", "prefix")
        )
        q_len, kv_len = self.lengths[sequence]
        offset += kv_len - q_len if self._mask["align"] == "bottom_right" else 0
        prefix = min(prefix, kv_len)
        # The first query's window. Python's integers cannot overflow before they are clamped.
        first = -_UNBOUNDED if left is None else max(min(offset - left, kv_len), -_UNBOUNDED)
        last = kv_len if right is None else max(min(offset + right, kv_len), -_UNBOUNDED)
        begin = (queries + first).clip(prefix, kv_len)
        return prefix, begin, (queries + last + 1).clip(begin, kv_len)


def key_ranges(item: dict[str, Any]) -> list[tuple[int, int]]:
    """Returns an item's keys before and after those that it skips. Either range may be empty."""
    first, end = item["keys"]
    gap = item.get("skipped", (end, end))
    return [(first, gap[0]), (gap[1], end)]
