"""`attention`, `merge` and `split` in PyTorch's autograd."""

import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.autograd.functional import jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import splitcore as sc
from block_masks import dense_keep
from random_calls import RandomCall
from reference import reference
from splitcore._torch.autograd import drop_in_attention


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def operands():
    return learned(2, 4, 3, 8), learned(2, 2, 5, 8), learned(2, 2, 5, 8)


def definition(q, k, v, bias=0, factors=1):
    """(out, lse) in float64. `factors` multiply the weights, as dropout does."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * q.shape[-1] ** -0.5 + bias
    return (scores.softmax(-1) * factors) @ v, scores.logsumexp(-1)


def loss(*results):
    """A number whose gradient differs from one element of the results to the next."""
    return sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in results)


def assert_same_gradients(got, expected, inputs):
    assert_close(grad(got, inputs), grad(expected, inputs), rtol=1e-4, atol=2e-5)


class SmallCall(RandomCall):
    dtypes = (np.float32,)
    widths = (3, 8)
    v_widths = (5,)
    query_limits = (1, 6)
    key_limits = (5, 12)


def calls_with_gradients(count):
    """The first random calls that use no pages, shared prefix or quantisation."""
    calls = map(SmallCall, itertools.count())
    refused = {"page_table", "shared_prefix"}
    usable = (each for each in calls if each.format is None and not refused & each.options.keys())
    return itertools.islice(usable, count)


@pytest.mark.parametrize("attend", [sc.attention, drop_in_attention])
def test_random_calls_have_the_derivatives_of_the_reference(attend):
    """Compares derivatives along a random direction with differences of the float64 reference."""
    has_second = attend is drop_in_attention
    for call in calls_with_gradients(60):
        options, rng = call.options, call.rng
        arrays = {"q": call.q, "k": call.k, "v": call.v}
        arrays |= {name: options[name] for name in ("bias", "sinks") if name in options}
        arrays |= dict(zip(("q_extra", "k_extra"), options.get("qk_extra", ()), strict=False))
        points = [np.array(x, np.float32) for x in arrays.values()]
        steps = [rng.standard_normal(x.shape) for x in points]

        def run(function, values, names=tuple(arrays), options=options, **more):
            given = dict(zip(names, values, strict=True))
            if "q_extra" in given:
                given["qk_extra"] = given.pop("q_extra"), given.pop("k_extra")
            return function(**options | given, **more)

        d_results = [rng.standard_normal(x.shape, np.float32) for x in run(reference, points)]
        losses = []
        for distance in (-1e-4, 0, 1e-4):
            moved = [x + distance * step for x, step in zip(points, steps, strict=True)]
            pairs = zip(run(reference, moved), d_results, strict=True)
            losses.append(sum((np.nan_to_num(x, neginf=0) * d).sum() for x, d in pairs))

        inputs = [torch.tensor(x, requires_grad=True) for x in points]
        results = run(attend, inputs, return_lse=True)
        found = grad(results, inputs, [*map(torch.tensor, d_results)], create_graph=has_second)
        slope = sum((x * torch.tensor(step)).sum() for x, step in zip(found, steps, strict=True))
        assert slope.item() == pytest.approx((losses[2] - losses[0]) / 2e-4, rel=1e-4, abs=1e-3)
        if has_second:
            found = grad(slope, inputs, materialize_grads=True)
            bend = sum((x.numpy() * step).sum() for x, step in zip(found, steps, strict=True))
            expected = (losses[2] - 2 * losses[1] + losses[0]) / 1e-8
            assert bend == pytest.approx(expected, rel=1e-3, abs=1e-2)


@pytest.mark.parametrize("used", [0, 1], ids=["out", "lse"])
@pytest.mark.parametrize("index", range(4))
def test_one_input_and_one_result(index, used):
    q, k, v, bias = inputs = [x.detach() for x in (*operands(), learned(3, 5))]
    x = inputs[index].requires_grad_()
    got = sc.attention(q, k, v, bias=bias, return_lse=True)[used]
    expected = definition(q, k, v, bias)[used] + 0 * x.sum()
    assert_same_gradients(loss(got), loss(expected), x)


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_bfloat16_under_autocast(out_dtype):
    inputs = [x.detach().bfloat16().requires_grad_() for x in operands()]
    with torch.autocast("cpu"):
        out = sc.attention(*inputs, out_dtype=out_dtype)
        found = grad(out.sum(), inputs)
    assert out.dtype == (out_dtype or torch.bfloat16)
    assert_close(found, grad(definition(*inputs)[0].sum(), inputs), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("attend", [sc.attention, drop_in_attention])
def test_dropout_follows_pytorchs_generator(attend):
    q, k, v = operands()
    torch.manual_seed(1)
    kept = attend(q, k, torch.eye(5).expand(2, 2, 5, 5), dropout=0.4).detach() != 0
    assert 0.4 < kept.float().mean() < 0.8
    for create_graph in (False, True):
        torch.manual_seed(1)
        found = grad(loss(attend(q, k, v, dropout=0.4)), (q, k, v), create_graph=create_graph)
        assert_close(found, grad(loss(definition(q, k, v, factors=kept / 0.6)[0]), (q, k, v)))
    assert not torch.equal(attend(q, k, v, dropout=0.4), attend(q, k, v, dropout=0.4))


@pytest.mark.parametrize("attend", [sc.attention, drop_in_attention])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(attend, reentrant):
    def layer(x):
        return attend(x, 2 * x, x, dropout=0.3, mask=sc.Mask(keep=x[:, :1, :, :3] > -1)).sin()

    found = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x = learned(2, 4, 3, 8)
        run(run(x)).sum().backward()
        found.append(x.grad)
    assert torch.equal(*found)


def test_hooks_see_every_saved_tensor_and_the_graph_can_be_kept():
    q, k, v = operands()
    keep, slopes = torch.rand(3, 5) < 0.8, torch.rand(4)
    options = {"mask": sc.Mask(keep=keep), "alibi_slopes": slopes}
    expected = grad(loss(sc.attention(q, k, v, **options)), (q, k, v))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        out = sc.attention(q, k, v, **options)
    total = loss(out)
    for x in (q, k, v, keep, slopes, out):
        x.detach().zero_()
    assert_close(grad(total, (q, k, v), retain_graph=True), expected, rtol=0, atol=0)
    assert_close(grad(total, (q, k, v)), expected, rtol=0, atol=0)


def other_inputs():
    return {
        "bias": torch.randn(3, 5),
        "sinks": torch.randn(4),
        "alibi_slopes": torch.rand(4),
        "keep": torch.rand(3, 5) < 0.8,
        "tree": torch.rand(1, 3, 3) < 0.8,
        "kv_lens": torch.tensor([5, 4]),
        "scale": torch.tensor(0.3),
    }


def attend_with(q, k, v, keep, tree, **options):
    return sc.attention(q, k, v, mask=sc.Mask(keep=keep, tree=tree), **options)


@pytest.mark.parametrize("name", ["q", "v", "out", "bias", "sinks", "alibi_slopes", "keep", "tree"])
def test_a_tensor_changed_in_place_is_noticed(name):
    tensors = dict(zip("qkv", operands(), strict=True)) | other_inputs()
    out = attend_with(**tensors)
    total = out.sum()
    (tensors | {"out": out})[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_numbers_lists_and_numpy_arrays_may_change_before_the_backward_pass():
    (q, k, v), tensors = operands(), other_inputs()
    expected = grad(loss(attend_with(q, k, v, **tensors)), q)
    arrays = {name: x.numpy().copy() for name, x in tensors.items()} | {
        "v": v.detach().numpy().copy()
    }
    lists = {name: tensors[name].tolist() for name in ("sinks", "alibi_slopes", "kv_lens")}
    numbers = {name: tensors[name].clone() for name in ("kv_lens", "scale")}
    for given in (arrays, lists, numbers):
        total = loss(attend_with(**{"q": q, "k": k, "v": v} | tensors | given))
        for x in given.values():
            x[slice(None) if given is lists else ...] = [0] * len(x) if given is lists else 0
        assert_close(grad(total, q), expected, rtol=0, atol=0)


def test_constants_made_in_inference_mode():
    q, k, v = operands()
    with torch.inference_mode():
        keep = torch.ones(3, 5, dtype=torch.bool).tril().expand(2, 4, 3, 5)
    expected = definition(q, k, v, keep.double().log())[0]
    assert_same_gradients(loss(sc.attention(q, k, v, mask=sc.Mask(keep=keep))), loss(expected), q)


@pytest.mark.parametrize("shape", [(2, 2, 2, 3), (4, 1, 3), (2, 1)])
def test_block_masks_have_first_and_second_derivatives(shape):
    inputs = operands()
    blocks = torch.rand(shape) < 0.5
    blocks[..., 0] = True
    mask = sc.Mask(blocks=blocks, block_size=2)
    bias = torch.tensor(dense_keep(blocks.numpy(), 2, 4, 3, 5)).double().log()

    def penalty(out):
        return grad(out.square().sum(), inputs[0], create_graph=True)[0].square().sum()

    got, expected = drop_in_attention(*inputs, mask=mask), definition(*inputs, bias)[0]
    assert_close(grad(penalty(got), inputs), grad(penalty(expected), inputs), rtol=1e-4, atol=1e-3)
    total = loss(sc.attention(*inputs, mask=mask))
    assert_same_gradients(total, loss(definition(*inputs, bias)[0]), inputs)

    total = loss(sc.attention(*inputs, mask=mask))
    blocks.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_a_second_derivative_is_refused_even_beside_other_terms():
    q, k, v = operands()
    (d_q,) = grad(sc.attention(q, k, v).sum() + (q**3).sum(), q, create_graph=True)
    assert_close(d_q, grad(definition(q, k, v)[0].sum() + (q**3).sum(), q)[0])
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad(d_q.sum(), q)


def test_a_drop_ins_second_derivative_with_one_tensor_as_three_inputs():
    x = learned(1, 2, 3, 8)

    def penalty(out):
        return grad(out.square().sum(), x, create_graph=True)[0].square().sum()

    got, expected = drop_in_attention(x, x, x.sin()), definition(x, x, x.sin())[0]
    assert_close(grad(penalty(got), x), grad(penalty(expected), x), rtol=1e-4, atol=1e-3)


def in_two_parts(q, k, v):
    plan = sc.plan_split(v.shape, v.dtype, [2, 0, 3], 2)
    pairs = zip(sc.split(k, [2, 0, -1], -2), plan.run(v), strict=True)
    return sc.merge(*zip(*[sc.attention(q, *pair, return_lse=True) for pair in pairs], strict=True))


def test_split_attend_and_merge():
    inputs = operands()
    assert_same_gradients(loss(*in_two_parts(*inputs)), loss(*definition(*inputs)), inputs)


def test_batched_gradients():
    inputs = operands()
    expected = jacobian(lambda *x: tuple(y.float() for y in definition(*x)), inputs)
    assert_close(jacobian(in_two_parts, inputs, vectorize=True), expected)
    _, lse = in_two_parts(*inputs)
    rows = torch.vmap(lambda d_lse: grad(lse, inputs[0], d_lse))(torch.eye(24).view(24, 2, 4, 3))
    assert_close(rows[0], expected[1][0].flatten(0, 2))


def test_merge_and_split_have_second_derivatives():
    x = learned(2, 3, 5)

    def penalty(out):
        return grad(loss(out.square()), x, create_graph=True)[0].square().sum()

    outs, lses = sc.split(x, [4, 1], -1)
    got, _ = sc.merge(outs.unbind(), lses[..., 0].unbind())
    expected = (x.double()[..., :4] * x.double()[..., 4:].softmax(0)).sum(0)
    assert_close(grad(penalty(got), x), grad(penalty(expected), x), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # Forward mode loads TorchScript.
def test_what_has_no_gradient_is_refused_before_anything_is_written():
    q, k, v = operands()
    out, lse = torch.zeros(2, 4, 3, 8), torch.zeros(2, 4, 3)
    pages = {"page_table": [[0], [1]], "kv_lens": [5, 5]}
    for call, message in [
        (lambda: sc.attention(q, k, v, out=out), "out is given"),
        (lambda: sc.split(q, [2], out=[out]), "out is given"),
        (lambda: sc.attention(q, k, v, alibi_slopes=learned(4)), "alibi_slopes requires gradients"),
        (lambda: sc.attention(q, k, v, scale=learned()), "scale requires gradients"),
        (lambda: sc.attention(q, k, v, **pages), "page"),
        (lambda: sc.attention(q, k, v, compute="int8"), "int8"),
        (lambda: sc.attention(out.numpy(), k, v), "q is a ndarray"),
        (lambda: sc.attention(q, None, v), "k is a NoneType"),
        (lambda: sc.attention(q, k, v, qk_extra=q), "expected a pair"),
        (lambda: sc.attention(q, k, v, mask=lse), "expected a splitcore.Mask"),
        (lambda: sc.merge([q, out.numpy()], [lse, lse]), r"outs\[1\] is a ndarray"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not out.any()
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode tangent"):
        sc.attention(q, forward_ad.make_dual(k, k), v)
