"""The results of `splitcore.torch.flex_attention`, against float64 attention with a dense mask."""

import itertools

import pytest
import torch
from torch.autograd import grad
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, or_masks
from torch.testing import assert_close

from splitcore._torch import flex_mask_mod
from splitcore._torch.flex_mask import convert_block_mask
from splitcore.torch import flex_attention, stats

BATCH, HEADS, QUERIES, KEYS = SHAPE = 2, 4, 45, 70
_random = torch.Generator().manual_seed(0)
# These tables have no spare entries, so an index past the end of a sequence would raise.
Q_DOCUMENTS = torch.randint(3, (BATCH, QUERIES), generator=_random).sort().values
KV_DOCUMENTS = torch.randint(3, (BATCH, KEYS), generator=_random).sort().values
NOISE = torch.rand(SHAPE, generator=_random) < 0.7
WINDOWS = torch.tensor([3, 50, 20, 0])
LENGTHS = torch.tensor([37, 0])


@pytest.fixture(autouse=True)
def _every_call_is_served(fresh_sdpa_counts):
    yield
    assert not stats().passed_on


def causal(b, h, i, j):
    return j <= i


MASK_MODS = {
    "causal": causal,
    "documents": lambda b, h, i, j: Q_DOCUMENTS[b, i] == KV_DOCUMENTS[b, j],
    "window for each head": lambda b, h, i, j: (i - j).abs() < WINDOWS[h],
    "padding": lambda b, h, i, j: j < LENGTHS[b],
    "table": lambda b, h, i, j: NOISE[b, h, i, j] & (j < i + 20),
    "combined": or_masks(and_masks(causal, lambda b, h, i, j: i - j < 9), lambda b, h, i, j: j < 2),
    "nothing": lambda b, h, i, j: j < 0,
    "everything": lambda b, h, i, j: j >= 0,
}


def dense(mask_mod, shape=SHAPE):
    """Evaluates a `mask_mod` that also works on arrays of indices."""
    return mask_mod(*torch.meshgrid(*map(torch.arange, shape), indexing="ij")).expand(shape)


def block_mask_of(mask_mod, batch=BATCH, heads=HEADS, size=16, lengths=(QUERIES, KEYS)):
    return create_block_mask(mask_mod, batch, heads, *lengths, device="cpu", BLOCK_SIZE=size)


def lists_of(blocks):
    return blocks.sum(-1).int(), blocks.int().argsort(dim=-1, descending=True).int()


def by_token(blocks, size=16):
    return blocks.repeat_interleave(size, -2).repeat_interleave(size, -1)


def qkv(shape=SHAPE, kv_batch=None, kv_heads=None, v_width=8, dtype=torch.float32):
    batch, heads, queries, keys = shape
    kv = kv_batch or batch, kv_heads or heads, keys
    shapes = (batch, heads, queries, 8), (*kv, 8), (*kv, v_width)
    return [torch.randn(each, dtype=dtype, requires_grad=True) for each in shapes]


def reference(q, k, v, keep, scale=None):
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    weights = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).exp() * keep
    total = weights.sum(-1)
    divisor = total.where(total > 0, 1)
    return weights @ v / divisor[..., None], divisor.log().where(total > 0, -torch.inf)


def check(block_mask, keep, inputs=None, tolerance=2e-5, **options):
    """Checks the result, the lse, and the gradients that come through both."""
    inputs = inputs or qkv()
    results = flex_attention(*inputs, block_mask=block_mask, return_lse=True, **options)
    expected = reference(*inputs, keep, options.get("scale"))
    assert [x.dtype for x in results] == [inputs[0].dtype, torch.float32]
    d_results = [torch.randn_like(x) for x in results]
    assert_close(
        (*results, *grad(results, inputs, d_results)),
        (*expected, *grad(expected, inputs, [x.double() for x in d_results])),
        atol=tolerance,
        rtol=tolerance,
        check_dtype=False,
    )
    with torch.no_grad():
        alone = flex_attention(*inputs, block_mask=block_mask, **options)
    assert_close(alone, results[0], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", MASK_MODS)
@pytest.mark.parametrize("size", [16, (8, 32), (7, 5), 128])
def test_masks_from_create_block_mask(name, size):
    check(block_mask_of(MASK_MODS[name], size=size), dense(MASK_MODS[name]))


SHARED = {
    "sequences": lambda b, h, i, j: j <= i - (b * i) % 2 * (i // 16 == j // 16),
    "heads": lambda b, h, i, j: j <= i - (h * i) % 3 * (i // 16 == j // 16),
}


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize(("batch", "heads"), [(None, None), (BATCH, None), (None, HEADS)])
def test_shared_lists_that_fit_every_sequence_and_head_are_served(name, batch, heads):
    check(block_mask_of(SHARED[name], batch, heads), dense(SHARED[name]))


@pytest.mark.parametrize(
    ("name", "leading"),
    [
        *itertools.product([None, "causal"], [(1, 1), (BATCH, HEADS)]),
        *itertools.product(["padding"], [(BATCH, 1), (BATCH, HEADS)]),
        *itertools.product(["window for each head"], [(1, HEADS), (BATCH, HEADS)]),
    ],
)
@pytest.mark.parametrize("has_full_blocks", [False, True])
def test_handwritten_lists_give_the_compiled_result(name, leading, has_full_blocks):
    kinds = torch.randint(3 if has_full_blocks else 2, (*leading, 3, 4))
    partial, full = kinds == 1, kinds == 2
    lists = lists_of(partial) + (lists_of(full) if has_full_blocks else ())
    block_mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=16, mask_mod=MASK_MODS.get(name))
    shape = BATCH, HEADS, 48, 64
    inside = True if name is None else dense(MASK_MODS[name], shape)
    check(block_mask, by_token(full) | by_token(partial) & inside, qkv(shape))


def test_unused_and_repeated_entries_of_the_lists_change_nothing():
    lists = lists_of(torch.ones(1, 1, 2, 3, dtype=torch.bool))
    block_mask = BlockMask.from_kv_blocks(*lists, *lists, BLOCK_SIZE=16, mask_mod=causal)
    block_mask.kv_num_blocks = block_mask.full_kv_num_blocks = torch.tensor([[[1, 2]]])
    block_mask.kv_indices = torch.tensor([[[[0, -5, 99], [1, 1, 99]]]])
    block_mask.full_kv_indices = torch.tensor([[[[0, 7, 7], [0, 0, 7]]]])
    shape = 1, 1, 32, 48
    check(block_mask, dense(causal, shape), qkv(shape))


@pytest.mark.parametrize("rows", [slice(2, 3), torch.tensor([2])])
def test_a_sliced_mask_decodes_one_token(rows):
    block_mask = block_mask_of(causal, None, None)[:, :, rows]
    position = torch.tensor(0)
    block_mask.mask_mod = lambda b, h, i, j: causal(b, h, i + position, j)
    block_mask.seq_lengths = 1, KEYS
    for now in (33, 40):  # The second call must notice the change to the captured tensor.
        position.fill_(now)
        check(block_mask, torch.arange(KEYS) <= now, qkv((BATCH, HEADS, 1, KEYS)))


def test_a_mask_indexed_by_sequence_and_head():
    block_mask = block_mask_of(MASK_MODS["table"])[1, 2]
    block_mask.mask_mod = lambda b, h, i, j: MASK_MODS["table"](b + 1, h + 2, i, j)
    block_mask.seq_lengths = QUERIES, KEYS
    check(block_mask, dense(MASK_MODS["table"])[1, 2], qkv((1, 1, QUERIES, KEYS)))


def test_a_mask_mod_sees_scalars():
    def scalar_code(b, h, i, j):
        return torch.stack([NOISE[b][0][i][j], NOISE[1][h, i, j]]).all()

    check(block_mask_of(scalar_code), NOISE[:, :1] & NOISE[1:])


@pytest.mark.parametrize("size", [1 << 30, 4096, 600, (521, 16)])
def test_very_large_blocks(size):
    shape = 1, 1, 530, 640
    sides = size if isinstance(size, tuple) else (size, size)
    blocks = torch.ones(1, 1, -(-530 // sides[0]), -(-640 // sides[1]), dtype=torch.bool)
    lengths = (1, 1) if size == 1 << 30 else shape[2:]
    block_mask = BlockMask.from_kv_blocks(
        *lists_of(blocks), BLOCK_SIZE=sides, mask_mod=causal, seq_lengths=lengths
    )
    check(block_mask, dense(causal, shape), qkv(shape))


@pytest.mark.parametrize(
    ("operands", "options"),
    [
        ({"kv_heads": 2}, {"enable_gqa": True}),
        ({"kv_batch": 1, "kv_heads": 1}, {"enable_gqa": True}),
        ({"v_width": 24}, {"scale": -0.2}),
        ({}, {"kernel_options": {"BLOCK_M": 32, "ROWS_GUARANTEED_SAFE": False}}),
        ({"dtype": torch.bfloat16}, {"tolerance": 4e-2}),
        ({"dtype": torch.float16}, {"tolerance": 5e-3}),
    ],
)
def test_options(operands, options):
    mask_mod = MASK_MODS["table"]
    check(block_mask_of(mask_mod), dense(mask_mod), qkv(**operands), **options)


def test_no_block_mask():
    check(None, True)


@pytest.mark.skipif(not hasattr(pytorch, "AuxRequest"), reason="needs PyTorch 2.9")
def test_return_aux():
    inputs = qkv()
    out, lse = flex_attention(*inputs, return_lse=True)
    with_lse = flex_attention(*inputs, return_aux=pytorch.AuxRequest(lse=True))
    assert type(with_lse[1]) is pytorch.AuxOutput
    assert_close(with_lse, (out, (lse, None)))
    assert_close(flex_attention(*inputs, return_aux=pytorch.AuxRequest()), (out, (None, None)))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_result_has_the_order_of_q_in_memory(order):
    q, k, v = qkv()
    q = torch.empty_permuted(q.shape, (*order, 3)).copy_(q)
    block_mask = block_mask_of(MASK_MODS["table"])
    check(block_mask, dense(MASK_MODS["table"]), [q, k, v])
    out, lse = flex_attention(q, k, v, block_mask=block_mask, return_lse=True)
    assert out.stride() == q.stride()
    assert lse.is_contiguous()


def test_hidden_keys_may_hold_nan():
    q, k, v = (x.detach() for x in qkv())
    block_mask = block_mask_of(MASK_MODS["padding"])
    expected = flex_attention(q, k, v, block_mask=block_mask)
    k[:, :, 37:] = v[:, :, 37:] = torch.nan
    assert_close(flex_attention(q, k, v, block_mask=block_mask), expected)


def test_second_derivatives():
    inputs, mask_mod = qkv(), MASK_MODS["documents"]
    ours = flex_attention(*inputs, block_mask=block_mask_of(mask_mod))
    found = []
    for out in (ours, reference(*inputs, dense(mask_mod))[0]):
        (d_q,) = grad(out.square().sum(), inputs[0], create_graph=True)
        found.append(grad(d_q.square().sum(), inputs))
    assert_close(*found, atol=1e-3, rtol=1e-3)


def test_the_backward_pass_uses_the_mask_of_the_forward_pass():
    inputs, table = qkv(), NOISE.clone()
    block_mask = block_mask_of(lambda b, h, i, j: table[b, h, i, j])
    out, lse = flex_attention(*inputs, block_mask=block_mask, return_lse=True)
    table.zero_()
    block_mask.kv_num_blocks.zero_()
    lse.zero_()
    expected = grad(reference(*inputs, NOISE)[0].sum(), inputs)
    assert_close(grad(out.sum(), inputs), expected)


def test_changing_the_result_before_the_backward_pass_is_an_error():
    out = flex_attention(*qkv(), block_mask=block_mask_of(causal))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mul_(2).sum().backward()


def test_inference_mode():
    inputs = qkv()
    with torch.inference_mode():
        block_mask = block_mask_of(causal)
        out = flex_attention(*inputs, block_mask=block_mask)
    assert_close(out, reference(*inputs, dense(causal))[0].float())
    check(block_mask, dense(causal))


def test_autocast():
    inputs, block_mask = qkv(), block_mask_of(causal)
    with torch.autocast("cpu"):
        out = flex_attention(*inputs, block_mask=block_mask)
    assert_close(out, flex_attention(*[x.bfloat16() for x in inputs], block_mask=block_mask))


def test_the_default_device_does_not_matter():
    inputs, block_mask = qkv(), block_mask_of(MASK_MODS["documents"])
    with torch.device("meta"):
        out = flex_attention(*inputs, block_mask=block_mask)
    assert_close(out, flex_attention(*inputs, block_mask=block_mask))


def test_mask_mod_runs_only_on_the_partial_blocks():
    def raises_off_the_diagonal(b, h, i, j):
        return j <= i + torch.zeros(1, dtype=torch.int64)[(i // 16 - j // 16).abs()]

    shape = BATCH, HEADS, 64, 64
    block_mask = block_mask_of(causal, None, None, lengths=shape[2:])
    block_mask.mask_mod = raises_off_the_diagonal
    check(block_mask, dense(causal, shape), qkv(shape))


@pytest.mark.parametrize(("batch", "heads"), [(None, None), (BATCH, HEADS)])
def test_sequences_and_heads_share_the_masks_that_do_not_depend_on_them(batch, heads):
    shape, calls = (BATCH, HEADS, 64, 64), []

    def counted(b, h, i, j):
        calls.append(None)
        return j <= i

    block_mask = block_mask_of(and_masks(counted), batch, heads, lengths=shape[2:])
    calls.clear()
    assert len(convert_block_mask(block_mask, shape).partial_masks) == 4
    assert len(calls) == 2  # One finds what it depends on, and one evaluates it.


def test_masks_are_made_in_chunks_and_kept_only_if_they_are_mixed(monkeypatch):
    monkeypatch.setattr(flex_mask_mod, "_PAIRS_PER_CHUNK", 3 * 16 * 16)
    shape = BATCH, HEADS, 64, 64
    every_block = lists_of(torch.ones(1, 1, 4, 4, dtype=torch.bool))
    block_mask = BlockMask.from_kv_blocks(*every_block, BLOCK_SIZE=16, mask_mod=causal)
    assert len(convert_block_mask(block_mask, shape).partial_masks) == 4
    check(block_mask, dense(causal, shape), qkv(shape))
    check(block_mask_of(MASK_MODS["table"], size=(16, 32)), dense(MASK_MODS["table"]))
