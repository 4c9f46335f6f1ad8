"""Prefills a long prompt and decodes its reply, on ranks that each hold only their own tokens.

    torchrun --nproc-per-node 2 examples/long_context.py

A small attention layer with random weights stands in for a model. The prompt is prefilled with ring
attention, each rank keeps its K and V as a cache, and the reply is decoded over those caches. At
the end, rank 0 runs everything again by itself, and compares the results.
"""

import argparse
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import splitcore as sc
from splitcore import distributed as scd

VOCABULARY, HEADS, KV_HEADS, WIDTH = 1000, 8, 2, 64


class Layer:
    def __init__(self) -> None:
        self.table = torch.randn(VOCABULARY, HEADS + 2 * KV_HEADS, WIDTH)
        self.frequencies = 1e4 ** -torch.linspace(0, 1, WIDTH)

    def project(self, ids: torch.Tensor, positions: torch.Tensor) -> list[torch.Tensor]:
        """Returns q, k and v as [1, heads, tokens, width], from each token's id and position."""
        x = self.table[ids] + torch.sin(positions[:, None, None] * self.frequencies)
        return list(x.transpose(0, 1)[None].split([HEADS, KV_HEADS, KV_HEADS], 1))


def main() -> None:
    parser = argparse.ArgumentParser(description="A long prompt and its reply, on several ranks")
    parser.add_argument("--prompt-tokens", type=int, default=16384)
    parser.add_argument("--new-tokens", type=int, default=16)
    arguments = parser.parse_args()
    prompt, total = arguments.prompt_tokens, arguments.prompt_tokens + arguments.new_tokens

    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # Every rank makes the same weights and ids.
    layer, ids, positions = Layer(), torch.randint(VOCABULARY, [total]), torch.arange(total)

    start = time.perf_counter()
    own = scd.shard(positions[:prompt], 0, order="zigzag")  # This order evens out causal work.
    q, k, v = layer.project(ids[own], own)
    share = scd.ring_attention(q, k, v, mask=sc.Mask.causal(), order="zigzag")
    outs = [scd.gather(share, 2, order="zigzag")]
    prefilled = time.perf_counter()

    length, room = len(own), torch.empty(1, KV_HEADS, total - prompt, WIDTH)
    k_cache, v_cache = torch.cat([k, room], 2), torch.cat([v, room], 2)
    for position in range(prompt, total):
        new = positions[position : position + 1]
        q, k, v = layer.project(ids[new], new)
        if position % ranks == rank:  # The ranks take turns to keep a new token.
            sc.write_kv(k_cache, v_cache, k, v, starts=[length])
            length += 1
        outs.append(scd.sharded_decode(q, k_cache, v_cache, kv_lens=[length]))
    decoded = time.perf_counter()
    dist.destroy_process_group()

    if rank == 0:
        print(f"{ranks} ranks took {prefilled - start:.2f} s for {prompt} prompt tokens", end=" ")
        print(f"and {decoded - prefilled:.3f} s for {total - prompt} new ones")
        expected = sc.attention(*layer.project(ids, positions), mask=sc.Mask.causal())
        difference = (torch.cat(outs, 2) - expected).abs().max()
        print(f"The largest difference from one process is {difference:.1e}")
        if not difference < 1e-4:
            raise SystemExit("The results differ")


if __name__ == "__main__":
    main()
