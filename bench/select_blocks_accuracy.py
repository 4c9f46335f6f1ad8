"""Measures `select_blocks` on a pretrained model, and prints a Markdown table.

It records q, k and v, after the rotary embedding, in every layer of SmolLM2-135M-Instruct on a
chapter of Python's language reference. Each layer's sparse attention is then compared with dense
causal attention on the same inputs, so errors do not build up from layer to layer. The
chapter comes with Python, so the figures depend on Python's version.

    .venv/bin/python bench/select_blocks_accuracy.py
"""

import argparse
import platform
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

import splitcore as sc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAPTER = "specialnames"
CAUSAL = sc.Mask.causal()
HEADINGS = (
    "`keep_mass`",
    "Density",
    "Attention kept",
    "Speed-up",
    "Choosing / dense",
    "Error, mean layer",
    "Error, worst layer",
)

# For one `keep_mass`, each measured quantity's value in each layer.
Figures = defaultdict[str, list[float]]


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = run()
    return result, time.perf_counter() - start


def measure_layer(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, size: int, results: dict[float, Figures]
) -> Any:
    """Adds one layer's figures to `results`, and returns its dense attention."""
    attend = partial(sc.attention, q, k, v, return_lse=True)
    select = partial(sc.select_blocks, q, k, size, mask=CAUSAL)

    def attend_sparsely(keep_mass: float) -> tuple[Any, Any, float, float]:
        blocks, choosing_seconds = timed(partial(select, keep_mass))
        mask = sc.Mask(right=0, blocks=blocks, block_size=size)
        state, seconds = timed(partial(attend, mask=mask))
        return blocks, state, choosing_seconds, seconds

    runs: dict[float | str, Callable[[], Any]]
    runs = {"dense": partial(timed, partial(attend, mask=CAUSAL))}
    runs |= {keep_mass: partial(attend_sparsely, keep_mass) for keep_mass in results}
    layer = len(next(iter(results.values()))["dense"])
    if layer == 0:  # Warms up the threads and the memory.
        for run in runs.values():
            run()
    # Odd layers run in reverse, so that no call always finds its inputs in the cache.
    outcomes = {name: runs[name]() for name in (reversed(runs) if layer % 2 else runs)}

    (dense, dense_lse), dense_seconds = outcomes["dense"]
    visible = select(keep_mass=1).sum()
    for keep_mass, figures in results.items():
        blocks, (sparse, sparse_lse), choosing_seconds, sparse_seconds = outcomes[keep_mass]
        figures["density"].append(float(blocks.sum() / visible))
        figures["kept"].append(float((sparse_lse - dense_lse).exp().mean()))
        figures["error"].append(float((sparse - dense).norm() / dense.norm()))
        figures["dense"].append(dense_seconds)
        figures["choosing"].append(choosing_seconds)
        figures["sparse"].append(sparse_seconds)
    return dense


def measure_model(tokens: int, size: int, masses: list[float]) -> dict[float, Figures]:
    results: dict[float, Figures] = {mass: defaultdict(list) for mass in masses}

    def attend(_module: Any, q: Any, k: Any, v: Any, _mask: Any, **_options: Any) -> Any:
        return measure_layer(q, k, v, size, results).transpose(1, 2), None

    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(
        topics[CHAPTER], verbose=False
    ).input_ids
    if not 0 < tokens <= len(ids):
        raise SystemExit(f"--tokens is {tokens}; expected 1 to the text's {len(ids)}")
    transformers.AttentionInterface.register("measuring", attend)
    model = transformers.AutoModel.from_pretrained(
        MODEL, attn_implementation="measuring", dtype=torch.float32
    )
    with torch.no_grad():
        model(torch.tensor([ids[:tokens]]), use_cache=False)
    return results


def table_row(keep_mass: float, figures: Figures) -> tuple[str, ...]:
    dense, choosing, sparse = (sum(figures[name]) for name in ("dense", "choosing", "sparse"))
    return (
        f"{keep_mass:g}",
        f"{np.mean(figures['density']):.1%}",
        f"{np.mean(figures['kept']):.1%}",
        f"{dense / (choosing + sparse):.2f}",
        f"{choosing / dense:.2%}",
        f"{np.mean(figures['error']):.1%}",
        f"{max(figures['error']):.1%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures select_blocks on a pretrained model.")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--keep-mass", type=float, nargs="+", default=[0.5, 0.8, 0.9, 0.95, 0.99])
    arguments = parser.parse_args()
    results = measure_model(arguments.tokens, arguments.block_size, arguments.keep_mass)

    dense_seconds = next(iter(results.values()))["dense"]
    print(
        f"{MODEL}, {len(dense_seconds)} layers, {arguments.tokens} tokens, float32, blocks of "
        f"{arguments.block_size}, {sc.get_num_threads()} threads, {sc.info()['isa']}. Dense causal "
        f"attention takes {np.mean(dense_seconds) * 1e3:.0f} ms a layer. The text is that of "
        f"Python {platform.python_version()}.\n"
    )
    rows = [table_row(keep_mass, figures) for keep_mass, figures in results.items()]
    for row in (HEADINGS, ["---"] * len(HEADINGS), *rows):
        print(f"| {' | '.join(row)} |")
    print(
        "\nDensity is the share of the causal mask's blocks that are kept. Attention kept is the "
        "share of the true softmax weights in them. The speed-up is over dense causal attention, "
        "and counts choosing and planning. The error is |sparse - dense| / |dense|, in the L2 norm."
    )


if __name__ == "__main__":
    main()
