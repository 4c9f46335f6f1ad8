"""splitcore.distributed on real processes. Functions named `on_...` run on every rank."""

import contextlib
import io
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import splitcore as sc
from arrays import DTYPES, assert_same_bits, normal, qkv, scrambled
from reference import assert_accurate, reference, visible_pairs
from repository import ROOT
from splitcore import distributed as scd
from splitcore._bench import distributed as benchmark
from splitcore._distributed import decode, ring, ring_backward, ring_steps
from splitcore._distributed.ranks import Ranks
from world import TIMEOUT_SECONDS, World

CAUSAL = sc.Mask.causal()
OVER_SHARES = [scd.ring_attention, scd.ulysses_attention]
METHODS = [*OVER_SHARES, scd.sharded_decode]
ORDERS = ["zigzag", "contiguous"]
every_size = pytest.mark.parametrize("size", [1, 2, 3, 4])


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    """A function that returns the `World` of a given size. It is reused until a case fails."""
    started = {}

    def world_of(size):
        if size in started and not started[size].sound:
            started.pop(size).close()
        if size not in started:
            started[size] = World(size, tmp_path_factory.mktemp("world"))
        return started[size]

    yield world_of
    for world in started.values():
        world.close()


def tensors(*arguments, **keywords):
    return [torch.from_numpy(x) for x in qkv(*arguments, **keywords)]


def shares_of(arrays, order="zigzag"):
    return [scd.shard(x, 2, order=order) for x in arrays]


def uneven_share(x, axis, seed):
    """This rank's piece of x, which is cut at random places. A piece is often empty."""
    places = np.random.default_rng(seed).integers(-2, x.shape[axis] + 3, dist.get_world_size() - 1)
    return np.split(x, np.sort(places).clip(0), axis)[dist.get_rank()]


def check(
    method, q, k, v, *, group=None, order="zigzag", seed=None, disturb=lambda x: x, **options
):
    """Runs a method on the shares of whole arrays, and checks its result against float64.

    With a `seed`, the shares are contiguous and uneven, and q is cut differently from k and v.
    """
    axis = options.get("layout", "bhsd").index("s")
    if seed is None:
        shares = [scd.shard(x, axis, group=group, order=order) for x in (q, k, v)]
    else:
        order = "contiguous"
        shares = [uneven_share(x, axis, [seed, side]) for x, side in ((q, 0), (k, 1), (v, 1))]
    shares = [disturb(share) for share in shares]
    if method is scd.sharded_decode:
        result = method(disturb(q), *shares[1:], group=group, return_lse=True, **options)
    else:
        result = method(*shares, group=group, order=order, return_lse=True, **options)
        result = [scd.gather(x, axis, group=group, order=order) for x in result]
    assert (result[0].dtype, result[1].dtype) == (q.dtype, np.float32)
    assert_accurate(result, q, k, v, **options)


def random_mask(rng, batch, tokens):
    def field(low, may_be_none=True):
        if may_be_none and rng.random() < 0.25:
            return None
        return rng.integers(low, tokens // 2 + 2, batch if rng.random() < 0.3 else None)

    align = rng.choice(["top_left", "bottom_right"])
    prefix = field(0, False) if rng.random() < 0.4 else 0
    general = sc.Mask(field(-3), field(-3), str(align), field(-9, False), prefix)
    return [None, CAUSAL, sc.Mask.window(field(0)), general, general][rng.integers(5)]


@mock.patch.object(ring_steps, "_SLAB_QUERIES", 7)
def on_random_calls(method):
    rng = np.random.default_rng([dist.get_world_size(), METHODS.index(method)])
    strides = np.random.default_rng(dist.get_rank())
    for index in range(40):
        batch, kv_heads, group, width, v_width = rng.integers(1, [3, 6, 5, 20, 20]).tolist()
        queries, keys = rng.choice([0, 1, 2, 3, 7, 24, 37, 70], 2).tolist()
        keys = queries if rng.random() < 0.5 else keys
        dtype, heads = DTYPES[rng.integers(3)], kv_heads * group
        q, k, _ = qkv(queries, keys, width, heads, kv_heads, batch, dtype)
        arrays = [q, k, normal(batch, kv_heads, keys, v_width, dtype=dtype)]
        choices = {"scale": 0.4, "softcap": 1.5, "sinks": 2 + normal(heads), "layout": "bshd"}
        options = {name: value for name, value in choices.items() if rng.random() < 0.5}
        if "layout" in options:
            arrays = [x.swapaxes(1, 2) for x in arrays]
        if method is not scd.sharded_decode:
            options["mask"] = random_mask(rng, batch, keys)
        options |= {"seed": index} if index % 2 else {"order": ORDERS[index % 6 == 0]}
        check(method, *arrays, disturb=lambda share: scrambled(share, strides), **options)


@every_size
@pytest.mark.parametrize("method", METHODS)
def test_random_calls_match_float64(worlds, size, method):
    worlds(size).run(on_random_calls, method)


def on_hard_cases(method):
    for tokens in (dist.get_world_size() - 1, 301):  # The last rank's share is empty; or uneven.
        check(method, *qkv(tokens, tokens, 32, 6, 2), mask=CAUSAL, sinks=np.arange(6.0))
    for heads, kv_heads in ((1, 1), (7, 1), (9, 3), (14, 7), (20, 5)):
        check(method, *qkv(9, 9, 4, heads, kv_heads), mask=CAUSAL, sinks=normal(heads))
    check(method, *qkv(9, 9, batch=0), mask=CAUSAL)
    for left, right, offset in ((2**62, -(2**63) + 9, 2**63 - 9), (3, 2**63 - 2, -(2**63))):
        for seed in (None, 1):
            check(method, *qkv(20, 23), seed=seed, mask=sc.Mask(left, right, offset=offset))
    q, k, v = qkv(40, 40)
    k[:, :, 33], v[:, 0, 11], v[:, 1, 20] = np.nan, np.nan, np.inf
    for seed in (None, 1):
        check(method, q, k, v, seed=seed, mask=sc.Mask.window(4))


@every_size
@pytest.mark.parametrize("method", OVER_SHARES)
def test_empty_shares_odd_heads_extreme_bands_and_hidden_nans(worlds, size, method):
    worlds(size).run(on_hard_cases, method)


@torch.autocast("cpu", torch.float16)
def on_tensors(method):
    def as_array(x):
        return x.float().numpy().astype(str(x.dtype).removeprefix("torch."))

    for dtype, layout in itertools.product([torch.float32, torch.bfloat16], ["bhsd", "bshd"]):
        axis = layout.index("s")
        fused = torch.from_numpy(normal(2, 4, 21, 24)).to(dtype).transpose(2, axis)
        whole, share = fused.chunk(3, -1), scd.shard(fused, axis).chunk(3, -1)
        q = whole[0] if method is scd.sharded_decode else share[0]
        dense = [x.contiguous() for x in (q, *share[1:])]
        plain, _ = result = method(*dense, layout=layout, return_lse=True)
        assert (plain.dtype, plain.shape, plain.is_contiguous()) == (dtype, q.shape, True)
        if method is not scd.sharded_decode:
            result = [scd.gather(x, axis, order="zigzag") for x in result]
        assert_accurate([as_array(x) for x in result], *map(as_array, whole), layout=layout)
        k, v = torch.nn.Parameter(share[1]), torch._neg_view(-share[2])
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert torch.equal(method(q, k, v, layout=layout), plain)


@pytest.mark.parametrize("method", METHODS)
def test_views_parameters_lazy_signs_and_autocast_give_the_same_bits(worlds, method):
    worlds(3).run(on_tensors, method)


def on_shard_and_gather():
    dtypes = [torch.bool, torch.int16, torch.float8_e4m3fn, torch.bfloat16, torch.complex64]
    for length, dtype in zip([0, 1, 2, 9, 16], dtypes, strict=True):
        x = torch.from_numpy(normal(length, 3, 2) * 9).to(dtype).conj()
        for axis, order in itertools.product((0, 1, -1), ORDERS):
            whole = scd.gather(scd.shard(x, axis, order=order), axis, order=order)
            assert (whole.dtype, whole.shape, whole.tolist()) == (dtype, x.shape, x.tolist())
    x = normal(5, 11)
    for form in (x.astype(">f4"), np.broadcast_to(x, x.shape), np.asfortranarray(x)):
        assert_same_bits(scd.gather(scd.shard(form, 1), 1, order="zigzag"), x)
    own_run = torch.arange(10).tensor_split(dist.get_world_size())[dist.get_rank()]
    assert torch.equal(scd.shard(torch.arange(10), 0, order="contiguous"), own_run)
    return [scd.shard(torch.arange(length), 0).tolist() for length in (3, 10, 1001)]


@every_size
def test_gather_undoes_shard_and_causal_work_is_even(worlds, size):
    three, ten, many = zip(*worlds(size).run(on_shard_and_gather), strict=True)
    if size == 4:
        assert three == ([0], [1], [2], [])
        assert ten == ([0, 1, 9], [2, 3, 8], [4, 7], [5, 6])
    work = [sum(positions) for positions in many]
    assert max(work) < 1.01 * min(work)


def on_own_caches():
    rank, (q, k, v) = dist.get_rank(), qkv(1, 48, 32, 4, 2, batch=2)
    lens = [[16, 3], [0, 0], [9, 16]]  # Each rank holds the first of its 16 slots.
    keep = (np.arange(16) < np.transpose(lens)[..., None]).reshape(2, 1, 1, 48)
    options = {"sinks": normal(4), "softcap": 3.0}
    own = [x[:, :, 16 * rank : 16 * rank + 16] for x in (k, v)]
    result = scd.sharded_decode(q, *own, kv_lens=lens[rank], return_lse=True, **options)
    assert_accurate(result, q, k, v, mask=sc.Mask(keep=keep), **options)

    pools = [sc.quantize(np.concatenate(np.split(x, 2, axis=2)), "int8") for x in own]
    options.update(kv_lens=lens[rank], page_table=[[0, 2], [1, 3]], return_lse=True)
    paged = scd.sharded_decode(q, *pools, **options)
    whole = [sc.quantize(x, "int8") for x in (k, v)]
    assert_accurate(paged, q, *whole, mask=sc.Mask(keep=keep), sinks=normal(4), softcap=3.0)
    return result[0].tobytes(), paged[0].tobytes()


def test_decode_from_ragged_paged_and_quantised_caches_is_the_same_on_every_rank(worlds):
    assert len(set(worlds(3).run(on_own_caches))) == 1


def on_subgroups():
    groups = [dist.new_group(members) for members in ([1, 3], [0, 2], [1, 2, 3])]
    for seed, group in enumerate(groups):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            with pytest.raises(ValueError, match=f"group does not hold rank {dist.get_rank()}"):
                scd.gather(torch.ones(2), 0, group=group, order="zigzag")
            continue
        for method in METHODS:
            mask = {} if method is scd.sharded_decode else {"mask": CAUSAL}
            check(method, *qkv(20 + seed, 20 + seed), group=group, sinks=normal(2), **mask)
    if dist.get_rank() in (1, 3):
        with pytest.raises(ValueError, match=r"\[\*, 1\] on rank 1 and \[\*, 3\] on rank 3"):
            scd.gather(torch.ones(2, dist.get_rank()), 0, group=groups[0], order="zigzag")


def test_subgroups(worlds):
    worlds(4).run(on_subgroups)


def on_other_cuts(method):
    q, k, v = qkv(12, 12)
    own = [slice(0, 9), slice(9, 9), slice(9, 12)][dist.get_rank()]
    shares = [x[:, :, own] for x in (q, k, v)]
    np.testing.assert_allclose(method(*shares), reference(q, k, v)[0][:, :, own], atol=1e-5)
    lengths = re.escape("have lengths [9, 0, 3]; expected [4, 4, 4]")
    with pytest.raises(ValueError, match=f"shares of q {lengths}"):
        method(*shares, mask=CAUSAL, order="zigzag")
    with pytest.raises(ValueError, match=f"shares of k {lengths}"):
        method(scd.shard(q, 2), *shares[1:], mask=CAUSAL, order="zigzag")
    with pytest.raises(ValueError, match=f"shares of x {lengths}"):
        scd.gather(shares[0], 2, order="zigzag")


@pytest.mark.parametrize("method", OVER_SHARES)
def test_uneven_shares_need_no_order_without_a_mask_and_cannot_be_zigzag(worlds, method):
    worlds(3).run(on_other_cuts, method)


def on_chunks(method):
    whole = qkv(24, 24)
    shares = [torch.from_numpy(x).chunk(dist.get_world_size(), 2)[dist.get_rank()] for x in whole]
    what_to_pass = "order is missing; expected order='zigzag' for .* or order='contiguous' if"
    for mask in (CAUSAL, sc.Mask.window(3), sc.Mask()):
        with pytest.raises(ValueError, match=what_to_pass):
            method(*shares, mask=mask)
        result = method(*shares, mask=mask, order="contiguous", return_lse=True)
        with pytest.raises(ValueError, match=what_to_pass):
            scd.gather(result[0], 2)
        result = [scd.gather(x, 2, order="contiguous").numpy() for x in result]
        assert_accurate(result, *whole, mask=mask)


@every_size
@pytest.mark.parametrize("method", OVER_SHARES)
def test_chunks_are_right_with_their_order_and_refused_without(worlds, size, method):
    worlds(size).run(on_chunks, method)


def on_different_queries():
    for dtype in (torch.float32, torch.bfloat16):
        q, k, v = (x.to(dtype) for x in tensors(3, 8))
        expected = scd.sharded_decode(q, k, v)
        nudged, swapped = q.clone(), q.clone()
        nudged.view(torch.int16)[0, 1, 2, 4] ^= 1  # The last bit of one element.
        swapped[0, 1, 2] = q[0, 1, 2].flip(0)
        for other in (nudged, swapped):
            own = other if dist.get_rank() == 1 else q
            with pytest.raises(ValueError, match=r"checksum of q's values is \d+ on rank 0 and"):
                scd.sharded_decode(own, k, v)
            with mock.patch.object(decode, "_host_checksum", return_value=None):  # As on a GPU.
                out, lse = scd.sharded_decode(own, k, v, return_lse=True)
            assert lse.isnan().nonzero().tolist() == [[0, 1, 2]]
            assert out[0, 1, 2].isnan().all()
            out[0, 1, 2] = expected[0, 1, 2]
            assert torch.equal(out, expected)


def test_decode_notices_when_the_ranks_queries_differ(worlds):
    worlds(3).run(on_different_queries)


def on_one_rank_differing(method):
    good = named_tensors(4, 4)
    q, v = good["q"], good["v"]
    mismatches = [
        (named_tensors(4, 4, batch=3), "the batch size is 1 on rank 0 and 3"),
        ({"q": q.repeat(1, 2, 1, 1), "sinks": None}, "q's head count is 2 on rank 0 and 4"),
        (named_tensors(4, 4, kv_heads=1), "k's head count is 2 on rank 0 and 1"),
        (named_tensors(4, 4, width=8), "q's width is 16 on rank 0 and 8"),
        ({"v": v[..., :5]}, "v's width is 16 on rank 0 and 5"),
        (
            named_tensors(4, 4, dtype=np.float16),
            "q's dtype is torch.float32 on rank 0 and torch.float16",
        ),
        ({"layout": "bshd", "sinks": None}, "layout is bhsd on rank 0 and bshd"),
        ({"scale": 0.5}, "scale is None on rank 0 and 0.5"),
        ({"softcap": 2}, "softcap is None on rank 0 and 2.0"),
        ({"sinks": [1, 2]}, "sinks is [1.0, 1.0] on rank 0 and [1.0, 2.0]"),
    ]
    faults = [
        ({"q": None}, TypeError, "q is a NoneType"),
        ({"q": q[0]}, ValueError, "q has "),
        ({"q": q.double()}, TypeError, "q has dtype float64"),
        ({"v": v[:, :, :3]}, ValueError, "v has token count 3"),
        ({"layout": "thd"}, ValueError, "layout is 'thd'"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"sinks": [1.0]}, ValueError, "sinks has shape"),
        ({"sinks": [1.0, np.inf]}, ValueError, "sinks holds +inf"),
    ]
    learned = {name: x.clone().requires_grad_() for name, x in good.items()}
    learned["sinks"] = torch.ones(2, requires_grad=True)
    if method is scd.sharded_decode:
        for name, x in learned.items():
            faults.append(({name: x}, ValueError, f"{name} requires gradients, which sharded_"))
        mismatches.append(({"q": q[:, :, :1]}, "q's token count is 4 on rank 0 and 1"))
        faults.append(({"kv_lens": [5]}, ValueError, "kv_lens[0] is 5"))
        faults.append(({"kv_lens": [4], "page_table": [[7]]}, ValueError, "page_table"))
    else:
        for name, x in learned.items():
            text = f"what needs a gradient is nothing on rank 0 and [{name}]"
            mismatches.append(({name: x}, text))
        with torch.inference_mode():
            frozen = v.clone()
        faults.append(({"q": learned["q"], "v": frozen}, ValueError, "v was made in inference"))
        faults.append(({"q": q.numpy(), "v": learned["v"]}, ValueError, "q is a NumPy array"))
        faults.append(({"scale": torch.ones((), requires_grad=True)}, ValueError, "scale requires"))
        good["order"] = "zigzag"
        mismatches.append(({"order": "contiguous"}, "order is zigzag on rank 0 and contiguous"))
        mismatches.append(({"order": None}, "order is zigzag on rank 0 and None"))
        faults.append(({"order": "striped"}, ValueError, "order is 'striped'"))
        faults.append(({"order": None, "mask": CAUSAL}, ValueError, "order is missing"))
        mismatches.append(({"mask": CAUSAL}, "mask.right is None on rank 0 and 0"))
        mismatches.append(({"return_lse": True}, "return_lse is False on rank 0 and True"))
        faults.append(({"mask": q > 0}, TypeError, "mask is a Tensor"))
        faults.append(({"mask": sc.Mask(keep=q > 0)}, ValueError, "mask.keep was given"))
        faults.append(({"mask": sc.Mask([1, 2])}, ValueError, "mask.left has 2 entries"))

    is_odd = dist.get_rank() == 1
    cases = [(change, ValueError, f"{text} on rank 1;") for change, text in mismatches]
    cases += [(c, kind, text if is_odd else f"on rank 1, {text}") for c, kind, text in faults]
    for change, kind, text in cases:
        with pytest.raises(kind, match=f"^{re.escape(text)}"):
            method(**good | {"sinks": torch.ones(2)} | (change if is_odd else {}))
    with pytest.raises(ValueError, match=f"called is {method.__name__} on rank 0 and gather on"):
        scd.gather(q, 2, order="zigzag") if is_odd else method(**good)
    check(method, *qkv(9, 9))  # The group is still in step.


@pytest.mark.parametrize("method", METHODS)
def test_every_rank_raises_when_one_differs_or_is_wrong(worlds, method):
    worlds(3).run(on_one_rank_differing, method)


def on_bad_shards():
    x = torch.ones(2, 2)
    for odd, axis, text in [
        (x, 1, "axis is 0 on rank 0 and 1 on rank 1"),
        (x[0], 0, r"x's shape is \[\*, 2\] on rank 0 and \[\*\] on rank 1"),
        (x.int(), 0, "x's dtype is torch.float32 on rank 0 and torch.int32 on rank 1"),
        (x, 2, "axis is 2; expected one of x's 2 axes"),
        (torch.nn.Parameter(x), 0, r"needs a gradient is nothing on rank 0 and \[x\] on rank 1"),
    ]:
        with pytest.raises(ValueError, match=text):
            scd.gather(*((odd, axis) if dist.get_rank() else (x, 0)), order="zigzag")
    with pytest.raises(ValueError, match="order is zigzag on rank 0 and contiguous on rank 1"):
        scd.gather(x, 0, order=ORDERS[dist.get_rank()])
    with pytest.raises(ValueError, match="order is missing"):
        scd.gather(x, 0, order=["zigzag", None][dist.get_rank()])
    with pytest.raises(ValueError, match="order is 'Zigzag'"):
        scd.shard(x, 0, order="Zigzag")
    assert scd.gather(x, 0, order="contiguous").shape == (4, 2)  # The group is still in step.
    for bad, group, text in [
        ([1, 2], None, "x is a list"),
        (x.to_sparse(), None, "x has layout torch.sparse_coo"),
        (np.array(["a"]), None, "x has dtype <U1"),
        (x, [0, 1], r"group is \[0, 1\]"),
    ]:
        with pytest.raises(TypeError, match=text):
            scd.shard(bad, 0, group=group)


def test_shard_and_gather_refuse_bad_input(worlds):
    worlds(2).run(on_bad_shards)


def float64_results(q, k, v, sinks=None, mask=None, scale=None, softcap=None):
    """Differentiable (out, lse) of "bhsd" tensors, from the definition. An lse of -inf is 0."""
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or width**-0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    seen = [visible_pairs(mask or sc.Mask(), b, queries, keys)[0] for b in range(batch)]
    weights = scores.exp() * torch.from_numpy(np.array(seen).reshape(batch, 1, queries, keys))
    total = weights.sum(-1) + (0 if sinks is None else sinks.exp()[:, None])
    total = total.where(total > 0, 1)
    return weights @ v / total[..., None], total.log()


def gradients_from(results, inputs, d_results):
    """`torch.autograd.grad`, through a scalar. Given `d_results`, it would slowly import SymPy."""
    results = [results] if isinstance(results, torch.Tensor) else results
    loss = sum((x * d_x).sum() for x, d_x in zip(results, d_results, strict=True))
    return torch.autograd.grad(loss, inputs)


def check_gradients(
    method, whole, *, wanted="q k v sinks", order="zigzag", seed=None, group=None, **options
):
    """Checks this rank's gradients against float64, and returns them and float64's by name.

    `whole` has the "bhsd" tensors q, k and v, and perhaps sinks. `seed` is as in `check`.
    """
    wanted = [name for name in whole if name in wanted.split()]
    exact = {name: x.double().nan_to_num(0, 0, 0).requires_grad_() for name, x in whole.items()}
    scoring = {name: options.get(name) for name in ("mask", "scale", "softcap")}
    results = float64_results(**exact, **scoring)[: 1 + options.get("return_lse", False)]
    d_results = [torch.from_numpy(normal(*x.shape, seed=4)) for x in results]
    d_results[0] = d_results[0].to(whole["q"].dtype)
    expected = gradients_from(results, [exact[name] for name in wanted], d_results)
    axis = options.get("layout", "bhsd").index("s")

    def share(x, name):
        if name == "sinks":
            return x.clone()
        if seed is None:
            return scd.shard(x, 2, order=order, group=group).transpose(2, axis)
        own = uneven_share(np.arange(x.shape[2]), 0, [seed, name != "q"])
        return x[:, :, own].transpose(2, axis)

    own = {name: share(x, name).requires_grad_(name in wanted) for name, x in whole.items()}
    got = method(**own, order=order if seed is None else "contiguous", group=group, **options)
    inputs, d_shares = [own[name] for name in wanted], [share(x, "q") for x in d_results]
    gradients = gradients_from(got, inputs, d_shares)
    pairs = {}
    for name, gradient, right in zip(wanted, gradients, expected, strict=True):
        if name == "sinks":
            dist.all_reduce(gradient, group=group)
        largest = np.abs(right.numpy()).max(initial=1)
        tolerance = max(1e-5, 2 * torch.finfo(whole["q"].dtype).eps) * largest
        pairs[name] = gradient.double(), share(right, name)
        np.testing.assert_allclose(*pairs[name], rtol=0, atol=tolerance, strict=True)
    return pairs


def on_sharp_scores():
    whole = named_tensors(200, 200, 16, 4, 2)
    check_gradients(scd.ring_attention, {name: 3 * x for name, x in whole.items()}, mask=CAUSAL)


def test_a_step_with_nearly_all_of_a_rows_weight_is_not_taken_for_the_whole_row(worlds):
    worlds(4).run(on_sharp_scores)


def named_tensors(*arguments, **keywords):
    return dict(zip("qkv", tensors(*arguments, **keywords), strict=True))


@mock.patch.object(ring_steps, "_SLAB_QUERIES", 7)
def on_random_gradients(method):
    rng = np.random.default_rng([dist.get_world_size(), METHODS.index(method), 1])
    for index in range(10):
        batch, kv_heads, group, width, v_width = rng.integers(1, [3, 5, 4, 20, 20]).tolist()
        queries, keys = rng.choice([0, 1, 2, 3, 7, 24, 37], 2).tolist()
        keys = queries if rng.random() < 0.5 else keys
        dtype = [torch.float32, torch.float32, torch.float16, torch.bfloat16][rng.integers(4)]
        whole = named_tensors(queries, keys, width, kv_heads * group, kv_heads, batch)
        whole["v"] = torch.from_numpy(normal(batch, kv_heads, keys, v_width))
        whole = {name: x.to(dtype) for name, x in whole.items()}
        choices = {"scale": 0.4, "softcap": 1.5, "layout": "bshd", "return_lse": True}
        options = {name: value for name, value in choices.items() if rng.random() < 0.5}
        if rng.random() < 0.5:
            whole["sinks"] = torch.from_numpy(1 + normal(kv_heads * group))
        if rng.random() < 0.3:
            options["wanted"] = rng.choice(list(whole))
        options |= {"seed": index} if index % 2 else {"order": ORDERS[index % 6 == 0]}
        check_gradients(method, whole, mask=random_mask(rng, batch, keys), **options)


@every_size
@pytest.mark.parametrize("method", OVER_SHARES)
def test_random_gradients_match_float64(worlds, size, method):
    worlds(size).run(on_random_gradients, method)


def on_hard_gradients(method):
    for heads, kv_heads in ((1, 1), (7, 1), (9, 3), (10, 5)):
        whole = named_tensors(9, 9, 4, heads, kv_heads) | {"sinks": torch.arange(heads) / 4}
        check_gradients(method, whole, mask=CAUSAL, return_lse=True)
    check_gradients(method, whole, wanted="sinks")
    check_gradients(method, named_tensors(9, 9, batch=0), mask=CAUSAL)

    whole = named_tensors(10, 40)  # The window hides the first 26 keys from every query.
    whole["k"][:, :, 3], whole["v"][:, :, 25] = torch.nan, torch.inf
    for got, expected in check_gradients(method, whole, mask=sc.Mask.window(4)).values():
        assert not got[expected == 0].any()

    # Rounding each rank's part of a sum to bfloat16 would raise the error well above one process's.
    whole = {name: x.bfloat16() for name, x in named_tensors(96, 96, 32, 4, 1).items()}
    first, again = (check_gradients(method, whole) for _ in range(2))
    alone = [x.clone().requires_grad_() for x in whole.values()]
    d_out = torch.from_numpy(normal(1, 4, 96, 32, seed=4)).bfloat16()
    alone = gradients_from(sc.attention(*alone), alone, [d_out])
    for (got, expected), (repeated, _), x in zip(
        first.values(), again.values(), alone, strict=True
    ):
        assert torch.equal(got, repeated)
        assert (got - expected).norm() < 1.1 * (scd.shard(x, 2) - expected).norm()

    group = dist.new_group([0, 2, 3])
    if dist.get_rank() != 1:
        check_gradients(method, named_tensors(20, 20), group=group, mask=CAUSAL)


@pytest.mark.parametrize("method", OVER_SHARES)
def test_gradients_with_odd_heads_hidden_nans_bfloat16_sums_and_subgroups(worlds, method):
    worlds(4).run(on_hard_gradients, method)


def on_training_step(method):
    """Every rank holds the weights, and the losses of the ranks add up to one process's."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    x, weights = (torch.from_numpy(normal(*shape)) for shape in ((1, 2, 11, 8), (3, 8, 8)))

    def layers(attend, x, weights):
        for _ in range(2):
            x = attend(*(x @ weight / 3 for weight in weights)) + x
        return x

    def spread(q, k, v):
        return method(q, k, v, mask=CAUSAL, order="zigzag") * 2

    exact = [each.double().requires_grad_() for each in (x, weights)]
    out = layers(lambda *qkv: 2 * float64_results(*qkv, mask=CAUSAL)[0], *exact)
    sum((out * (1 + other)).sin().sum() for other in range(ranks)).backward()
    for reentrant in (None, False, True):
        own = [each.clone().requires_grad_() for each in (x, weights)]
        arguments = spread, scd.shard(own[0], 2), own[1]
        if reentrant is None:
            out = layers(*arguments)
        else:
            out = checkpoint(layers, *arguments, use_reentrant=reentrant)
        scd.gather(out, 2, order="zigzag").mul_(1 + rank).sin().sum().backward()
        for got, expected in zip(own, exact, strict=True):
            dist.all_reduce(got.grad)
            np.testing.assert_allclose(got.grad, expected.grad, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("method", OVER_SHARES)
def test_gradients_pass_through_shard_gather_and_checkpointing(worlds, method):
    worlds(2).run(on_training_step, method)


def on_bad_backward(method):
    is_odd = dist.get_rank() == 1
    q, k, v = (x.requires_grad_() for x in shares_of(tensors(12, 12)))

    def loss():
        return method(q, k, v).sum()

    with pytest.raises(ValueError, match=r"is \[q, k, v\] on rank 0 and nothing on rank 1"):
        torch.no_grad()(loss)() if is_odd else loss()
    with pytest.raises(ValueError, match=f"{method.__name__} has no second derivative"):
        torch.autograd.grad(loss(), q, create_graph=is_odd)
    with pytest.raises(ValueError, match=r"differentiated is number \d+ on rank 0 and number"):
        [loss(), loss()][is_odd].backward()
    total = loss()
    with pytest.raises(ValueError, match=f"backward pass of {method.__name__} on rank 0 and"):
        loss() if is_odd else total.backward()
    total = loss()
    expected = torch.autograd.grad(total, k, retain_graph=not is_odd)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        total.backward()

    total = loss()
    if is_odd:
        v.detach().mul_(2)
    if method is scd.ring_attention:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()
    else:  # Ulysses has its own copy.
        assert torch.equal(*torch.autograd.grad(total, k), *expected)
    # The group is still in step, and the ranks may ask for different gradients.
    asked = v if is_odd else q
    assert torch.autograd.grad(loss(), asked)[0].abs().sum() > 0


@pytest.mark.parametrize("method", OVER_SHARES)
def test_every_rank_raises_when_one_cannot_run_the_backward_pass(worlds, method):
    worlds(3).run(on_bad_backward, method)


def on_watched_backward(mask):
    """Returns the keys whose gradients are sent, and the events.

    In the events, "c" is a run of computing. "(" and ")" start and finish a transfer of K and V,
    and "[" and "]" one of their gradients.
    """
    shares = [x.requires_grad_() for x in shares_of(tensors(240, 240))]
    out = scd.ring_attention(*shares, mask=mask, order="zigzag")
    sent, events = [], []
    start_passing, gradients_of = Ranks.start_passing, ring_backward.gradients_of

    def compute(*arguments, **keywords):
        events.append("c")
        return gradients_of(*arguments, **keywords)

    def start(ranks, outgoing, incoming, *backwards):
        opening, closing = "[]" if backwards else "()"
        events.append(opening)
        sent.extend(d_k.shape[2] for d_k in outgoing[::2] if backwards)
        watcher = mock.Mock(wait=lambda: events.append(closing))
        return [watcher, *start_passing(ranks, outgoing, incoming, *backwards)]

    with (
        mock.patch.object(ring_backward, "gradients_of", compute),
        mock.patch.object(Ranks, "start_passing", start),
    ):
        out.sum().backward()
    return sum(sent), re.sub("c+", "c", "".join(events))


def test_the_rings_backward_pass_computes_while_it_passes_and_skips_what_is_hidden(worlds):
    later_steps = "(c)[(c)][(c)]["
    events = f"(c){later_steps}(c)]{later_steps}(c)]{later_steps}]"
    assert worlds(4).run(on_watched_backward, None) == [(180, events)] * 4
    for sent, _ in worlds(4).run(on_watched_backward, sc.Mask.window(5)):
        assert 0 < sent <= 2 * 5


def on_watched_ring(mask, order="zigzag"):
    """Runs the ring. Returns the query-key pairs computed, the keys sent, and the events.

    In the events, "(" starts a transfer, "c" is a call to attention and ")" waits for the transfer.
    """
    pairs, sent, events = 0, 0, ""
    start_passing = Ranks.start_passing

    def attend(q, k, v, **options):
        nonlocal pairs, events
        pairs += q.shape[2] * k.shape[2]
        events += "c" * bool(k.shape[2])
        return sc.attention(q, k, v, **options)

    def start(ranks, outgoing, incoming):
        nonlocal sent, events
        sent += sum(k.shape[2] for k in outgoing[::2])
        events += "("

        def wait():
            nonlocal events
            events += ")"

        return [mock.Mock(wait=wait), *start_passing(ranks, outgoing, incoming)]

    with (
        mock.patch.object(ring, "attention", attend),
        mock.patch.object(Ranks, "start_passing", start),
    ):
        scd.ring_attention(*shares_of(tensors(800, 800), order), mask=mask, order=order)
    return pairs, sent, events


def test_the_ring_computes_while_it_passes_and_skips_what_is_hidden(worlds):
    world = worlds(4)
    assert world.run(on_watched_ring, None) == [(16 * 100**2, 600, "(cccc)" * 4)] * 4
    for pairs, _, events in world.run(on_watched_ring, CAUSAL):
        assert (pairs, events) == (9 * 100**2, "(ccc)(cc)(cc)(cc)")
    for pairs, sent, _ in world.run(on_watched_ring, sc.Mask.window(10)):
        assert pairs <= 2 * 100 * 110
        assert sent <= 4 * 10
    # In contiguous order the last rank passes no keys on, since earlier ranks cannot see them.
    pairs, sent, _ = zip(*world.run(on_watched_ring, CAUSAL, "contiguous"), strict=True)
    assert (pairs, sent) == (tuple(n * 200**2 for n in (1, 2, 3, 4)), (200, 400, 600, 0))


def allocated(function, *arguments, **keywords):
    """Returns a call's result, the most bytes that it had allocated, and those that remain."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = function(*arguments, **keywords)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    totals = list(itertools.accumulate(event.nbytes() for event in events))
    return result, max(totals), totals[-1]


def on_ring_memory():
    masks = [None, CAUSAL, sc.Mask.window(40)]
    shapes = [(16, 1, 64), (2, 2, 64), (2, 2, 600)]  # Q is the largest, or K and V are.
    cases = itertools.product(masks, DTYPES[:2], shapes, ORDERS)
    for mask, dtype, (heads, kv_heads, keys), order in cases:
        whole = tensors(64, keys, 32, heads, kv_heads, dtype=dtype)
        shares = [scd.shard(x.transpose(1, 2), 1, order=order).requires_grad_() for x in whole]
        bound = 4 * sum(4 * share.numel() for share in shares)
        out, peak, kept = allocated(
            scd.ring_attention, *shares, mask=mask, layout="bshd", order=order
        )
        assert out.nbytes <= peak <= bound
        # Only out, lse and the residue of a 16-bit out are kept.
        assert kept <= 4 * out.numel() + 4 * out[..., 0].numel() + 256
        if order == "contiguous" and mask is not CAUSAL:  # These have the largest buffers.
            _, peak, _ = allocated(torch.autograd.grad, out.sum(), shares)
            assert out.nbytes <= peak <= bound


def test_each_pass_of_the_ring_allocates_at_most_four_times_its_share(worlds):
    worlds(4).run(on_ring_memory)


def on_losing_a_rank(method, ending):
    """Rank 1 ends in the middle of a call, after the ranks have agreed."""
    shares = shares_of(tensors(60, 60, heads=4))
    dist.barrier()  # The timeout also covers the making of the group.
    group = dist.new_group(timeout=timedelta(seconds=2))

    def attend(q, k, v, **options):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), ending)
        group.set_timeout(timedelta(seconds=0.5))  # Shortens the wait of all but the ring.
        return sc.attention(q, k, v, **options)

    start = time.monotonic()
    with mock.patch(f"{method.__module__}.attention", attend):
        for _ in range(2):  # The second call starts with the rank already gone.
            with pytest.raises(RuntimeError):
                method(*shares, group=group)
    return time.monotonic() - start


@pytest.mark.parametrize(
    ("method", "ending"),
    [*((method, signal.SIGKILL) for method in METHODS), (scd.ring_attention, signal.SIGSTOP)],
)
def test_the_others_raise_when_a_rank_dies_or_freezes(tmp_path, method, ending):
    with contextlib.closing(World(4, tmp_path)) as world:
        # The group's timeout applies, and not the whole job's.
        assert max(world.run(on_losing_a_rank, method, ending, lost=1)) < TIMEOUT_SECONDS / 2


def on_script(function, *arguments):
    """Runs code that would make its own process group, and returns what it prints."""
    kept = {"init_process_group": mock.DEFAULT, "destroy_process_group": mock.DEFAULT}
    with mock.patch.multiple(dist, **kept), contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return output.getvalue()


@pytest.mark.parametrize("order", ORDERS)
def test_benchmark(worlds, order):
    flags = ["--tokens=301", "--rounds=1", f"--order={order}"]
    report, silence = worlds(2).run(on_script, benchmark.main, flags)
    for row in ("ring", "Ulysses", "sharded decode"):
        assert re.search(rf"{row} +[\d.]+ \([\d.]+\) +\d+\.\d\d", report)
    assert re.search(r"extra memory is [\d.]+ times", report)
    assert not silence


def test_documented_code_runs(worlds):
    page = (ROOT / "docs/distributed.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    printed = "torch.Size([1, 8, 4097, 64])\ntorch.Size([8])\n"
    assert worlds(2).run(on_script, exec, script, {}) == [printed] * 2


def test_example_under_torchrun():
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    result = subprocess.run(
        [*torchrun, ROOT / "examples/long_context.py", "--prompt-tokens=1001"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "2 ranks took" in result.stdout
    assert float(result.stdout.split()[-1]) < 1e-4
