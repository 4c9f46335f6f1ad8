"""Bad input gets an error that names its cause, and nothing is written."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import splitcore as sc
from arrays import normal, qkv

Q, K, V = qkv(4, 8, heads=4, kv_heads=2, batch=2)
PACKED = {"layout": "thd", "q": normal(5, 4, 16), "k": normal(9, 2, 16), "v": normal(9, 2, 16)}
PAGED = {"k": normal(4, 2, 4, 16), "v": normal(4, 2, 4, 16), "kv_lens": [5, 3]}


def huge(*shape):
    return np.broadcast_to(np.float32(0), shape)


BAD_VALUES = [
    ({"layout": "sbhd"}, "layout is 'sbhd'"),
    ({"compute": "fast"}, "compute is 'fast'"),
    ({"q": Q[0]}, r"q has shape \[4, 4, 16\]; expected 4 axes"),
    ({"k": K[:, :0], "v": V[:, :0]}, "KV heads is 0"),
    ({"q": Q[:, :3]}, "q has 3 heads; expected a multiple of the 2"),
    ({"k": K[:1], "v": V[:1]}, "k has batch size 1; expected q's 2"),
    ({"k": K[..., :8]}, "k has width 8; expected q's 16"),
    ({"v": V[:, :, :7]}, "v has token count 7; expected k's 8"),
    ({"v": V[..., :0]}, "v has width 0"),
    ({"v": huge(2, 2, 8, 1025)}, "v has width 1025; expected 1 to 1024"),
    ({"v": huge(2, 2, 8, 2**40)}, "v has width 1099511627776"),
    ({"k": huge(2, 2, 2**31, 16), "v": huge(2, 2, 2**31, 16)}, "k has 2147483648 tokens"),
    ({"kv_lens": [8, -1]}, r"kv_lens\[1\] is -1; expected 0 to 8"),
    ({"kv_lens": [9, 8]}, r"kv_lens\[0\] is 9; expected 0 to 8"),
    ({"kv_lens": [2**63, 1]}, "kv_lens is 9223372036854775808"),
    ({"kv_lens": [8]}, "kv_lens has 1 entries"),
    ({"q_starts": [0, 5]}, r"q_starts\[1\] is 5"),
    ({"kv_starts": [0, 3], "kv_lens": [8, 6]}, r"kv_starts\[1\] \+ kv_lens\[1\] is 9"),
    ({**PACKED, "kv_lens": [9]}, "q_lens is missing"),
    ({**PACKED, "q_lens": [2, 2], "kv_lens": [4, 5]}, "q_lens adds up to 4; expected the 5"),
    ({**PACKED, "q_lens": [5], "kv_lens": [9], "kv_starts": [0]}, "kv_starts was given"),
    ({**PAGED, "page_table": [[0, 4], [1, 0]]}, r"page_table\[0, 1\] is 4; expected .* 4 pages"),
    ({**PAGED, "page_table": [[0, 1], [-1, 0]]}, r"page_table\[1, 0\] is -1"),
    ({**PAGED, "page_table": [[0], [1]]}, r"kv_lens\[0\] is 5; expected 0 to 4"),
    ({**PAGED, "page_table": [[0, 1]]}, r"page_table has shape \[1, 2\]"),
    ({**PAGED, "page_table": [[0, 1], [2, 3]], "kv_lens": None}, "kv_lens is missing"),
    ({"scale": np.nan}, "scale is nan"),
    ({"scale": 1e300}, "scale is inf"),
    ({"softcap": 0}, "softcap is 0"),
    ({"softcap": -1}, "softcap is -1"),
    (
        {"bias": normal(4, 7)},
        r"bias has shape \[4, 7\]; expected it to broadcast to \[2, 4, 4, 8\]",
    ),
    ({"bias": normal(1, 2, 4, 4, 8)}, "bias has shape"),
    ({"sinks": [1, 2]}, r"sinks has shape \[2\]; expected \[4\]"),
    ({"alibi_slopes": normal(3, 4)}, r"alibi_slopes has shape \[3, 4\]; expected \[2, 4\]"),
    ({"mask": sc.Mask(left=[1, 2, 3])}, "mask.left has 3 entries"),
    ({"mask": sc.Mask(prefix=-1)}, "mask.prefix is -1"),
    ({"mask": sc.Mask(keep=np.ones((3, 1, 1), bool))}, "mask.keep has shape"),
    ({"mask": sc.Mask(tree=np.ones((1, 3, 3), bool))}, r"mask.tree .*expected \[2 or 1, 4, 4\]"),
    ({"shared_prefix": (K, V)}, r"shared_prefix\[0\] has batch size 2"),
    ({"shared_prefix": (K[:1], V[:1, :, :3])}, r"shared_prefix\[1\] has token count 3"),
    ({"qk_extra": (Q, K[..., :3])}, r"qk_extra\[1\] has width 3"),
]

BAD_TYPES = [
    ({"q": Q.tolist()}, "q is a list"),
    ({"v": None}, "v is a NoneType"),
    ({"q": Q.astype(np.float64)}, "q has dtype float64"),
    ({"q": Q.astype(np.complex64)}, "q has dtype complex64"),
    ({"q": Q.astype(object)}, "q does not export"),
    ({"k": K.astype(np.float16)}, "k has dtype float16; expected float32"),
    ({"k": K.astype(np.int8)}, "k has dtype int8"),
    ({"q": np.ma.masked_array(Q, Q > 0)}, "q is a masked array"),
    ({"bias": np.ones((4, 8), bool)}, "bias has dtype bool"),
    ({"mask": sc.Mask(keep=np.ones((4, 8), np.float32))}, "mask.keep has dtype float32"),
    ({"mask": np.ones((4, 8), bool)}, "expected a splitcore.Mask"),
    ({"kv_lens": [1.0, 2.0]}, "an entry of kv_lens is 1.0"),
    ({"q_lens": 3}, "q_lens is 3; expected one integer for each"),
    ({"kv_lens": np.ones((2, 2), int)}, r"an entry of kv_lens is \[1, 1\]"),
    ({"kv_lens": np.ma.masked_array([1, 2], [0, 1])}, "an entry of kv_lens is None"),
    ({"kv_lens": np.ones(2, bool)}, "an entry of kv_lens is True"),
    ({"scale": np.complex64(1)}, "scale is"),
    ({"scale": np.ones(2)}, "scale is"),
    ({"scale": "1"}, "scale is '1'"),
    ({"out_dtype": "float16"}, "out_dtype is float16"),
    ({"shared_prefix": K}, "shared_prefix is a ndarray; expected a pair"),
    ({**PAGED, "page_table": np.zeros((2, 2), np.float32)}, "page_table has dtype float32"),
]


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [(ValueError, *case) for case in BAD_VALUES] + [(TypeError, *case) for case in BAD_TYPES],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(error, changes, message):
    options = {"q": Q, "k": K, "v": V, **changes}
    arrays = [options.pop(name) for name in "qkv"]
    out = np.full(np.shape(arrays[0]), 7, np.float32)
    for destination in (None, out):
        with pytest.raises(error, match=message):
            sc.attention(*arrays, out=destination, **options)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((2, 4, 4, 8), np.float32), ValueError, r"out has shape \[2, 4, 4, 8\]"),
        (np.zeros(Q.shape, np.float16), TypeError, "out has dtype float16"),
        (huge(*Q.shape), ValueError, "out is read-only"),
        (as_strided(Q.copy(), strides=(0, 256, 64, 4)), ValueError, "out overlaps itself"),
        (Q, ValueError, "out overlaps q"),
        (V.reshape(Q.shape)[::-1], ValueError, "out overlaps v"),
        (np.zeros(Q.shape, ">f4"), ValueError, "out is misaligned or byte-swapped"),
    ],
)
def test_bad_outputs(out, error, message):
    before = out.copy()
    with pytest.raises(error, match=message):
        sc.attention(Q, K, V, out=out)
    np.testing.assert_array_equal(out, before)


@st.composite
def views_of(draw, memory):
    cuts = []
    for size, wanted in zip(memory.shape, (1, 2, 2, 3), strict=True):
        step = draw(st.integers(1, 2))
        start = draw(st.integers(0, size - (wanted - 1) * step - 1))
        cuts.append(slice(start, start + (wanted - 1) * step + 1, step))
    view = memory[tuple(cuts)]
    return view[:, ::-1] if draw(st.booleans()) else view


@given(st.data())
def test_only_a_real_overlap_is_refused(data):
    memory = normal(1, 4, 5, 8)
    q, out = data.draw(views_of(memory)), data.draw(views_of(memory))
    k = normal(1, 2, 4, 3)
    if np.shares_memory(q, out):
        with pytest.raises(ValueError, match="out overlaps q"):
            sc.attention(q, k, k, out=out)
    else:
        np.testing.assert_array_equal(sc.attention(q, k, k, out=out), sc.attention(q, k, k))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"align": "left"}, ValueError, "align is 'left'"),
        ({"left": 1.5}, TypeError, "mask.left is 1.5"),
        ({"offset": None}, TypeError, "mask.offset is None"),
        ({"right": 2**64}, ValueError, "mask.right is 18446744073709551616"),
    ],
)
def test_bad_masks(fields, error, message):
    with pytest.raises(error, match=message):
        sc.Mask(**fields)


@pytest.mark.parametrize("name", ["f8", "f16", "i4", "i8", "u4", "u8", "float", "int"])
def test_a_dtype_name_that_numpy_would_misread_is_refused(name):
    calls = [
        lambda: sc.plan_split((4, 6), name, pieces=2),
        lambda: sc.plan(q_lens=[1], kv_lens=[1], q_heads=1, kv_heads=1, head_dim=8, dtype=name),
        lambda: sc.attention(*qkv(1, 1), out_dtype=name),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=f"dtype is '{name}', .* 'float16', .* 'int8'"):
            call()


@pytest.mark.parametrize("dtype", ["int64", "<i8", np.int64, np.dtype("i8")])
def test_other_ways_to_name_a_dtype_are_numpys(dtype):
    assert sc.plan_split([4], dtype, pieces=2).run(np.arange(4))[1].tolist() == [2, 3]
