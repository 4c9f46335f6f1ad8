"""Times the attention benchmarks against zentorch, and against any other installed peer.

zentorch works with only one version of PyTorch, so run this in an environment of its own.
docs/performance.md says how to make one.
"""

import argparse
from functools import partial

import torch
import zentorch  # noqa: F401  (defines torch.ops.zentorch)
from torch import Tensor

from splitcore._bench import peers, torch_peer
from splitcore._bench.attention_workloads import PEER_SHAPES, against, describe
from splitcore._bench.shapes import Qkv, Shape
from splitcore._bench.timing import Run
from splitcore._bench.workload import Workload
from splitcore._tools.bench import measure_and_print


def zentorch_sdpa(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    out: Tensor = torch.ops.zentorch.zentorch_sdpa(q, k, v, 0.0, is_causal, attn_mask=bias)[0]
    return out


def forms(shape: Shape) -> dict[str, torch_peer.Form]:
    """Returns zentorch's plain call if it can run the shape, and the form tuned as for PyTorch."""
    found: dict[str, torch_peer.Form] = {}
    needs_mask = shape.ragged or shape.draft or shape.left is not None
    if not needs_mask and shape.v_width == shape.width:
        found["zentorch"] = partial(zentorch_sdpa, is_causal=shape.causal)
    if (tuned := torch_peer.tuned(shape, zentorch_sdpa)) is not None:
        found["zentorch tuned"] = tuned
    return found


def peer_runs(alone: bool, shape: Shape, data: list[Qkv]) -> dict[str, Run]:
    others = {} if alone else peers.installed_runs(shape, data)
    return others | peers.on_tensors(shape, data, forms(shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="benchmarks (default: all)")
    parser.add_argument("--alone", action="store_true", help="time no peer but zentorch")
    parser.add_argument("--rounds", type=int, default=5, help="rounds of timing (default: 5)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; expected at least 1")
    workloads = []
    for name in arguments.names or PEER_SHAPES:
        if name not in PEER_SHAPES:
            parser.error(
                f"there is no benchmark {name!r}; expected one of {', '.join(PEER_SHAPES)}"
            )
        shape = PEER_SHAPES[name]
        prepare = partial(against, partial(peer_runs, arguments.alone), shape)
        workloads.append(Workload(name, describe(shape), prepare))
    measure_and_print(workloads, arguments.rounds, arguments.json)


if __name__ == "__main__":
    main()
