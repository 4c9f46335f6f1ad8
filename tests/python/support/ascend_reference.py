"""Ascend's attention planner, one tile at a time. It shares no code with the library."""

import json
from collections import Counter

import numpy as np

from repository import DATA

INF = 2**31 - 1


def load_cases(name):
    lines = (DATA / f"{name}_cases.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def lengths(fields, name):
    lens = fields[f"{name}_lens"] or [fields[f"{name}_len"]]
    if len(lens) == 1:
        return lens * fields["batch"]
    return np.diff([0, *lens]).tolist() if fields[f"{name}_cumulative"] else lens


def window(fields, q, k):
    """How far back and ahead of its own index a query sees."""
    pre, following = fields["pre_tokens"], fields["next_tokens"]
    return {
        0: (pre, following),
        1: (INF, INF),
        2: (INF, 0),
        3: (INF, k - q),
        4: (pre - (k - q), following + k - q),
        9: (INF, k - q),
    }[fields["sparse_mode"] if fields["has_mask"] else 1]


def units_of(fields):
    """The row blocks of each of Ascend's units. A unit is one KV head of one sequence.

    Each row block is (rows, first key block, the cost of each tile).
    """
    group, height, width = fields["group_size"], fields["tile_rows"], fields["tile_keys"]
    units = []
    for q, own in zip(lengths(fields, "q"), lengths(fields, "kv"), strict=True):
        k = own + fields["prefix_len"]
        back, ahead = window(fields, q, k)
        blocks = []
        for first in range(0, q * group, height):
            last = min(first + height, q * group) - 1
            if fields["row_order"] == "token_major":
                a, z = first // group, last // group
            else:
                a, z = (first % q, last % q) if first // q == last // q else (0, q - 1)
            low, high, rows = a - back, z + ahead, last - first + 1
            keys = range(0)
            if k > 0 and low < k and high >= max(low, 0):
                keys = range(max(low, 0) // width, min(high, k - 1) // width + 1)
            costs = [6 * -(-rows // 16) + 10 * -(-min(width, k - j * width) // 64) for j in keys]
            blocks.append((rows, keys.start, costs))
        units += [blocks or [(0, 0, [])]] * fields["kv_heads"]
    return units


class Core:
    def __init__(self, budget):
        self.budget, self.load, self.blocks = budget, 0, []

    def fits(self, run):
        return self.load + sum(run) <= self.budget + (run[-1] // 2 if run else 0)


def trial(units, count):
    """Divides the tiles among `count` cores. Returns each core's end, load and row blocks."""
    unit = block = step = 0
    left = sum(sum(costs) for blocks in units for _, _, costs in blocks)
    cores = []

    def take(core, run, in_block):
        core.load += sum(run)
        core.blocks += [(unit, in_block)] if run else []

    while left:
        core = Core(left // (count - len(cores)))
        while unit < len(units):
            runs = [units[unit][block][2][step:]] + [c for _, _, c in units[unit][block + 1 :]]
            if any(runs) and not core.fits([cost for run in runs for cost in run]):
                break
            for index, run in enumerate(runs):
                take(core, run, block + index)
            unit, block, step = unit + 1, 0, 0
        while unit < len(units) and core.fits(run := units[unit][block][2][step:]):
            take(core, run, block)
            block = next(b for b in range(block + 1, len(units[unit])) if units[unit][b][2])
            step = 0
        costs = units[unit][block][2] if unit < len(units) else []
        while step < len(costs) and (core.fits([costs[step]]) or not core.blocks):
            take(core, [costs[step]], block)
            step += 1
        if costs and step == len(costs):
            block, step = block + 1, 0
            if block == len(units[unit]):
                unit, block = unit + 1, 0
        core.end = [unit, block, units[unit][block][1] + step if unit < len(units) else 0]
        cores.append(core)
        left -= core.load
    return cores


def reducer_ends(records, most):
    items = [([i, j], record[2]) for i, record in enumerate(records) for j in range(record[3])]
    if not items:
        return []
    count, left = min(len(items), most), sum(weight for _, weight in items)
    ends, held, previous = [], 0, [0, 0]
    for item, weight in items:
        if weight > 2 * (left / (count - len(ends)) - held):
            ends.append(previous)
            left, held = left - held, 0
        held, previous = held + weight, item
    return [*ends, previous]


def plan(fields):
    units = units_of(fields)
    tiles = sum(len(costs) for blocks in units for _, _, costs in blocks)
    top = min(fields["cores"], tiles)
    bottom = min(top, int(np.sqrt(np.float32(tiles) + np.float32(0.25)) + np.float32(0.5)))
    trials = [trial(units, count) for count in range(bottom, top + 1)]
    cores = min(trials, key=lambda cores: max((core.load for core in cores), default=0))
    parts, first_parts, records = Counter(), [], []
    for core in cores:
        first_parts.append(parts[core.blocks[0]])
        parts.update(set(core.blocks))
    for (unit, block), count in sorted(parts.items()):
        if count > 1:
            slices, last = divmod(units[unit][block][0] - 1, fields["reduce_rows"])
            records.append([unit, block, count, slices + 1, last + 1])
    return {
        "used_cores": max(len(cores), 1),
        "max_cost": max((core.load for core in cores), default=0),
        "core_ends": [core.end for core in cores] or [[len(units), 0, 0]],
        "first_part_index": first_parts or [0],
        "reductions": records,
        "max_parts": max((record[2] for record in records), default=0),
        "reducer_ends": reducer_ends(records, len(cores) * fields["reducers_per_core"]),
    }


def random_fields(rng):
    """Arguments of `ascend.plan` for a small problem, often with empty rows or sequences."""

    def between(low, high):
        return int(rng.integers(low, high + 1))

    def pick(*choices):
        return choices[between(0, len(choices) - 1)]

    batch = between(1, 4)
    return {
        "cores": between(1, 24),
        "reducers_per_core": between(1, 3),
        "batch": batch,
        "kv_heads": between(1, 2),
        "group_size": pick(1, 2, 3, 7),
        "q_lens": [pick(0, 1, between(1, 8), between(1, 90)) for _ in range(batch)],
        "kv_lens": [pick(0, between(1, 40), between(1, 400)) for _ in range(batch)],
        "q_cumulative": False,
        "kv_cumulative": False,
        "prefix_len": pick(0, 0, between(1, 70)),
        "row_order": pick("token_major", "head_major"),
        "has_mask": between(0, 9) > 0,
        "sparse_mode": pick(0, 0, 1, 2, 3, 4, 4, 9),
        "pre_tokens": pick(INF, between(-30, 80)),
        "next_tokens": pick(0, between(-60, 40)),
        "tile_rows": pick(5, 16, 40, 600),
        "tile_keys": pick(17, 64, 200),
        "reduce_rows": pick(1, 8, 16),
    }
