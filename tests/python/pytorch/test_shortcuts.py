"""The native shortcuts take plain tensors, and leave every other tensor to Python's checks."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import splitcore as sc
from splitcore import _native
from splitcore._arrays import kind_of
from splitcore._torch.broadcast import allocate_result

pytestmark = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="needs DLPack's exchange API"
)

SHORTCUTS = kind_of(torch.Tensor).shortcuts


def freed(x):
    view = torch.stack([x, x])[1]
    view.untyped_storage().resize_(0)
    return view


def sdpa(q, k, v, mask=None):
    options = {
        "causal": False,
        "scale": None,
        "grouped": False,
        "int8": False,
        "batch_invariant": False,
    }
    return _native.sdpa_if_plain(SHORTCUTS, q, k, v, mask, **options, allocate=allocate_result)


def shortcuts_taken(plain, x):
    """For each place in each shortcut, whether the shortcut accepts x there."""
    calls = [(x, plain, plain), (plain, x, plain), (plain, plain, x)]
    return {
        *(SHORTCUTS.are_plain(*call) for call in calls),
        *(sdpa(*call) is not None for call in (*calls, (plain, plain, plain, x))),
        _native.split_if_plain(SHORTCUTS, x, None, (), 1, 0, None) is not None,
    }


def test_plain_tensors_are_taken():
    x = torch.randn(1, 2, 4, 4)
    assert shortcuts_taken(x, x) == shortcuts_taken(x, x.mT) == {True}


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.clone().requires_grad_(),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.nn.Parameter(x, requires_grad=False),
        torch.Tensor.numpy,
        freed,
    ],
    ids=["gradients", "negated", "conjugated", "subclass", "numpy", "freed"],
)
def test_other_arrays_are_declined(change):
    x = torch.randn(1, 2, 4, 4)
    assert shortcuts_taken(x, change(x)) == {False}


@pytest.mark.parametrize("context", [forward_ad.dual_level, lambda: FlopCounterMode(display=False)])
def test_nothing_is_taken_while_pytorch_follows_operators(context):
    x = torch.randn(1, 2, 4, 4)
    with context():
        assert shortcuts_taken(x, x) == {False}


@pytest.mark.parametrize("rows", [3, 100_000])
def test_new_tensors_own_their_memory(rows):
    x = torch.randn(1, 1, rows, 4)
    k = x[:, :, :2]
    for result in (sc.attention(x, k, k), sdpa(x, k, k), *sc.split(x, [4], -1)):
        assert (result.shape, result.is_contiguous()) == (x.shape, True)
        assert result.resize_(2 * x.numel()).numel() == 2 * x.numel()
