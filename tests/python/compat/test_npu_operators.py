"""The Ascend adapters under torch.ops.npu."""

import sys

import pytest
import torch

from npu_reference import TRIANGLE, Pages, Problem, assert_close, assert_inference, store
from splitcore import compat

pytestmark = pytest.mark.filterwarnings("error")
npu = torch.ops.npu


@pytest.fixture(autouse=True)
def _installed():
    assert compat.install("torch_npu")
    yield
    del sys.modules["torch_npu"]  # Other libraries look for it.


@pytest.mark.parametrize("version", ["", "_v2"])
def test_inference(version):
    problem, name = Problem([1, 6], [40, 6]), f"npu_fused_infer_attention_score{version}"
    arguments = problem.arguments("TND", Pages(problem.kv_lens), v2=bool(version))
    arguments |= {"sparse_mode": 3, "atten_mask": TRIANGLE}
    operator = getattr(npu, name)
    result = operator(**arguments)
    assert_inference(result, "TND", problem.expected(3))
    out = [torch.empty_like(tensor) for tensor in result]
    workspace = getattr(npu, f"_{name}_get_max_workspace")(**arguments)
    operator.out(**arguments, workspace=workspace, out=out)
    assert all(map(torch.equal, out, result))
    with pytest.raises(ValueError, match="requires gradients"):
        operator(**arguments | {"query": arguments["query"].requires_grad_()})


def test_dtypes_and_lengths_as_callers_give_them():
    problem = Problem([2, 3], [4, 5], dtype=torch.bfloat16)
    arguments = problem.arguments("TND", v2=True) | {"actual_seq_qlen": torch.tensor([2, 5])}
    dtypes = {"query_dtype": torch.bfloat16, "out_dtype": torch.bfloat16}
    result = npu.npu_fused_infer_attention_score_v2(**arguments, **dtypes)
    assert_inference(result, "TND", problem.expected())


def test_forward_update_and_scatter():
    import torch_npu

    problem = Problem([6], [16])
    q, k, v = (store(parts, "BSND") for parts in (problem.q, problem.k, problem.v))
    out, maxima, sums, *_ = npu.npu_fusion_attention(q, k, v, 4, "BSND", scale=problem.scale)
    assert_close(out[0], problem.expected()[0].out)

    rows, lse = out.view(24, 32), (maxima + sums.log())[0, :, :, 0].T.flatten()
    joined = npu.npu_attention_update([lse, lse], [rows, rows], 1)
    assert torch.equal(joined[0], rows)
    assert all(map(torch.equal, joined, torch_npu.npu_attention_update([lse] * 2, [rows] * 2, 1)))

    caches = torch.zeros_like(k), torch.zeros_like(v)
    npu.npu_scatter_pa_kv_cache(k[0], v[0], *caches, torch.arange(16), cache_mode="Norm")
    assert all(map(torch.equal, caches, (k, v)))
