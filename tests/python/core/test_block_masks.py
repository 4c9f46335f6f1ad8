"""The guarantees and errors of block masks."""

import copy
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import splitcore as sc
from arrays import DTYPES, assert_same_bits, forbid_access, guarded, normal, qkv
from block_masks import as_dense, dense_keep
from reference import assert_accurate, cosine, reference
from splitcore._mask import PartialBlockMask


def random_blocks(*shape, density=0.5):
    return np.random.default_rng(shape).random(shape) < density


def plan_for(mask, queries=100, keys=200):
    return sc.plan(q_lens=[queries], kv_lens=[keys], q_heads=4, kv_heads=2, head_dim=16, mask=mask)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [1, 3, 150])
def test_the_keys_of_hidden_blocks_are_never_read(dtype, queries):
    """Their pages are made inaccessible, so a read would end the process."""
    q, k, v = qkv(queries, 640, width=64, heads=4, kv_heads=2, dtype=dtype)
    columns = random_blocks(2, 1, 10)
    mask = sc.Mask(
        blocks=columns & random_blocks(2, -(-queries // 32), 10, density=0.7), block_size=(32, 64)
    )

    def run(k, v):
        out, lse = sc.attention(q, k, v, mask=mask, return_lse=True)
        gradients = sc.attention_backward(q, k, v, out, lse, q, mask=mask)
        quick = sc.attention(q, k, v, mask=mask, compute="int8")
        return out, lse, quick, gradients.q, gradients.k, gradients.v

    expected = run(k, v)
    k, v = guarded(k), guarded(v)
    for head, _, column in np.argwhere(~columns):
        for x in (k, v):
            forbid_access(x[0, head, 64 * column : 64 * column + 64])
    for found, wanted in zip(run(k, v), expected, strict=True):
        assert_same_bits(found, wanted)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [5, 16])
@pytest.mark.parametrize("queries", [10, 80])
def test_a_nan_reaches_only_the_rows_whose_blocks_keep_it(dtype, size, queries):
    q, k, v = qkv(queries, 160, heads=1, dtype=dtype)
    blocks = random_blocks(-(-queries // size), 160 // size)
    mask = sc.Mask(blocks=blocks, block_size=size)
    clean = sc.attention(q, k, v, mask=mask)
    k[0, 0, 3] = v[0, 0, 90] = np.nan
    out = sc.attention(q, k, v, mask=mask)
    sees = dense_keep(blocks, size, 1, queries, 160)[0, 0][:, [3, 90]].any(-1)
    assert np.isnan(out[0, 0, sees]).all()
    assert_same_bits(out[0, 0, ~sees], clean[0, 0, ~sees])


@pytest.mark.parametrize("queries", [1, 70])
def test_a_row_with_no_block_is_zero_with_an_lse_of_minus_infinity(queries):
    q, k, v = qkv(queries, 100_000, width=4)
    blocks = np.zeros((2, -(-queries // 32), 100), bool)
    blocks[1, :, 7] = True
    mask = sc.Mask(blocks=blocks, block_size=(32, 1000))
    out, lse = sc.attention(q, k, v, mask=mask, return_lse=True)
    assert (out[0, 0] == 0).all()
    assert (lse[0, 0] == -np.inf).all()
    assert_accurate((out[:, 1:], lse[:, 1:]), q[:, 1:], *(x[:, 1:, 7000:8000] for x in (k, v)))
    gradients = sc.attention_backward(q, k, v, out, lse, q, mask=mask)
    assert not any(x[0, 0].any() for x in (gradients.q, gradients.k, gradients.v))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("queries", [1, 32])
def test_equal_weights_in_tiny_blocks_add_up_within_the_bound(queries):
    sc.set_num_threads(1)
    keys, value = 2**16, np.linspace(0.1, 1.3, 8, dtype=np.float32)
    q, v = np.zeros((1, 1, queries, 8), np.float32), np.broadcast_to(value, (1, 1, keys, 8))
    mask = sc.Mask(blocks=np.arange(keys) % 2 == 0, block_size=1)
    out, lse = sc.attention(q, v, v, mask=mask, return_lse=True)
    assert_allclose(out, np.broadcast_to(value, out.shape), atol=1e-5, rtol=0)
    assert_allclose(lse, math.log(keys / 2), atol=1e-5, rtol=0)


@pytest.mark.usefixtures("isa")
def test_the_8_bit_mode_ignores_keys_that_the_band_and_the_blocks_hide_together():
    q, k, v = qkv(192, 192, width=64, heads=1)
    # Only the first queries keep the middle block, and the causal mask hides it from those.
    mask = sc.Mask(right=0, blocks=np.array([[1, 1, 0], [1, 0, 1], [1, 0, 1]], bool), block_size=64)
    k[:, :, 64:128] = v[:, :, 64:128] = 1e6
    expected, _ = reference(q, k, v, mask=as_dense(mask, 1, 192, 192))
    assert cosine(sc.attention(q, k, v, mask=mask, compute="int8"), expected) > 0.999


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("size", [(64, 64), (112, 70), (16, 16)])
def test_the_8_bit_mode_is_near_float64(size):
    q, k, v = qkv(300, 700, width=64, heads=2, kv_heads=1)
    mask = sc.Mask(
        right=0, blocks=random_blocks(2, -(-300 // size[0]), -(-700 // size[1])), block_size=size
    )
    expected, _ = reference(q, k, v, mask=as_dense(mask, 2, 300, 700))
    assert_allclose(sc.attention(q, k, v, mask=mask, compute="int8"), expected, atol=0.03)


def test_an_invariant_sequence_has_the_same_bits_in_any_batch():
    q, k, v = qkv(200, 1500, heads=4, kv_heads=2, batch=2)
    blocks, options = random_blocks(2, 4, 7, 47), {"batch_invariant": True}
    lens = {"q_lens": [200, 70], "kv_lens": [1500, 1100]}
    both = sc.attention(q, k, v, mask=sc.Mask(blocks=blocks, block_size=32), **lens, **options)
    sc.set_num_threads(7)
    own = sc.Mask(blocks=blocks[1:, :, :3, :35], block_size=32)
    alone = sc.attention(q[1:, :, :70], k[1:, :, :1100], v[1:, :, :1100], mask=own, **options)
    assert_same_bits(both[1:, :, :70], alone)


@pytest.mark.usefixtures("isa")
def test_an_invariant_sequence_of_one_block_has_the_same_bits_in_the_8_bit_mode():
    """Alone, its blocks have a single column, which is also how an axis broadcasts."""
    q, k, v = qkv(128, 64, width=64, batch=2)
    blocks, options = np.ones((1, 2), bool), {"batch_invariant": True, "compute": "int8"}
    mask, own = (sc.Mask(blocks=x, block_size=(128, 32)) for x in (blocks, blocks[:, :1]))
    both = sc.attention(q, k, v, mask=mask, kv_lens=[64, 32], **options)
    alone = sc.attention(q[1:], k[1:, :, :32], v[1:, :, :32], mask=own, **options)
    assert_same_bits(both[1:], alone)


def test_strides_and_bytes_other_than_1_change_nothing():
    q, k, v = qkv(100, 700, heads=4, kv_heads=2)
    repeated = np.broadcast_to(random_blocks(100), (1, 4, 7, 100))
    forms = [repeated.copy(), repeated, np.asfortranarray(repeated)]
    forms.append((repeated * np.uint8(128)).view(bool))
    first, *others = (
        sc.attention(q, k, v, mask=sc.Mask(blocks=x, block_size=(16, 7))) for x in forms
    )
    for other in others:
        assert_same_bits(other, first)


def test_a_plan_and_its_copies_keep_the_blocks_that_they_were_given():
    q, k, v = qkv(100, 200, heads=4, kv_heads=2)
    blocks = random_blocks(4, 7, 13)
    plan = plan_for(sc.Mask(blocks=blocks, block_size=16))
    expected = sc.attention(q, k, v, mask=sc.Mask(blocks=blocks, block_size=16))
    blocks ^= True
    for same in (plan, copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        assert_same_bits(same.run(q, k, v), expected)
    assert plan.to_dict()["problem"]["mask"]["block_size"] == [16, 16]


def test_blocks_beyond_the_lengths_are_not_read():
    q, k, v = (x[0].swapaxes(0, 1) for x in qkv(40, 70))
    blocks = guarded(np.ones((8, 2**16), bool))
    blocks[:3, :5] = random_blocks(3, 5)
    options = {"layout": "thd", "q_lens": [40], "kv_lens": [70]}
    expected = sc.attention(q, k, v, mask=sc.Mask(blocks=blocks[:3, :5], block_size=16), **options)
    for unused in (blocks[0, 5:], blocks[3:]):
        forbid_access(unused)
    out = sc.attention(q, k, v, mask=sc.Mask(blocks=blocks, block_size=16), **options)
    assert_same_bits(out, expected)


def test_a_plan_does_not_expand_blocks_that_repeat():
    lens = [16] * 2**12
    blocks = np.broadcast_to(random_blocks(2**13), (2**12, 2, 2**20, 2**13))  # 2^46 of them.
    mask = sc.Mask(blocks=blocks, block_size=16)
    assert sc.plan(q_lens=lens, kv_lens=lens, q_heads=2, kv_heads=2, head_dim=8, mask=mask)


def test_each_call_reads_its_blocks_again():
    q, k, v = qkv(40, 64)
    mask = sc.Mask(blocks=np.array([True, False]), block_size=32)
    dense = sc.attention(q, k, v)
    for keys in (slice(32), slice(32, 64)):
        assert_accurate(
            sc.attention(q, k, v, mask=mask, return_lse=True), q, k[:, :, keys], v[:, :, keys]
        )
        mask.blocks[:] ^= True
    assert_same_bits(sc.attention(q, k, v), dense)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("size", "queries"), [((32, 48), 100), ((5, 7), 33), ((128, 128), 2)])
def test_partial_blocks_apply_their_own_masks(size, queries):
    q, k, v = qkv(queries, 200, heads=4, kv_heads=2, batch=2)
    grid = (-(-queries // size[0]), -(-200 // size[1]))
    blocks, masks = (
        random_blocks(2, 1, *grid, density=0.8),
        random_blocks(size[1], 3, size[0]).transpose(1, 2, 0),
    )
    index = np.random.default_rng(0).integers(-1, 3, (1, 4, *grid), np.int32)
    mask = PartialBlockMask(
        blocks=blocks, block_size=size, partial_index=index, partial_masks=masks
    )
    tiles = np.concatenate([masks, np.ones((1, *size), bool)])[index].swapaxes(3, 4)
    keep = tiles.reshape(1, 4, grid[0] * size[0], -1)[..., :queries, :200]
    dense = sc.Mask(keep=keep & dense_keep(blocks, size, 4, queries, 200))

    out, lse = sc.attention(q, k, v, mask=mask, return_lse=True)
    assert_accurate((out, lse), q, k, v, mask=dense)
    found, expected = (sc.attention_backward(q, k, v, out, lse, q, mask=x) for x in (mask, dense))
    for name in "qkv":
        assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-5)
    index[0, 3, -1, -1] = 3
    with pytest.raises(ValueError, match="partial_index is 3"):
        sc.attention(q, k, v, mask=mask)


GOOD = np.ones((7, 13), bool)


@pytest.mark.parametrize(
    ("blocks", "size", "error", "message"),
    [
        (GOOD[:6], 16, ValueError, r"shape \[6, 13\]; expected it to broadcast to \[1, 4, 7, 13\]"),
        (np.ones((3, 7, 13), bool), 16, ValueError, "or to that with the number of KV heads"),
        (GOOD[None, None, None], 16, ValueError, r"expected it to broadcast to \[1, 4, 7, 13\]"),
        (GOOD, (16, 8), ValueError, r"\[1, 4, 7, 25\].* 200 keys in blocks of \(16, 8\)"),
        (GOOD.astype(np.int8), 16, TypeError, "mask.blocks .*int8; expected bool"),
        (GOOD.tolist(), 16, TypeError, "mask.blocks is a list; expected a NumPy array"),
        (GOOD, None, ValueError, "mask.block_size is missing; expected a positive integer"),
        (GOOD, 0, ValueError, r"mask.block_size is \(0, 0\); expected 1 or more"),
        (None, (16, -1), ValueError, r"mask.block_size is \(16, -1\); expected 1 or more"),
        (GOOD, 16.0, TypeError, "mask.block_size is 16.0; expected an integer"),
        (GOOD, True, TypeError, "mask.block_size is True; expected an integer"),
        (GOOD, (16, 16, 16), ValueError, "expected one integer, or a pair"),
    ],
)
def test_bad_blocks_are_refused_before_anything_is_written(blocks, size, error, message):
    q, k, v = qkv(100, 200, heads=4, kv_heads=2)
    out = np.zeros_like(q)
    with pytest.raises(error, match=message):
        sc.attention(q, k, v, mask=sc.Mask(blocks=blocks, block_size=size), out=out)
    assert not out.any()
    with pytest.raises(error, match=message):
        plan_for(sc.Mask(blocks=blocks, block_size=size))


def test_a_run_refuses_padding_that_the_planned_blocks_do_not_cover():
    plan = plan_for(sc.Mask(blocks=GOOD, block_size=np.array([16, 16])))
    q, kv = normal(1, 4, 100, 16), normal(1, 2, 300, 16)
    with pytest.raises(ValueError, match=r"expected it to broadcast to \[1, 4, 7, 19\]"):
        plan.run(q, kv, kv, kv_starts=[100])
