"""Continuous batching over a paged cache, with every result checked against plain attention.

Random numbers stand in for a model's projections. A request joins the batch when there are free
pages for all of its tokens, and its prompt is prefilled in chunks. Each step makes one plan, which
serves every layer.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

import splitcore as sc

LAYERS, HEADS, KV_HEADS, WIDTH = 3, 8, 2, 64
PAGES, PAGE_SIZE, CHUNK = 64, 16, 128

rng = np.random.default_rng(0)


@dataclass
class Request:
    prompt: int  # The number of tokens in the prompt.
    reply: int  # The number of tokens to generate.
    done: int = 0  # The number of tokens already in the cache.
    pages: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.total = self.prompt + self.reply
        self.page_count = -(-self.total // PAGE_SIZE)
        self.q = rng.standard_normal((LAYERS, self.total, HEADS, WIDTH), np.float32)
        self.k, self.v = rng.standard_normal((2, LAYERS, self.total, KV_HEADS, WIDTH), np.float32)

    def next_tokens(self) -> slice:
        """Returns this step's positions: a chunk of the prompt, or one token of the reply."""
        return slice(self.done, self.done + max(1, min(CHUNK, self.prompt - self.done)))

    def plain_attention(self, layer: int) -> Any:
        new = self.next_tokens()
        k, v = (x[layer, : new.stop].repeat(HEADS // KV_HEADS, 1) for x in (self.k, self.v))
        scores = np.einsum("qhd,khd->hqk", self.q[layer, new], k, dtype=np.float64) / WIDTH**0.5
        weights = np.exp(scores) * np.tri(new.stop)[new]
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def step(batch: list[Request], k_pools: Any, v_pools: Any) -> float:
    """Advances every request by one step, and returns the largest error."""
    new = [request.next_tokens() for request in batch]
    starts, kv_lens = [tokens.start for tokens in new], [tokens.stop for tokens in new]
    q_lens = np.subtract(kv_lens, starts)
    table = np.full((len(batch), PAGES), -1, np.int32)
    for row, request in zip(table, batch, strict=True):
        row[: request.page_count] = request.pages
    plan = sc.plan(
        q_lens=q_lens,
        kv_lens=kv_lens,
        q_heads=HEADS,
        kv_heads=KV_HEADS,
        head_dim=WIDTH,
        mask=sc.Mask.causal(),
    )

    error = 0.0
    for layer, (k_pool, v_pool) in enumerate(zip(k_pools, v_pools, strict=True)):
        q, k, v = (
            np.concatenate(
                [getattr(request, name)[layer, request.next_tokens()] for request in batch]
            )
            for name in "qkv"
        )
        sc.write_kv(
            k_pool, v_pool, k, v, starts=starts, lens=q_lens, page_table=table, layout="thd"
        )
        out = plan.run(q, k_pool, v_pool, page_table=table, layout="thd")
        expected = np.concatenate([request.plain_attention(layer) for request in batch])
        error = np.maximum(error, abs(out - expected).max())
    for request, length in zip(batch, kv_lens, strict=True):
        request.done = length
    return float(error)


def main() -> None:
    k_pools, v_pools = np.zeros((2, LAYERS, PAGES, PAGE_SIZE, KV_HEADS, WIDTH), np.float32)
    free = list(range(PAGES))
    waiting = [Request(int(rng.integers(5, 400)), int(rng.integers(5, 30))) for _ in range(12)]
    running: list[Request] = []
    errors = []
    while waiting or running:
        while waiting and waiting[0].page_count <= len(free):
            request = waiting.pop(0)
            request.pages = [free.pop() for _ in range(request.page_count)]
            running.append(request)
        errors.append(step(running, k_pools, v_pools))
        free += [page for r in running if r.done == r.total for page in r.pages]
        running = [request for request in running if request.done < request.total]
    print(f"Served 12 requests in {len(errors)} steps; the largest error is {np.max(errors):.1e}")
    if not np.max(errors) < 1e-5:
        raise SystemExit("The results differ from plain attention")


if __name__ == "__main__":
    main()
