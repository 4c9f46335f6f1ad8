"""`split` and `plan_split` on PyTorch's tensors."""

import numpy as np
import pytest
import torch

import splitcore as sc
from split_checks import Exporter, assert_split, random_bits


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name",
    ["bool", "int16", "uint16", "bfloat16", "complex32", "complex128", "float8_e5m2fnuz", "bits16"],
)
def test_torch_dtypes(name):
    dtype = getattr(torch, name)
    bits = random_bits((70, 9 * dtype.itemsize), np.uint8)
    x = torch.from_numpy(bits).view(dtype)
    pieces = sc.split(x, torch.tensor([2, 7]), 1)
    out = [torch.empty_like(piece) for piece in pieces]
    assert sc.plan_split(x.shape, dtype, [2, 7], 1).run(x, out)[1] is out[1]
    for result in (pieces, out):
        assert [piece.dtype for piece in result] == [dtype, dtype]
        as_bytes = [piece.view(torch.uint8).numpy() for piece in result]
        assert_split(as_bytes, bits, [2 * dtype.itemsize, 7 * dtype.itemsize], 1)


def test_lazy_torch_views():
    z = torch.randn(4, 6, dtype=torch.complex64)
    for x in (z.conj(), z.conj().imag, z.T):
        assert torch.equal(torch.cat(sc.split(x, pieces=2)), x)
    with pytest.raises(ValueError, match=r"out\[0\] is a lazily conjugated"):
        sc.split(z, [4], out=[torch.empty_like(z).conj()])
    with pytest.raises(ValueError, match=r"out\[0\] is a lazily negated"):
        sc.split(torch.ones(1), [1], out=[torch.ones(1, dtype=z.dtype).conj().imag])


def test_a_learned_output_is_refused_and_overwrites_are_noticed():
    weights = torch.ones(4, requires_grad=True)
    with pytest.raises(ValueError, match=r"out\[0\] requires gradients"):
        sc.split(torch.ones(4), [4], out=[weights])
    with torch.no_grad():
        assert sc.split(weights, pieces=2)[1].tolist() == [1, 1]
    saved = torch.ones(4)
    loss = (weights * saved).sum()
    sc.split(torch.zeros(4), [4], out=[saved])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("x", "out"),
    [
        (torch.ones(2, device="meta"), None),
        (torch.ones(2).to_sparse(), None),
        (torch.ones(2), [torch.ones(2, device="meta")]),
        (torch.ones(2), [torch.ones(2, dtype=torch.int32)]),
        (torch.ones(2), [np.ones(2, np.float32)]),
        (torch.ones(2), [None]),
        (np.ones(2, np.float32), [torch.ones(2)]),
    ],
)
def test_unsuitable_arrays_are_refused(x, out):
    with pytest.raises((TypeError, ValueError), match="expected"):
        sc.split(x, [2], out=out)


def test_views_of_freed_storage_are_refused():
    view = torch.ones(6)[4:]
    view.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x is a view of freed storage"):
        sc.split(view, [2])
    # Without DLPack's exchange API, PyTorch itself refuses to export the view.
    with (
        pytest.raises(ValueError, match=r"out\[0\] is a view of freed storage")
        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
        else pytest.raises(TypeError, match="an entry of out does not export its memory")
    ):
        sc.split(torch.ones(2), [2], out=[view])


class ExporterWithNamespace(Exporter):
    from_dlpack = staticmethod(torch.from_dlpack)

    def __array_namespace__(self):
        return self


def test_an_arrays_namespace_makes_its_pieces():
    x = random_bits((6, 5), np.int16)
    pieces = sc.split(ExporterWithNamespace(x), [0, 2, 3], 1)
    assert_split([piece.numpy() for piece in pieces], x, [0, 2, 3], 1)


def test_an_empty_tensor():
    assert [piece.shape for piece in sc.split(torch.empty(0, 3), [1, 2], 1)] == [(0, 1), (0, 2)]
