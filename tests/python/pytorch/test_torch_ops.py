"""`torch.ops.splitcore`."""

import pytest
import torch
from torch.testing import assert_close

import splitcore as sc
import splitcore.torch
from reference import assert_accurate

ops = torch.ops.splitcore
torch.manual_seed(0)
Q, K, V = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 5)
BAND = {"left": 2, "right": 0, "align": "top_left", "offset": 1, "prefix": 1}
MASKS = {"tree": torch.randn(1, 3, 3) > 0, "keep": torch.randn(2, 1, 3, 7) > -1}
TERMS = {
    "scale": 0.3,
    "bias": torch.randn(3, 7),
    "softcap": 2.0,
    "alibi_slopes": torch.rand(4),
    "sinks": torch.randn(4),
}
LENS = {"q_lens": torch.tensor([2, 1]), "kv_lens": torch.tensor([4, 6])}
STARTS = {"q_starts": torch.tensor([1, 0]), "kv_starts": torch.tensor([3, 1])}
PAGES = {"layout": "thd", "page_table": torch.tensor([[1], [0]]), "batch_invariant": True}

# Operands, the mask's fields, and the other keywords.
CALLS = {
    "plain": ((Q, K, V), {}, {}),
    "masked": ((Q, K, V), BAND | MASKS, TERMS),
    "padded": ([x.transpose(1, 2) for x in (Q, K, V)], {}, {"layout": "bshd"} | LENS | STARTS),
    "paged": ((Q[0].transpose(0, 1), K.transpose(1, 2), V.transpose(1, 2)), {}, LENS | PAGES),
}


def as_numpy(fields):
    return {name: x.numpy() if torch.is_tensor(x) else x for name, x in fields.items()}


@pytest.mark.parametrize("name", CALLS)
def test_attention_passes_opcheck_and_is_accurate(name):
    operands, mask, options = CALLS[name]
    torch.library.opcheck(ops.attention, operands, mask | options)
    result = [x.numpy() for x in ops.attention(*operands, **mask, **options)]
    arrays = [x.numpy() for x in operands]
    assert_accurate(result, *arrays, mask=sc.Mask(**as_numpy(mask)), **as_numpy(options))


def test_wider_results_merge_and_split_pass_opcheck():
    rounded = [x.bfloat16() for x in (Q, K, V)]
    torch.library.opcheck(ops.attention, rounded, {"out_dtype": torch.float32})
    out, lse = ops.attention(*rounded)
    torch.library.opcheck(ops.merge, ([out.transpose(0, 1)] * 2, [lse.transpose(0, 1)] * 2))
    torch.library.opcheck(ops.split, (K.mT, [2, 0, -1], -1))
    torch.library.opcheck(ops.split, (K, [2]))


def in_two_parts(q, k, v):
    sizes = [k.shape[2] // 2, -1]
    halves = zip(ops.split(k, sizes, 2), ops.split(v, sizes, 2), strict=True)
    parts = [ops.attention(q, *half) for half in halves]
    return ops.merge([out for out, _ in parts], [lse for _, lse in parts])


def test_compile_with_inductor_for_any_length():
    compiled = torch.compile(in_two_parts, fullgraph=True, dynamic=True)
    for keys, stance in ((7, "default"), (20, "fail_on_recompile")):
        k, v = torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 5)
        with torch.compiler.set_stance(stance):
            result = compiled(Q, k, v)
        assert_accurate([x.numpy() for x in result], Q.numpy(), k.numpy(), v.numpy())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.attention(x, x, x)[0],
        lambda x: ops.merge([x], [Q[..., 0]])[0],
        lambda x: ops.split(x, [1, 1])[0],
    ],
)
def test_gradients_are_refused_compiled_or_not(call):
    learned = Q.clone().requires_grad_()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for function in (call, compiled):
        with pytest.raises((ValueError, RuntimeError), match="requires gradients"):
            function(learned)
        with torch.no_grad():
            assert_close(function(learned), call(Q))
