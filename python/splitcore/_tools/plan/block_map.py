"""Paints a plan that has a block mask: the visible keys, in the colour of the core that has them.

A mask can have millions of blocks, so each head of each sequence is a small image. A pixel covers a
whole number of blocks or a whole fraction of one, which keeps the blocks' edges sharp.
"""

from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np

from splitcore._tools.plan.kept_blocks import Integers, KeptBlocks
from splitcore._tools.plan.report import HeadImage, PlanPicture, range_text
from splitcore._tools.plan.tile_map import HEADS_ACROSS, MOST_CELL_ROWS, place_cells

# The room that the picture and the terminal have for all the heads, as (height, width).
_PICTURE_PIXELS = (480, 800)
_TERMINAL_CHARACTERS = (16, 54)
# The most queries that are looked at in one head. Up to this many, every row of blocks has one.
_MOST_SAMPLES = 2048
# The queries that are looked at in a row of pixels under a band, whose edge moves with each query.
_BAND_SAMPLES = 16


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
        across = max(range(1, min(self._heads, HEADS_ACROSS) + 1), key=self._layout_merit)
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
                end = min(head + across, self._heads)
                heads = f"heads {range_text([head, end])}" if end > head + 1 else f"head {head}"
                picture.y_labels[(outline.top + outline.bottom) / 2] = self._label(sequence, heads)
        most_keys = max([0, *(self._lengths[int(sequence)][1] for sequence, _ in cells)])
        return picture._replace(
            x_labels={},
            x_caption=f"each {self._noun}: queries down, up to {most_keys} keys across",
            y_caption=picture.y_caption.replace("sequence", f"{self._noun}s"),
        )

    def terminal_images(self) -> dict[str, HeadImage]:
        """Returns the first heads that fit in the terminal's map, by their captions.

        A head wants a line for each row of blocks, or for each query under a band. One that wants
        more lines than are left is squeezed, unless fewer than half of the map's lines are left.
        """
        lines, width = _TERMINAL_CHARACTERS
        queries_per_line = 1 if self._kept.has_band else self._kept.block_queries
        images, left = {}, lines
        for sequence, head in product(self._lengths, range(self._heads)):
            wanted = -(-self._lengths[sequence][0] // queries_per_line)
            if left < min(wanted, lines // 2):
                break
            image = self._paint(sequence, head, min(wanted, left), width)
            images[self._label(sequence, f"{self._noun} {head}")] = image
            left -= len(image.cores)
        return images

    def _label(self, sequence: int | str, heads: str) -> str:
        return heads if len(self._kept.lengths) == 1 else f"seq {sequence}, {heads}"

    def _layout_merit(self, across: int) -> tuple[float, float]:
        """Ranks a picture with this many heads side by side.

        The fewest rows of heads should be left out, and then a block should be the least thin.
        """
        down = len(self._lengths) * -(-self._heads // across)
        rows, columns = self._kept.grid
        blocks_per_pixel = max(
            down * rows / _PICTURE_PIXELS[0], across * columns / _PICTURE_PIXELS[1]
        )
        return min(MOST_CELL_ROWS - down, 0), -blocks_per_pixel

    def _paint(self, sequence: int, head: int, height: int, width: int) -> HeadImage:
        """Returns one head's image, of at most this many pixels."""
        kept, q_head = self._kept, head * self._heads_each
        q_len, kv_len = self._lengths[sequence]
        row_edges = _pixel_edges(q_len, kept.block_queries, height)
        edges = _pixel_edges(kv_len, kept.block_keys, width)
        height, width = len(row_edges) - 1, len(edges) - 1
        # Each row of pixels is cut into even strips, and is the mean of one query from each. That
        # query is random, because a fixed stride could keep meeting the same core or pattern.
        rng = np.random.default_rng([sequence, head])
        samples = self._samples_per_pixel(int(row_edges[1]), height)
        fractions = (np.arange(samples) + rng.random((height, samples))) / samples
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

        # A pixel shows the core of one sample, drawn in proportion to the samples' visible keys.
        totals = seen.reshape(height, samples, width).cumsum(axis=1)
        drawn = (totals > rng.random((height, 1, 1)) * totals[:, -1:]).argmax(axis=1)
        return HeadImage(
            np.take_along_axis(cores, drawn + samples * np.arange(height)[:, None], axis=0),
            totals[:, -1] / samples / np.diff(edges.clip(0, kv_len)),
            int(row_edges[-1]),
            int(edges[-1]),
        )

    def _samples_per_pixel(self, queries: int, height: int) -> int:
        """How many of a pixel's queries to look at: equally many in each of its rows of blocks."""
        most = max(_MOST_SAMPLES // height, 1)
        rows = min(max(queries // self._kept.block_queries, 1), most)
        wanted = min(_BAND_SAMPLES, most, queries) if self._kept.has_band else 1
        return rows * max(wanted // rows, 1)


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
