"""The guarantees and errors of `attention_backward` that need no autograd to check."""

import dataclasses

import numpy as np
import pytest

import splitcore as sc
from arrays import DTYPES, assert_same_bits, normal, qkv


def backward(q, k, v, d_out=None, **options):
    out, lse = sc.attention(q, k, v, return_lse=True, **options)
    d_out = normal(*out.shape, dtype=out.dtype, seed=9) if d_out is None else d_out
    return sc.attention_backward(q, k, v, out, lse, d_out, **options)


def assert_same_gradients(a, b):
    for name in (field.name for field in dataclasses.fields(a)):
        if getattr(a, name) is not None:
            assert_same_bits(getattr(a, name), getattr(b, name))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "dropout": 0.2, "seed": 1}])
def test_hidden_keys_and_rows_get_zero_and_change_nothing(dtype, poison, options):
    q, k, v = qkv(40, 150, dtype=dtype)
    d_out = normal(*q.shape, dtype=dtype, seed=9)
    keep = np.ones((40, 150), bool)
    keep[:, [0, 77, 149]] = keep[[5, 39]] = False
    options = options | {"mask": sc.Mask(keep=keep), "bias": normal(40, 150), "sinks": normal(2)}
    clean = backward(q, k, v, d_out, **options)
    k[:, :, [0, 77, 149]] = v[:, :, [0, 77, 149]] = q[:, :, [5, 39]] = poison
    d_out[:, :, [5, 39]] = options["bias"][~keep] = poison
    gradients = backward(q, k, v, d_out, **options)
    assert_same_gradients(gradients, clean)
    for hidden in (gradients.k[:, :, [0, 77, 149]], gradients.v[:, :, [0, 77, 149]]):
        assert (hidden == 0).all()
    assert (gradients.q[:, :, [5, 39]] == 0).all()
    assert (gradients.bias[~keep] == 0).all()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_a_visible_nan_reaches_exactly_the_gradients_that_depend_on_it(name):
    arrays = dict(zip("qkv", qkv(60, 60, heads=1), strict=True), d_out=normal(1, 1, 60, 16))
    arrays[name][0, 0, 30, 3] = np.nan
    gradients = backward(**arrays, mask=sc.Mask.window(4))
    rows = range(30, 31) if name in ("q", "d_out") else range(30, 35)
    keys = range(26, rows.stop)
    for gradient, tokens in [(gradients.q, rows), (gradients.k, keys), (gradients.v, keys)]:
        expected = [] if name == "v" and gradient is gradients.v else list(tokens)
        assert np.flatnonzero(np.isnan(gradient[0, 0]).any(-1)).tolist() == expected


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("bias", [-1e9, 1e9, np.finfo(np.float32).min])
def test_a_huge_bias_on_a_whole_row_leaves_equal_weights(bias):
    q, k, v = qkv(20, 50)
    d_out = np.ones_like(q)
    gradients = backward(q, k, v, d_out, bias=np.full((20, 50), bias, np.float32))
    np.testing.assert_allclose(gradients.v, 20 / 50, rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_with_one_key_gives_its_score_no_gradient(dtype):
    q, k, v = qkv(100, 100, width=64, dtype=dtype)
    gradients = backward(q, k, v, mask=sc.Mask.window(0), dropout=0.3, seed=0)
    assert (gradients.q == 0).all()
    assert (gradients.k == 0).all()


def test_the_same_call_gives_the_same_bits():
    sc.set_num_threads(7)
    q, k, v = qkv(150, 700, width=128, heads=4, kv_heads=1)
    options = {"bias": normal(4, 1, 700), "sinks": normal(4), "dropout": 0.1, "seed": 5}
    first = backward(q, k, v, **options)
    for _ in range(3):
        assert_same_gradients(backward(q, k, v, **options), first)


def test_batch_invariant_gradients_depend_on_their_sequence_alone():
    q, k, v = qkv(120, 800, width=128, heads=2, kv_heads=1, batch=2)
    d_out = normal(*q.shape, seed=9)
    options = {"batch_invariant": True, "mask": sc.Mask.causal()}
    sc.set_num_threads(1)
    alone = backward(q[1:], k[1:], v[1:], d_out[1:], **options)
    sc.set_num_threads(16)
    together = backward(q, k, v, d_out, kv_lens=[33, 800], **options)
    for name in "qkv":
        assert_same_bits(getattr(together, name)[1:], getattr(alone, name))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_calls_give_zeros(batch, queries, keys):
    q, k, v = qkv(queries, keys, batch=batch)
    gradients = backward(q, k, v, bias=normal(queries, keys), sinks=[1.0, 2.0])
    for gradient, shape in [
        (gradients.q, q.shape),
        (gradients.k, k.shape),
        (gradients.bias, (queries, keys)),
        (gradients.sinks, (2,)),
    ]:
        np.testing.assert_array_equal(gradient, np.zeros(shape, np.float32), strict=True)
    assert gradients.q_extra is gradients.k_extra is None


Q, K, V = qkv(2, 3)
LSE = np.zeros((1, 2, 2), np.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"out": Q[:, :, :1]}, ValueError, r"^out has shape \[1, 2, 1, 16\]"),
        ({"out": Q.astype(np.float16)}, TypeError, "^out has dtype float16"),
        ({"lse": LSE[0]}, ValueError, "^lse has shape"),
        ({"lse": LSE.astype(np.float64)}, TypeError, "^lse has dtype float64"),
        ({"lse": None}, TypeError, "^lse is a NoneType"),
        ({"d_out": K}, ValueError, "^d_out has shape"),
        ({"d_out": Q.astype(np.float16)}, TypeError, "^d_out has dtype float16"),
        ({"d_lse": Q}, ValueError, "^d_lse has shape"),
        ({"out_dtype": "float16"}, TypeError, "as out_dtype says"),
        ({"dropout": 0.1}, ValueError, "with no seed"),
        ({"causal": True}, TypeError, "unexpected keyword argument 'causal'"),
        ({"page_table": [[0]], "kv_lens": [3]}, ValueError, "^page_table .* no gradient"),
        ({"shared_prefix": (K, V)}, ValueError, "^shared_prefix .* no gradient"),
        ({"compute": "int8"}, ValueError, '^compute is "int8", which has no gradient'),
        ({"v": sc.quantize(V, "int8")}, ValueError, "^v is a quantised operand"),
    ],
)
def test_bad_input_is_refused_by_name(change, error, message):
    arguments = {"q": Q, "k": K, "v": V, "out": Q, "lse": LSE, "d_out": Q} | change
    with pytest.raises(error, match=message):
        sc.attention_backward(**arguments)
