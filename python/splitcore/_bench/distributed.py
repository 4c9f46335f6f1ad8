"""Time several ranks of one thread each against one process with as many threads, on one machine.

torchrun --nproc-per-node 2 -m splitcore._bench.distributed
"""

import argparse
import mmap
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import get_args

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

import splitcore as sc
from splitcore import distributed as scd
from splitcore._bench.shapes import Qkv, Shape
from splitcore._bench.timing import Run, Timing, time_interleaved
from splitcore._distributed.placement import Order

_ALONE = "one process"
_STOP = -1


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens",
        type=int,
        default=16384,
        help="tokens of prefill; decode has 4 times as many keys (default: 16384)",
    )
    parser.add_argument("--rounds", type=int, default=5, help="rounds of timing (default: 5)")
    parser.add_argument(
        "--order",
        choices=get_args(Order),
        default="zigzag",
        help="how the sequence is sharded for ring and Ulysses (default: zigzag)",
    )
    arguments = parser.parse_args(argv)
    tokens, rounds, order = arguments.tokens, arguments.rounds, arguments.order
    if min(tokens, rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    dist.init_process_group("gloo")
    sc.set_num_threads(1)

    prefill = Shape([tokens], [tokens], 8, 2, 64, causal=True)
    data = prefill.make_data()[0]
    shares = [scd.shard(x, 2, order=order) for x in data]
    ring, ulysses = (
        partial(method, *shares, order=order, **prefill.options())
        for method in (scd.ring_attention, scd.ulysses_attention)
    )
    # Measure memory first. Later, the ring could reuse freed memory, which would hide its growth.
    memory = torch.tensor(_peak_growth_bytes(ring) / max(1, sum(x.nbytes for x in shares)))
    dist.all_reduce(memory, dist.ReduceOp.MAX)
    runs: dict[str, Run] = {"ring": ring, "Ulysses": ulysses}
    for name, run in runs.items():
        prefill.check(name, data, scd.gather(run(), 2, order=order))
    prefill_times = _race(prefill, data, runs, rounds)

    decode = Shape([1], [4 * tokens], 32, 8, 128, "bfloat16")
    q, k, v = data = decode.make_data()[0]
    run = partial(scd.sharded_decode, q, scd.shard(k, 2), scd.shard(v, 2))
    decode.check("sharded decode", data, run())
    decode_times = _race(decode, data, {"sharded decode": run}, rounds)

    if dist.get_rank() == 0:
        console = Console()
        console.print(_table(f"{tokens} causal tokens", prefill_times))
        console.print(_table(f"decode over {4 * tokens} keys", decode_times))
        console.print(f"The ring's extra memory is {memory:.2f} times a rank's share of Q, K and V")
    dist.destroy_process_group()


def _race(shape: Shape, data: Qkv, runs: dict[str, Run], rounds: int) -> dict[str, Timing]:
    """Times the collective runs against one process. Only rank 0 returns timings.

    Rank 0 broadcasts the index of each run, and times it until all ranks have finished. Between
    runs, the other ranks wait for the next broadcast.
    """
    collective = list(runs.values())

    def follow(index: int = _STOP) -> bool:
        message = torch.tensor(index)
        dist.broadcast(message, 0)
        if message != _STOP:
            collective[message]()
            dist.barrier()
        return bool(message != _STOP)

    def alone() -> object:
        sc.set_num_threads(dist.get_world_size())
        result = sc.attention(*data, **shape.options())
        sc.set_num_threads(1)
        return result

    if dist.get_rank() != 0:
        while follow():
            pass
        return {}
    shape.check(_ALONE, data, alone())
    together = {name: partial(follow, index) for index, name in enumerate(runs)}
    timings = time_interleaved({_ALONE: alone, **together}, rounds)
    follow(_STOP)
    return timings


def _peak_growth_bytes(run: Callable[[], object]) -> int:
    """Returns how far resident memory rises during the run, sampled every millisecond."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    samples, finished = [resident()], threading.Event()

    def sample() -> None:
        while not finished.wait(0.001):
            samples.append(resident())

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    run()
    finished.set()
    sampler.join()
    return max(samples) - samples[0]


def _table(title: str, timings: dict[str, Timing]) -> Table:
    table = Table(title, "ms: minimum (median)", "ratio", box=None)
    for name, timing in timings.items():
        times = f"{timing.minimum * 1e3:.4g} ({timing.median * 1e3:.4g})"
        ratio = f"{timings[_ALONE].minimum / timing.minimum:.2f}"
        table.add_row(name, times, *([] if name == _ALONE else [ratio]))
    return table


if __name__ == "__main__":
    main()
