"""`select_blocks`, against its definition in float64."""

import numpy as np
import pytest

import splitcore as sc
from arrays import DTYPES, column, normal, qkv, scrambled
from reference import CODE_DTYPES
from selection_reference import assert_right_choice

CAUSAL = sc.Mask.causal()


def check(q, k, **options):
    blocks = sc.select_blocks(q, k, **options)
    assert_right_choice(blocks, q, k, **options)
    return blocks


def random_mask(rng, batch, heads, kv_heads, queries, keys):
    def sometimes(make):
        return make() if rng.random() < 0.35 else None

    def integers(low, high):
        return rng.integers(low, high + 1, batch if rng.random() < 0.5 else None).tolist()

    def booleans(*shape):
        shape = [size if rng.random() < 0.7 else 1 for size in shape]
        return scrambled(rng.random(shape) < rng.choice([0.02, 0.5, 0.95]), rng)

    size = tuple(rng.integers(1, 50, 2).tolist())
    grid = -(-queries // size[0]), -(-keys // size[1])
    return sc.Mask(
        left=sometimes(lambda: integers(-3, keys)),
        right=sometimes(lambda: integers(-3, 20)),
        align=rng.choice(["top_left", "bottom_right"]),
        offset=sometimes(lambda: integers(-30, 30)) or 0,
        prefix=sometimes(lambda: integers(0, 40)) or 0,
        tree=sometimes(lambda: scrambled(rng.random((batch, queries, queries)) < 0.3, rng)),
        keep=sometimes(lambda: booleans(batch, heads, queries, keys)),
        blocks=sometimes(lambda: booleans(batch, rng.choice([heads, kv_heads]), *grid)),
        block_size=size,
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(isa, seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        batch, kv_heads, group = rng.integers(1, 3, 3).tolist()
        queries, keys = int(rng.choice([1, 7, 60, 130])), int(rng.choice([1, 33, 130, 300]))
        width, dtype = int(rng.choice([1, 5, 16, 40, 136])), DTYPES[rng.integers(3)]
        layout = rng.choice(["bhsd", "bshd"])
        q, k, _ = qkv(queries, keys, width, kv_heads * group, kv_heads, batch, dtype)
        q, k = (scrambled(x if layout == "bhsd" else x.swapaxes(1, 2), rng) for x in (q, k))
        check(
            q,
            k,
            block_size=tuple(rng.choice([1, 2, 3, 16, 37, 128], 2).tolist()),
            keep_mass=rng.choice([0.01, 0.5, 0.9, 0.99, 1]),
            top_k=rng.choice([None, None, 1, 5, 40]),
            mask=random_mask(rng, batch, kv_heads * group, kv_heads, queries, keys),
            scale=rng.choice([None, 1.0, -0.5, 0.0]),
            layout=layout,
        )


def test_blocks_of_more_queries_than_a_byte_can_count():
    q, k, _ = qkv(700, 40)
    keep = normal(700, 40) > np.linspace(-3, 2, 40)
    check(q, k, block_size=(600, 1), keep_mass=0.6, mask=sc.Mask(keep=keep))


@pytest.mark.parametrize("format", CODE_DTYPES)
def test_quantised_keys(format):
    q, k, _ = qkv(50, 200, 64, heads=4, kv_heads=2)
    check(q, sc.quantize(k, format), block_size=(16, 7), keep_mass=0.5, scale=2.0, mask=CAUSAL)


def kept_columns(keys, **options):
    """The blocks that one query keeps, with these scores. It has no diagonal block."""
    options = {"block_size": 1, "scale": 1.0, "mask": sc.Mask(offset=-(2**63))} | options
    return np.flatnonzero(check(column(1), column(*keys), **options)).tolist()


def test_the_fewest_blocks_that_reach_the_mass():
    scores = np.log([0.05, 0.1, 0.4, 0.15, 0.3])
    assert kept_columns(scores, keep_mass=0.04) == [0]
    assert kept_columns(scores, keep_mass=0.7) == [0, 2, 4]
    assert kept_columns(scores, keep_mass=0.8) == [0, 2, 3, 4]


def test_a_short_block_holds_less():
    assert kept_columns([0] * 8 + [1], block_size=4, keep_mass=0.5) == [0, 1]
    assert kept_columns([0] * 8 + [2], block_size=4, keep_mass=0.5) == [0, 2]


def test_of_equal_blocks_the_earlier_is_kept():
    assert kept_columns([0] * 100, keep_mass=0.295) == list(range(30))


def test_blocks_whose_mass_underflows_keep_their_order():
    scores = [0, *np.linspace(-9000, -1000, 98), -3e38]
    assert kept_columns(scores, keep_mass=1) == list(range(100))
    assert kept_columns(scores, keep_mass=1, top_k=3) == [0, 97, 98]


def test_blocks_that_are_always_kept_count_towards_top_k_and_may_exceed_it():
    q, k, _ = qkv(96, 96, heads=1)
    for top_k, counts in ((1, [1, 2, 2, 2, 2, 2]), (4, [1, 2, 3, 4, 4, 4])):
        blocks = check(q, k, block_size=16, keep_mass=1, top_k=top_k, mask=CAUSAL)
        assert blocks.sum(-1).ravel().tolist() == counts


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_block_with_no_finite_estimate_is_kept(bad):
    q, k, _ = qkv(128, 128, heads=1)
    q[0, 0, 100, 3] = k[0, 0, 40, 5] = bad
    blocks = check(q, k, block_size=16, top_k=1, mask=CAUSAL)[0, 0]
    assert blocks[2:, 2].all()
    assert blocks[6].tolist() == [True] * 7 + [False]


@pytest.mark.parametrize(
    "mask",
    [
        sc.Mask(keep=(np.arange(100)[:, None] >= 21) & (np.arange(100) < 79)),
        sc.Mask(blocks=(np.arange(100)[:, None] >= 21) & (np.arange(100) < 79), block_size=1),
        sc.Mask(right=-21),
    ],
)
def test_hidden_tokens_do_not_change_the_choice(mask):
    q, k, _ = qkv(100, 100)
    options = {"block_size": 8, "keep_mass": 0.6, "scale": 2.0, "mask": mask}
    expected = check(q, k, **options)
    q[:, :, :21] = k[:, :, 79:] = np.nan
    np.testing.assert_array_equal(sc.select_blocks(q, k, **options), expected)


def test_the_thread_count_changes_nothing():
    q, k, _ = qkv(1000, 1000, 64, heads=4, kv_heads=2)
    mask = sc.Mask(right=0, keep=normal(4, 1, 1000) > -1)
    results = []
    for threads in (1, 2, 7):
        sc.set_num_threads(threads)
        results.append(sc.select_blocks(q, k, 8, 0.5, mask=mask))
    assert all(np.array_equal(result, results[0]) for result in results)


def test_attention_over_the_chosen_blocks_finds_a_distant_match():
    q, k, v = qkv(512, 512, 32, heads=1)
    q[:, :, 448:] += 2
    k[:, :, 128:192] += 2
    blocks = sc.select_blocks(q, k, 64, mask=CAUSAL)
    assert np.flatnonzero(blocks[0, 0, -1]).tolist() == [0, 2, 7]
    sparse = sc.attention(q, k, v, mask=sc.Mask(right=0, blocks=blocks, block_size=64))
    dense = sc.attention(q, k, v, mask=CAUSAL)
    np.testing.assert_allclose(sparse[:, :, 448:], dense[:, :, 448:], atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "size", "shape"),
    [
        (0, 5, 9, 4, (0, 2, 2, 3)),
        (1, 0, 9, 4, (1, 2, 0, 3)),
        (1, 5, 0, 4, (1, 2, 2, 0)),
        (1, 5, 9, 2**63 - 1, (1, 2, 1, 1)),
        (1, 5, 9, np.array([2, 9]), (1, 2, 3, 1)),
    ],
)
def test_the_shape_of_the_result(batch, queries, keys, size, shape):
    q, k, _ = qkv(queries, keys, batch=batch)
    blocks = sc.select_blocks(q, k, size)
    assert blocks.shape == shape
    assert blocks.all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keep_mass": 0}, r"keep_mass is 0; expected a number in \(0, 1\]"),
        ({"keep_mass": 1.0000001}, r"keep_mass is 1.0000001; expected a number in \(0, 1\]"),
        ({"keep_mass": np.nan}, r"keep_mass is nan; expected a number in \(0, 1\]"),
        ({"keep_mass": None}, "keep_mass is None; expected a number"),
        ({"top_k": 0}, "top_k is 0; expected 1 or more"),
        ({"top_k": 0.5}, "top_k is 0.5; expected an integer"),
        ({"block_size": (4, 0)}, r"^block_size is \(4, 0\); expected 1 or more"),
        ({"block_size": None}, "^block_size is None; expected an integer"),
        ({"block_size": (1, 2, 3)}, "^block_size .* expected one integer, or a pair"),
        ({"scale": 1e39}, "scale is inf; expected a finite float32"),
        ({"layout": "thd"}, "layout is 'thd'; expected 'bhsd' or 'bshd'"),
        ({"k": normal(1, 2, 9, 8)}, "k has width 8; expected q's 16"),
        ({"k": normal(2, 2, 9, 16)}, "k has batch size 2; expected q's 1"),
        ({"k": normal(1, 3, 9, 16)}, "q has 2 heads; expected a multiple of the 3 KV heads"),
        ({"k": normal(1, 2, 9, 16, dtype=np.float16)}, "k has dtype float16"),
        ({"mask": np.ones((5, 9), bool)}, "expected a splitcore.Mask"),
        ({"mask": sc.Mask(keep=np.ones((5, 8), bool))}, "mask.keep has shape"),
        ({"mask": sc.Mask(blocks=np.ones((2, 2), bool), block_size=4)}, "mask.blocks has shape"),
        ({"mask": sc.Mask(left=[1, 2])}, "mask.left has 2 entries"),
    ],
)
def test_bad_input(changes, message):
    q, k, _ = qkv(5, 9)
    with pytest.raises((ValueError, TypeError), match=message):
        sc.select_blocks(**{"q": q, "k": k} | changes)
