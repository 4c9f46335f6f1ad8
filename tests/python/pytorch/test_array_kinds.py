"""PyTorch's tensors and other DLPack arrays give the same results as NumPy's arrays."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import splitcore as sc
from arrays import DTYPES, assert_same_bits, qkv
from reference import CODE_DTYPES, assert_accurate
from splitcore._bench.torch_peer import to_tensor


class Foreign:
    """An array of some other library: DLPack, and an array API namespace."""

    def __init__(self, exporter):
        self.tensor = torch.from_dlpack(exporter)

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(exporter):
        return Foreign(exporter)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Foreign], ids=["torch", "dlpack"])
def test_the_result_is_of_qs_kind(dtype, wrap):
    q, k, v = qkv(3, 5, dtype=dtype)
    query = wrap(to_tensor(q))
    results = sc.attention(
        query, wrap(to_tensor(k)), v, kv_lens=wrap(torch.tensor([4])), return_lse=True
    )
    for got, expected in zip(
        results, sc.attention(q, k, v, kv_lens=[4], return_lse=True), strict=True
    ):
        assert type(got) is type(query)
        torch.testing.assert_close(torch.from_dlpack(got), to_tensor(expected), rtol=0, atol=0)


def test_float32_output_from_16_bit_input():
    arrays = qkv(3, 50, dtype=np.float16)
    result = sc.attention(*arrays, out_dtype=torch.float32, return_lse=True)
    assert result[0].dtype == np.float32
    assert_accurate(result, *(array.astype(np.float32) for array in arrays))


def test_a_lazily_negated_tensor():
    q, k, v = map(to_tensor, qkv(3, 5))
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert torch.equal(sc.attention(q, k, negated), -sc.attention(q, k, v))


def test_a_parameter_gives_the_same_result_with_and_without_gradients():
    q, k, v = map(to_tensor, qkv(3, 5))
    expected = sc.attention(q, k, v)
    k = torch.nn.Parameter(k)
    out = sc.attention(q, k, v)
    assert out.requires_grad
    assert torch.equal(out, expected)
    with torch.no_grad():
        assert torch.equal(sc.attention(q, k, v), expected)


def test_autograd_notices_an_overwritten_output():
    q, k, v = map(to_tensor, qkv(3, 5))
    out = torch.zeros_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * out).sum()
    sc.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("change", [torch.Tensor.to_sparse, lambda tensor: tensor.to("meta")])
def test_tensors_without_dense_memory_are_refused(change):
    q, k, v = map(to_tensor, qkv(3, 5))
    with pytest.raises(TypeError, match="k does not export its memory"):
        sc.attention(q, change(k), v)


@pytest.mark.parametrize("format", CODE_DTYPES)
def test_quantised_tensors(format):
    arrays = qkv(3, 5, width=32)
    tensors = [sc.quantize(to_tensor(array), format) for array in arrays]
    assert isinstance(tensors[0].dequantize(), torch.Tensor)
    expected = sc.attention(*(sc.quantize(array, format) for array in arrays))
    assert_same_bits(sc.attention(*tensors).numpy(), expected)
    assert sc.attention(*tensors, out_dtype=torch.bfloat16).dtype == torch.bfloat16


def test_gradients_of_numbers_are_refused():
    q, k, v = map(to_tensor, qkv(3, 5))
    learned = torch.tensor(0.3, requires_grad=True)
    for name, value in (("scale", learned), ("softcap", learned), ("sinks", [learned] * 2)):
        with pytest.raises(ValueError, match=f"{name} requires gradients"):
            sc.attention(q, k, v, **{name: value})


@pytest.mark.parametrize("grad_enabled", [True, False])
def test_a_dual_tensor_is_refused_until_it_is_detached(grad_enabled):
    q, k, v = map(to_tensor, qkv(3, 5))
    with forward_ad.dual_level(), torch.set_grad_enabled(grad_enabled):
        dual = forward_ad.make_dual(q, q)
        with pytest.raises(ValueError, match=r"q has a forward-mode tangent.*a detached tensor$"):
            sc.attention(dual, k, v)
        assert torch.equal(sc.attention(dual.detach(), k, v), sc.attention(q, k, v))


def test_a_view_of_freed_storage_is_refused():
    q, k, v = map(to_tensor, qkv(3, 5))
    both = torch.stack([k, v])
    k, v = both
    both.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="v is a view of freed storage"):
        sc.attention(q, q, v)
    with pytest.raises(ValueError, match="k has a null pointer"):
        sc.attention(q, k, q)


def test_a_plan_follows_a_mask_whose_memory_moves():
    q, k, v = map(to_tensor, qkv(64, 64))
    mask = sc.Mask(keep=torch.ones(64, 64, dtype=torch.bool).tril())
    plan = sc.plan(q_lens=[64], kv_lens=[64], q_heads=2, kv_heads=2, head_dim=16, mask=mask)
    expected, old_memory = plan.run(q, k, v), mask.keep.data
    mask.keep.data = old_memory.clone()
    old_memory.zero_()
    assert torch.equal(plan.run(q, k, v), expected)
