"""Ascend's formulas in float64, one sequence at a time, and its ways to store sequences."""

import itertools
from dataclasses import dataclass

import einops
import torch

INF = 2**31 - 1
AXES = {
    "BSH": "b s (n d)",
    "SBH": "s b (n d)",
    "BSND": "b s n d",
    "BNSD": "b n s d",
    "NBSD": "n b s d",
    "TND": "s n d",
    "NTD": "n s d",
}


def triangle(dtype=torch.bool):
    return (torch.arange(2048) > torch.arange(2048)[:, None]).to(dtype)


TRIANGLE = triangle()


def totals(lens):
    return list(itertools.accumulate(lens))


def kept(mode, q, k, pre=INF, next=INF, prefix=0):
    """Booleans [q, k], true for the pairs that the sparse mode keeps, before any full mask."""
    i, j, d = torch.arange(q)[:, None], torch.arange(k), k - q
    return {
        0: (i - pre <= j) & (j <= i + next),
        1: torch.ones(q, k, dtype=torch.bool),
        2: j <= i,
        3: j <= i + d,
        4: (i + d - pre <= j) & (j <= i + d + next),
        5: (j <= i + d) | (j < prefix),
        6: (j <= i + d) | (j < prefix),
    }[mode]


@dataclass
class Rows:
    """`out` is [q, N, D], and the statistics are [q, N]."""

    out: torch.Tensor
    max: torch.Tensor
    sum: torch.Tensor

    @property
    def lse(self):
        return torch.where(self.sum == 0, torch.inf, self.max + self.sum.log())


def attend(q, k, v, keep=None, scale=1.0, before=0.0, after=0.0, sink=None, round_weights=None):
    """q, k and v are [tokens, heads, D]. `keep` and the biases broadcast to [N, q, k]."""
    q = q.double()
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = scale * (torch.einsum("ind,jnd->nij", q, k) + before) + after
    if keep is not None:
        scores = scores.masked_fill(~keep, -torch.inf)
    sink = torch.full(q.shape[1:2], -torch.inf) if sink is None else sink
    scores = torch.cat([scores, sink.double()[:, None, None].expand(-1, len(q), 1)], -1)
    top = scores.amax(-1, keepdim=True)
    weights = torch.where(scores == -torch.inf, 0, (scores - top).exp())
    total = weights.sum(-1, keepdim=True)
    weights = weights if round_weights is None else round_weights(weights)
    out = torch.einsum("nij,jnd->ind", (weights / total.clamp(min=1))[..., :-1], v)
    return Rows(out, top[..., 0].T, total[..., 0].T)


def random(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def sequences(lens, heads, width, dtype=torch.float16):
    if dtype == torch.int8:
        return [torch.randint(-128, 128, (length, heads, width), dtype=dtype) for length in lens]
    return [random(length, heads, width, dtype=dtype) for length in lens]


def _unused(like, *shape):
    """Filler for slots that no call may read: NaN, or 99 for integers."""
    return like.new_full(shape, torch.nan if like.is_floating_point() else 99)


def store(parts, layout, size=None, starts=None):
    if "T" in layout:
        return einops.rearrange(torch.cat(parts), f"s n d -> {AXES[layout]}").contiguous()
    padded = _unused(parts[0], len(parts), size or max(map(len, parts)), *parts[0].shape[1:])
    for slots, part, start in zip(padded, parts, starts or [0] * len(parts), strict=True):
        slots[start : start + len(part)] = part
    return einops.rearrange(padded, f"b s n d -> {AXES[layout]}").contiguous()


def load(tensor, layout, lens, heads, starts=None):
    """The inverse of `store`."""
    assert tensor.is_contiguous()
    if "T" in layout:
        return einops.rearrange(tensor, f"{AXES[layout]} -> s n d", n=heads).split(lens)
    padded = einops.rearrange(tensor, f"{AXES[layout]} -> b s n d", n=heads)
    starts = starts or [0] * len(lens)
    return [slots[at : at + n] for slots, at, n in zip(padded, starts, lens, strict=True)]


class Pages:
    """Scattered pages for sequences of these lengths."""

    def __init__(self, lens, size=32):
        counts = [-(-length // size) for length in lens]
        self.size, self.count = size, sum(counts) + 2
        self.table = torch.full((len(lens), max(counts) + 1), -1, dtype=torch.int32)
        ids = torch.randperm(self.count)[2:].split(counts)
        for row, own in zip(self.table, ids, strict=True):
            row[: len(own)] = own
        self.options = {"block_table": self.table, "block_size": size}

    def slots(self, sequence, length):
        j = torch.arange(length)
        return self.table[sequence, j // self.size] * self.size + j % self.size

    def store(self, parts, rank=3):
        pool = _unused(parts[0], self.count * self.size, *parts[0].shape[1:])
        for sequence, part in enumerate(parts):
            pool[self.slots(sequence, len(part))] = part
        axes = {3: "p s (n d w)", 4: "p n s (d w)", 5: "p n d s w"}[rank]
        width = 32 // pool.element_size() if rank == 5 else 1
        pool = einops.rearrange(pool, f"(p s) n (d w) -> {axes}", s=self.size, w=width)
        return pool.contiguous()


def assert_close(actual, expected):
    """Allows one rounding to the result's dtype, plus the error of summing in float32."""
    relative = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 8e-3}[actual.dtype]
    # Sets with a bfloat16 dot product round the weights too.
    absolute = (
        2**-9 * float(expected.abs().max())
        if actual.dtype == torch.bfloat16 and expected.numel()
        else 0
    )
    torch.testing.assert_close(actual.double(), expected, rtol=relative, atol=1e-4 + absolute)


def assert_inference(result, layout, expected, starts=None):
    """`result` is (out, lse), and `expected` has the `Rows` of each sequence."""
    out, lse = result
    lens, heads = [len(rows.out) for rows in expected], expected[0].out.shape[1]
    outs = load(out, layout.split("_")[-1], lens, heads, starts)
    for actual, rows in zip(outs, expected, strict=True):
        assert_close(actual, rows.out)
    assert lse.dtype == torch.float32
    if lse.shape != (0,):
        lses = load(lse, "TND" if "T" in layout else "BNSD", lens, heads, starts)
        for actual, rows in zip(lses, expected, strict=True):
            assert_close(actual, rows.lse[..., None])


@dataclass
class Problem:
    """Random sequences, with their arguments for the inference operators."""

    q_lens: list
    kv_lens: list
    heads: int = 4
    kv_heads: int = 2
    width: int = 32
    dtype: torch.dtype = torch.float16
    kv_dtype: torch.dtype = None
    v_width: int = None

    def __post_init__(self):
        torch.manual_seed(0)
        self.scale = self.width**-0.5
        kv_dtype = self.kv_dtype or self.dtype
        self.q = sequences(self.q_lens, self.heads, self.width, self.dtype)
        self.k = sequences(self.kv_lens, self.kv_heads, self.width, kv_dtype)
        self.v = sequences(self.kv_lens, self.kv_heads, self.v_width or self.width, kv_dtype)

    def arguments(self, layout, pages=None, rank=3, v2=False):
        stored = layout.split("_")[0]
        packed = "T" in stored
        k, v = (pages.store(x, rank) if pages else store(x, stored) for x in (self.k, self.v))
        names = "num_heads scale actual_seq_lengths actual_seq_lengths_kv softmax_lse_flag"
        if v2:
            names = "num_query_heads softmax_scale actual_seq_qlen actual_seq_kvlen"
            names += " return_softmax_lse"
        q_list = totals(self.q_lens) if packed else self.q_lens
        kv_list = totals(self.kv_lens) if packed and not pages else self.kv_lens
        return {
            "query": store(self.q, stored),
            "key": k,
            "value": v,
            "input_layout": layout,
            "num_key_value_heads": self.kv_heads,
            **dict(
                zip(names.split(), (self.heads, self.scale, q_list, kv_list, True), strict=True)
            ),
            **(pages.options if pages else {}),
        }

    def expected(self, mode=1, pre=INF, next=INF, each=lambda b, q, k: {}, **options):
        """The `Rows` of each sequence. `each(b, q, k)` gives sequence b's keywords of `attend`."""
        rows = []
        for b, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True)):
            given = {"q": q, "k": k, "v": v, **options, **each(b, len(q), len(k))}
            keep = kept(mode, len(q), len(given["k"]), pre, next) & given.pop("keep", True)
            rows.append(attend(keep=keep, **{"scale": self.scale, **given}))
        return rows

    def add_rope(self, layout, pages=None, rank=3):
        """Appends a rotated part to q and k, and returns its keywords. Call `arguments` first."""
        stored = layout.split("_")[0]
        q = sequences(self.q_lens, self.heads, 64, self.dtype)
        k = sequences(self.kv_lens, self.kv_heads, 64, self.dtype)
        self.q = [torch.cat(parts, -1) for parts in zip(self.q, q, strict=True)]
        self.k = [torch.cat(parts, -1) for parts in zip(self.k, k, strict=True)]
        return {
            "query_rope": store(q, stored),
            "key_rope": pages.store(k, rank) if pages else store(k, stored),
        }
