"""MindIE-SD's sparse attention, against its rules written as loops in float64."""

import itertools
import math

import numpy as np
import pytest
import torch

from npu_reference import assert_close, attend, random
from splitcore.compat._mindie import ada_estimate
from splitcore.compat.mindiesd import (
    ada_block_sparse_attention,
    sparse_attention,
    sparse_block_estimate,
)

SCALE = 0.7


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def operands(queries, keys, heads=2, kv_heads=2):
    """q, k and v of two sequences, in layout BSND."""
    return random(2, queries, heads, 8), random(2, keys, kv_heads, 8), random(2, keys, kv_heads, 8)


def stored(tensors, layout):
    views = {
        "BSND": lambda x: x,
        "BNSD": lambda x: x.transpose(1, 2),
        "BSH": lambda x: x.flatten(2),
    }
    return [views[layout](x).contiguous() for x in tensors]


def assert_attends(out, layout, q, k, v, keep):
    """`keep` has booleans [heads, queries, keys] for each sequence."""
    rows = [attend(*arrays, SCALE).out for arrays in zip(q, k, v, keep, strict=True)]
    assert out.is_contiguous()
    assert_close(out, *stored([torch.stack(rows)], layout))


def pairs_of(blocks, size, queries, keys):
    return blocks.bool()[..., torch.arange(queries)[:, None] // size, torch.arange(keys) // size]


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_operator_attends_over_the_counted_blocks(layout, causal):
    q, k, v = operands(50, 70, heads=4)
    mask = (torch.rand(2, 4, 4, 32) < 0.6).to(torch.int8)
    mask[:, :, 1] = 0
    mask[0, 0, 3, :5] = torch.tensor([0, 1, 1, 1, 0])
    counts = mask[..., :5].sum(-1, dtype=torch.int32)
    counts[0, 0, 3] = 2
    lens = {"actual_seq_lengths": [50, 41], "actual_seq_lengths_kv": [70, 29]}
    out = ada_block_sparse_attention(
        *stored([q, k, v], layout), mask, counts, layout, 16, 4, 2, SCALE, causal, **lens
    )
    mask[0, 0, 3, 3] = 0
    keep = pairs_of(mask, 16, 50, 70)
    keep[1, :, 41:] = keep[1, :, :, 29:] = False
    assert_attends(out, layout, q, k, v, keep.tril() if causal else keep)


def masses_of(q, k, size, stride, scale, causal):
    """The estimated attention in each block of one head. q and k are [tokens, D]."""
    scores = scale * q.double() @ k.double().T
    cells = torch.zeros(math.ceil(len(q) / stride), math.ceil(len(k) / stride), dtype=torch.float64)
    i, j = torch.meshgrid(torch.arange(len(q)), torch.arange(len(k)), indexing="ij")
    on_antidiagonal = i % stride + j % stride == stride - 1
    cells.index_put_((i // stride, j // stride), scores * on_antidiagonal, accumulate=True)
    if causal:
        cells[(j // size > i // size)[::stride, ::stride]] = -math.inf
    rows = cells.softmax(-1).split(size // stride)
    return [[float(block.sum()) for block in row.split(size // stride, 1)] for row in rows]


def ada_choice(masses, threshold, row_sparse, causal, keep_sink, keep_recent):
    """The columns that one row keeps. `masses` has its visible blocks."""
    last = len(masses) - 1
    if causal and last < 2:
        return set(range(last + 1))
    unranked = ({0} if keep_sink else set()) | ({last} if keep_recent or not causal else set())
    ranked = sorted(set(range(last + 1)) - unranked, key=lambda column: -masses[column])
    count = len(masses) + 1
    if threshold < 1:
        totals = list(itertools.accumulate(masses[column] for column in ranked))
        count = 1 + sum(total < threshold * totals[-1] for total in totals)
    if len(masses) >= 10 and count - 1 > len(masses) * row_sparse:
        count = int(len(masses) * row_sparse)
    return {0, *unranked, *ranked[:count]}


def ada_blocks(q, k, size, stride, scale, **rule):
    """Booleans [heads, rows, columns] for one sequence."""
    heads, group = q.shape[1], q.shape[1] // k.shape[1]
    blocks = torch.zeros(
        heads, math.ceil(len(q) / size), math.ceil(len(k) / size), dtype=torch.bool
    )
    for head in range(heads):
        rows = masses_of(q[:, head], k[:, head // group], size, stride, scale, rule["causal"])
        for row, masses in enumerate(rows):
            visible = masses[: row + 1] if rule["causal"] else masses
            blocks[head, row, list(ada_choice(visible, **rule))] = True
    return blocks


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("keep_sink", "keep_recent"), [(True, False), (False, True)])
@pytest.mark.parametrize(
    ("threshold", "row_sparse"), [(1, 1), (0.6, 1), (1, 0.25), (0.7, 0.5), (1, 0)]
)
def test_the_estimate(monkeypatch, causal, keep_sink, keep_recent, threshold, row_sparse):
    monkeypatch.setattr(ada_estimate, "_MOST_SCORES", 200)  # Several rows at once, but not all.
    q, k, _ = operands(117, 107, heads=2, kv_heads=1)
    rule = {"threshold": threshold, "row_sparse": row_sparse, "causal": causal}
    rule |= {"keep_sink": keep_sink, "keep_recent": keep_recent}
    q_lens, kv_lens = [117, 3], [107, 90]
    mask, counts = sparse_block_estimate(q, k, q_lens, kv_lens, "BSND", 4, 8, 2, 1, 0.2, **rule)
    expected = torch.zeros(2, 2, 15, 32, dtype=torch.int8)
    for b in range(2):
        blocks = ada_blocks(q[b, : q_lens[b]], k[b, : kv_lens[b]], 8, 4, 0.2, **rule)
        expected[b, :, : blocks.shape[1], : blocks.shape[2]] = blocks
    torch.testing.assert_close(mask, expected)
    torch.testing.assert_close(counts, expected.sum(-1, dtype=torch.int32))


@pytest.mark.parametrize(("layout", "causal"), [("BNSD", True), ("BSND", False)])
def test_ada_bsa(layout, causal):
    q, k, v = operands(200, 200)
    options = {"sparse_type": "ada_bsa", "block_size": 16, "cdf_threshold": 0.8, "sparsity": 0.5}
    out = sparse_attention(*stored([q, k, v], layout), None, SCALE, causal, 2, layout, **options)
    rule = {"threshold": 0.8, "row_sparse": 0.5, "keep_sink": True, "keep_recent": True}
    blocks = [ada_blocks(q[b], k[b], 16, 8, SCALE / 8, causal=causal, **rule) for b in range(2)]
    keep = pairs_of(torch.stack(blocks), 16, 200, 200)
    assert_attends(out, layout, q, k, v, keep.tril() if causal else keep)


@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
def test_no_sparse_type_is_dense(layout):
    q, k, v = operands(9, 14, kv_heads=1)
    out = sparse_attention(*stored([q, k, v], layout), None, SCALE, False, 2, layout)
    assert_attends(out, layout, q, k, v, [None, None])


def video_tokens(start, frames, height, width):
    """A video's tokens: in each frame the whole patches, the rows below and the columns beside."""

    def place(token):
        frame, y, x = token // (height * width), token // width % height, token % width
        if frame == 0 and (height % 8 or width % 8):
            return frame, 0, y, x
        if y >= height - height % 8:
            return frame, 1, y, x
        return (frame, 2, y, x) if x >= width - width % 8 else (frame, 0, y // 8, x // 8, y, x)

    return [start + token for token in sorted(range(frames * height * width), key=place)]


def video_pairs(q, k, order, size, count, dense_blocks):
    """Booleans [heads, queries, keys] for one sequence, in its own order."""
    means = [torch.stack([part.mean(0) for part in x[order].double().split(size)]) for x in (q, k)]
    blocks = torch.einsum("ind,jnd->nij", *means).argsort(descending=True).argsort() < count
    blocks[:, dense_blocks] = True
    blocks[:, :, dense_blocks] = True
    block_of = torch.tensor(order).argsort() // size
    return blocks[:, block_of[:, None], block_of]


SPANS = [{"start": 10, "latent_shape": [2, 8, 9]}, {"start": 159, "latent_shape": [3, 8, 8]}]
CONTEXT = [*range(10), *range(154, 159), *range(351, 380)]
# For blocks of 32: the arguments, the tokens' new order, and the blocks that are dense.
VIDEOS = {
    "patches": ({"latent_shape_q": [3, 8, 16]}, video_tokens(0, 3, 8, 16), [0, 1, 2, 3]),
    "ragged-with-text": (
        {"latent_shape_q": (3, 9, 17), "latent_shape_k": (3, 9, 17), "txt_len": 33},
        [*video_tokens(33, 3, 9, 17), *range(33)],
        [0, 1, 2, 3, 4, 14, 15],
    ),
    "no-whole-patch": ({"latent_shape_q": [9, 3, 10]}, video_tokens(0, 9, 3, 10), [0]),
    "spans": (
        {"video_spans": SPANS},
        video_tokens(10, 2, 8, 9) + CONTEXT[:16] + video_tokens(159, 3, 8, 8) + CONTEXT[16:],
        [0, 1, 2, 4, 5, 6, 11],
    ),
}


@pytest.mark.parametrize(("sparse_type", "layout"), [("rf_v2", "BNSD"), ("rf_v3", "BSND")])
@pytest.mark.parametrize("video", VIDEOS)
def test_the_video_types(sparse_type, layout, video):
    options, order, dense_blocks = VIDEOS[video]
    q, k, v = operands(len(order), len(order))
    options = options | {"sparse_type": sparse_type, "block_size": 32, "sparsity": 0.7}
    out = sparse_attention(*stored([q, k, v], layout), None, SCALE, False, 2, layout, **options)
    count = math.ceil(math.ceil(len(order) / 32) * 0.3)
    choosers = [0, 0] if sparse_type == "rf_v2" else [0, 1]
    keep = [video_pairs(q[b], k[b], order, 32, count, dense_blocks) for b in choosers]
    assert_attends(out, layout, q, k, v, keep)


@pytest.mark.parametrize(
    "options", [{"sparse_type": "ada_bsa"}, {"sparse_type": "rf_v3", "latent_shape_q": [24, 2, 4]}]
)
def test_a_nan_key_is_not_dropped(options):
    q, k, v = stored(operands(192, 192), "BNSD")
    k[:, :, 100] = math.nan
    assert (
        sparse_attention(q, k, v, head_num=2, block_size=8, sparsity=0.9, **options).isnan().all()
    )


@pytest.mark.parametrize("sparse_type", ["ada_bsa", "rf_v3"])
def test_autocast_does_not_change_the_blocks(sparse_type):
    inputs = stored(operands(512, 512), "BNSD")
    options = {"head_num": 2, "block_size": 8, "sparsity": 0.5, "latent_shape_q": [64, 2, 4]}
    with torch.autocast("cpu"):
        out = sparse_attention(*inputs, sparse_type=sparse_type, **options)
    assert torch.equal(out, sparse_attention(*inputs, sparse_type=sparse_type, **options))


X = random(1, 2, 20, 8)
OPERATOR = {"query": X, "key": X, "num_heads": 2, "num_key_value_heads": 2, "sparse_size": 8}
COUNTS = torch.full((1, 2, 3), 3, dtype=torch.int32)
ARGUMENTS = {
    sparse_attention: {"q": X, "k": X, "v": X, "head_num": 2}
    | {"sparse_type": "rf_v3", "latent_shape_q": [1, 4, 5]},
    sparse_block_estimate: OPERATOR,
    ada_block_sparse_attention: OPERATOR
    | {"value": X, "sparse_mask": torch.ones(1, 2, 3, 32).char(), "sparse_count_table": COUNTS},
}


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_latent_shape_may_be_an_array(array):
    arguments = ARGUMENTS[sparse_attention]
    shapes = {"latent_shape_q": array([1, 4, 5]), "latent_shape_k": array([1, 4, 5])}
    assert torch.equal(sparse_attention(**arguments | shapes), sparse_attention(**arguments))


def spans(*starts):
    videos = [{"start": start, "latent_shape": [1, 2, 4]} for start in starts]
    return {"latent_shape_q": None, "video_spans": videos}


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (sparse_attention, {"sparse_type": "rf_v1"}, "sparse_type is 'rf_v1'; expected None or"),
        (sparse_attention, {"input_layout": "BSH"}, "expected 'BNSD' or 'BSND'"),
        (sparse_attention, {"attn_mask": X}, "attn_mask was given"),
        (sparse_attention, {"is_causal": True}, "unless sparse_type is 'ada_bsa'"),
        (sparse_attention, {"precision": "fp8"}, "precision is 'fp8'; expected 'bf16'"),
        (sparse_attention, {"precision": "mix", "sparse_type": "rf_v2"}, "expected 'bf16'"),
        (sparse_attention, {"precision": "mix", "sparse_type": "ada_bsa"}, "expected 'bf16'"),
        (sparse_attention, {"head_num": 1}, "q has 2 heads; expected the stated 1"),
        (sparse_attention, {"q": X.float()}, "q has dtype torch.float32"),
        (sparse_attention, {"k": X[:, :, :8]}, r"k has shape \(1, 2, 8, 8\)"),
        (sparse_attention, {"sparsity": 1.5}, "sparsity is 1.5; expected a number from 0 to 1"),
        (sparse_attention, {"block_size": 0}, "block_size is 0; expected 1 or more"),
        (sparse_attention, {"sparse_type": "ada_bsa", "block_size": 12}, "a multiple of 8"),
        (sparse_attention, {"latent_shape_q": None}, r"expected \(frames, height, width\)"),
        (sparse_attention, {"latent_shape_k": [1, 5, 4]}, "expected latent_shape_q's"),
        (sparse_attention, {"txt_len": 3}, "add up to the 20 tokens"),
        (sparse_attention, {"video_spans": SPANS}, "latent_shape_q was given"),
        (sparse_attention, spans(), "one or more spans"),
        (sparse_attention, spans(0, 7), r"video_spans\[1\] covers the tokens \[7, 15\)"),
        (sparse_attention, spans(0, 8), "needs 120 tokens outside the videos"),
        (sparse_attention, spans(0) | {"sparse_type": None}, "video_spans was given"),
        (sparse_block_estimate, {"stride": 3}, "expected a multiple of the stride"),
        (sparse_block_estimate, {"threshold": math.nan}, "threshold is nan"),
        (sparse_block_estimate, {"key": X[..., :4]}, "key has B = 1 and D = 4"),
        (sparse_block_estimate, {"num_heads": 3}, "expected a multiple of the 2 KV heads"),
        (ada_block_sparse_attention, {"sparse_size": 16}, r"expected \(1, 2, 2, >=2\)"),
        (ada_block_sparse_attention, {"sparse_mask": X}, "expected torch.int8"),
        (ada_block_sparse_attention, {"sparse_count_table": COUNTS + 1}, "expected 0 to the 3"),
        (ada_block_sparse_attention, {"pre_tokens": 5}, "no window is offered"),
        (ada_block_sparse_attention, {"actual_seq_lengths": [21]}, "at most the 20 stored"),
    ],
)
def test_refusals(function, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**ARGUMENTS[function] | changes)
