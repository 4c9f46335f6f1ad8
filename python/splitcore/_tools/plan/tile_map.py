"""Places an attention plan's tiles in the picture.

The picture is a grid of cells, one for each KV head of each sequence. Within a cell, the head's
rows run down and its keys run across.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from splitcore._tools.plan.kept_blocks import key_ranges
from splitcore._tools.plan.report import Box, PlanPicture

HEADS_ACROSS = 8
MOST_CELL_ROWS = 64
# The most tiles that get a box each. More would be too small to see, so a box then shows a run.
_MOST_TILES = 6000
_CELL_WIDTH = 0.93
# The least height of a cell, as a fraction of the tallest, so that a single query can be seen.
_LEAST_HEIGHT = 0.15


class _Cell(NamedTuple):
    left: float
    top: float
    key_width: float
    row_height: float

    def box(self, core: int, rows: list[int], keys: tuple[int, int]) -> Box:
        left, right = (self.left + key * self.key_width for key in keys)
        top, bottom = (self.top + row * self.row_height for row in rows)
        return Box(core, left, top, right, bottom)


def picture_of_tiles(plan: dict[str, Any]) -> PlanPicture:
    problem = plan["problem"]
    heads, shared = problem["kv_heads"], problem["shared_prefix_len"]
    # (queries, keys) of each sequence. The cascade pass is drawn as one more sequence, "pooled".
    lengths: dict[int | str, tuple[int, int]] = {"pooled": (len(plan["pooled"]["queries"]), shared)}
    lengths |= enumerate(
        zip(problem["q_lens"], [shared + own for own in problem["kv_lens"]], strict=True)
    )
    lengths = {name: pair for name, pair in lengths.items() if pair[0] > 0}
    cells, picture = place_cells(
        lengths, heads, problem["q_heads"] // heads, min(heads, HEADS_ACROSS)
    )

    items = [
        (core, item, cell)
        for one_pass in (plan["pooled"], plan)
        for core, worker in enumerate(one_pass["workers"])
        for item in worker["items"]
        for head in range(*item["kv_heads"])
        if (cell := cells.get((item["sequence"] if one_pass is plan else "pooled", head)))
    ]
    by_tile = sum(item["tiles"] for _, item, _ in items) <= _MOST_TILES
    begun = set()
    for core, item, cell in items:
        boxes = [cell.box(core, item["rows"], keys) for keys in _key_runs(item, by_tile)]
        picture.boxes.extend(boxes)
        if item["split"]:
            if (block := (cell, item["rows"][0])) in begun:
                picture.cuts.append((boxes[0].left, boxes[0].top, boxes[0].bottom))
            begun.add(block)
    return picture


def place_cells(
    lengths: dict[int | str, tuple[int, int]], heads: int, group: int, across: int
) -> tuple[dict[tuple[int | str, int], _Cell], PlanPicture]:
    """Returns the cells that fit, by (sequence, KV head), and a picture that has no boxes yet."""
    all_cell_rows = len(lengths) * -(-heads // across)
    cell_rows = [
        (name, first_head)
        for name in list(lengths)[:MOST_CELL_ROWS]
        for first_head in range(0, min(heads, across * MOST_CELL_ROWS), across)
    ][:MOST_CELL_ROWS]
    most_queries, most_keys = (
        max([1, *(lengths[name][axis] for name, _ in cell_rows)]) for axis in (0, 1)
    )
    picture = PlanPicture(
        boxes=[],
        images=[],
        outlines=[],
        cuts=[],
        x_labels={head + _CELL_WIDTH / 2: str(head) for head in range(across)},
        y_labels={},
        x_caption=f"KV head{f' (modulo {across})' if heads > across else ''}: "
        f"query rows down, up to {most_keys} keys across; a black line is a cut",
        y_caption="sequence" + (" (not all fit)" if all_cell_rows > len(cell_rows) else ""),
    )
    cells = {}
    top = 0.0
    for name, first_head in cell_rows:
        queries, keys = lengths[name]
        height = max(queries / most_queries, _LEAST_HEIGHT)
        if first_head == 0:
            picture.y_labels[top + height / 2] = str(name)
        for head in range(first_head, min(first_head + across, heads)):
            cell = _Cell(head - first_head, top, _CELL_WIDTH / most_keys, height / queries / group)
            cells[name, head] = cell
            picture.outlines.append(cell.box(0, [0, queries * group], (0, keys)))
        top += height + 0.06
    return cells, picture


def _key_runs(item: dict[str, Any], by_tile: bool) -> Iterator[tuple[int, int]]:
    """Yields the keys of each of an item's boxes, leaving out the keys that the item skips."""
    for begin, stop in key_ranges(item):
        box_keys = item["tile_keys"] if by_tile else max(stop - begin, 1)
        yield from ((key, min(key + box_keys, stop)) for key in range(begin, stop, box_keys))
