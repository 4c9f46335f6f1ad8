"""Paints a plan that has a block mask: the visible keys, in the colour of the core that has them.

A mask can have millions of blocks, so each head of each sequence is a small image. A pixel covers a
whole number of blocks or a whole fraction of one, which keeps the blocks' edges sharp.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from splitcore._tools.plan.kept_blocks import Integers, KeptBlocks
from splitcore._tools.plan.report import HeadImage, PlanPicture, range_text
from splitcore._tools.plan.tile_map import HEADS_ACROSS, place_cells

# The room that the picture and the terminal have for all the heads, as (height, width).
_PICTURE_PIXELS = (480, 800)
_TERMINAL_CHARACTERS = (16, 54)
# The most queries that are looked at in one head. Up to this many, every row of blocks has one.
_MOST_SAMPLES = 2048


class BlockMap:
    """One plan's images. Query heads that share their KV head's blocks also share an image."""

    def __init__(self, plan: dict[str, Any], kept: KeptBlocks) -> None:
        self._kept = kept
        self._noun = "query head" if kept.differ_within_groups else "KV head"
        self._heads_each = 1 if kept.differ_within_groups else kept.group
        self._heads = kept.q_heads // self._heads_each
        self._lengths = {index: pair for index, pair in enumerate(kept.lengths) if pair[0] > 0}
        self._items = defaultdict(list)  # (core, item) pairs, by sequence and KV head.
        for core, worker in enumerate(plan["workers"]):
            for item in worker["items"]:
                for kv_head in range(*item["kv_heads"]):
                    self._items[item["sequence"], kv_head].append((core, item))

    def picture(self) -> PlanPicture:
        across = max(range(1, min(self._heads, HEADS_ACROSS) + 1), key=self._pixels_per_block)
        cells, picture = place_cells(dict(self._lengths.items()), self._heads, 1, across)
        height = max([1, *(outline.bottom for outline in picture.outlines)])
        picture.y_labels.clear()
        for ((sequence, head), cell), outline in zip(cells.items(), picture.outlines, strict=True):
            image = self._paint(
                int(sequence),
                head,
                int((outline.bottom - outline.top) / height * _PICTURE_PIXELS[0]),
                int((outline.right - outline.left) / across * _PICTURE_PIXELS[1]),
            )
            picture.images.append((cell.box(0, [0, image.queries], (0, image.keys)), image))
            if head % across == 0:
                heads = range_text([head, min(head + across, self._heads)])
                picture.y_labels[(outline.top + outline.bottom) / 2] = f"{sequence}: {heads}"
        most_keys = max([0, *(self._lengths[int(sequence)][1] for sequence, _ in cells)])
        return picture._replace(
            x_labels={},
            x_caption=f"each {self._noun}: queries down, up to {most_keys} keys across; "
            "hidden blocks are blank, and paler is sparser",
            y_caption=picture.y_caption.replace("sequence", f"sequence: {self._noun}s"),
        )

    def terminal_images(self) -> dict[str, HeadImage]:
        """Returns the first heads that fit in the terminal's map, by their captions."""
        lines, width = _TERMINAL_CHARACTERS
        height = min(max(self._kept.grid[0], 1), lines)
        heads = [
            (sequence, head)
            for sequence in list(self._lengths)[:lines]
            for head in range(min(self._heads, lines))
        ]
        return {
            f"seq {sequence}, {self._noun} {head}": self._paint(sequence, head, height, width)
            for sequence, head in heads[: lines // height]
        }

    def _pixels_per_block(self, across: int) -> float:
        """The shorter side of a block in the picture, with this many heads side by side."""
        down = len(self._lengths) * -(-self._heads // across)
        rows, columns = self._kept.grid
        return 1 / max(
            down * rows / _PICTURE_PIXELS[0], across * columns / _PICTURE_PIXELS[1], 1e-9
        )

    def _paint(self, sequence: int, head: int, height: int, width: int) -> HeadImage:
        """Returns one head's image, of at most this many pixels."""
        kept, q_head = self._kept, head * self._heads_each
        q_len, kv_len = self._lengths[sequence]
        row_edges = _pixel_edges(q_len, kept.block_queries, height)
        edges = _pixel_edges(kv_len, kept.block_keys, width)
        height, width = len(row_edges) - 1, len(edges) - 1
        # Each row of pixels is the mean of some evenly spaced queries.
        samples = max(min(row_edges[1] // kept.block_queries, _MOST_SAMPLES // height), 1)
        fractions = (np.arange(samples) + 0.5) / samples
        tops, heights = row_edges[:-1, None], np.diff(row_edges.clip(0, q_len))[:, None]
        queries = (tops + heights * fractions).astype(np.int64).ravel()

        seen = np.diff(kept.keys_before(sequence, range(q_head, q_head + 1), queries, edges))
        cores = np.full(seen.shape, -1, np.int16)
        rows = queries * kept.group + q_head % kept.group
        for core, item in self._items[sequence, q_head // kept.group]:
            if (item["rows"][0] - q_head) % item.get("row_step", 1) == 0:
                first, end = item["keys"]
                columns = slice(edges.searchsorted(first, "right") - 1, edges.searchsorted(end))
                cores[slice(*rows.searchsorted(item["rows"])), columns] = core
        cores[seen == 0] = -1
        return HeadImage(
            cores.reshape(height, samples, width).max(axis=1),
            seen.reshape(height, samples, width).mean(axis=1) / np.diff(edges.clip(0, kv_len)),
            int(row_edges[-1]),
            int(edges[-1]),
        )


def _pixel_edges(tokens: int, block: int, pixels: int) -> Integers:
    """Cuts an axis into at most this many pixels. The last may reach beyond the tokens."""
    block, pixels = max(min(block, tokens), 1), max(pixels, 1)
    blocks = -(-tokens // block)
    if blocks > pixels:
        step = block * -(-blocks // pixels)
        return np.arange(0, tokens + step, step)
    parts = min(pixels // max(blocks, 1), block)
    edges = np.arange(blocks * parts + 1) * block // parts
    return edges[: edges.searchsorted(tokens) + 1]
