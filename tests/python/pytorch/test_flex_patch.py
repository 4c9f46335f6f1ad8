"""Programs that use FlexAttention under `patch()`, and the calls that go to PyTorch."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import fake_tensor
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from processes import python
from splitcore._torch import flex
from splitcore.torch import Stats, flex_attention, patch, stats, unpatch

stock = pytorch.flex_attention
pytestmark = [
    pytest.mark.usefixtures("fresh_sdpa_counts"),
    pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is"),
]


def causal(b, h, i, j):
    return j <= i


def causal_mask(**changes):
    block_mask = create_block_mask(causal, None, None, 40, 40, device="cpu", BLOCK_SIZE=16)
    vars(block_mask).update(changes)
    return block_mask


def qkv(**options):
    return [torch.randn(2, 4, 40, 16, **options) for _ in range(3)]


def test_the_signature_is_pytorchs():
    def described(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    theirs = described(stock)
    assert described(flex_attention)[: len(theirs)] == theirs


def test_patches_nest_and_end():
    with patch():
        from torch.nn.attention.flex_attention import flex_attention as imported

        patch()
        unpatch()
        assert pytorch.flex_attention is imported is flex_attention
    assert pytorch.flex_attention is stock


def test_importing_splitcore_does_not_import_flex_attention():
    code = """
import sys, torch
before = set(sys.modules)
import splitcore.torch
print({"torch.nn.attention.flex_attention", "torch._dynamo"} & set(sys.modules) - before)
"""
    assert python(code) == "set()"


def test_results_and_strides_are_pytorchs():
    q, k, v = (torch.randn(2, 40, heads, 16).transpose(1, 2) for heads in (4, 2, 2))
    options = {"block_mask": causal_mask(), "enable_gqa": True, "return_lse": True}
    assert_close(flex_attention(q, k, v, **options), stock(q, k, v, **options), check_stride=True)
    assert stats() == Stats(1, {})


def test_a_score_mod_goes_to_pytorch():
    call = *qkv(), lambda score, b, h, i, j: score + i - j, causal_mask(), 0.3
    with patch():
        out = pytorch.flex_attention(*call)
    assert torch.equal(out, stock(*call))
    assert stats() == Stats(0, {"score_mod": 1})


@pytest.fixture
def passed_on(monkeypatch):
    """Replaces PyTorch's function, which compiles each new call, with one that returns None."""
    monkeypatch.setattr(flex, "stock", lambda *arguments, **options: None)
    return lambda: stats().passed_on


@pytest.mark.parametrize(
    ("reason", "convert"),
    [
        ("dtype", torch.Tensor.double),
        ("device", lambda x: x.to("meta")),
        ("layout", torch.Tensor.to_sparse),
        ("tensor subclass", lambda x: TwoTensor(x, x)),
        ("shape", lambda x: x[:, :, :0]),
        ("shape", lambda x: x.repeat(1, 1, 1, 128)),
    ],
)
def test_unfit_tensors_go_to_pytorch(passed_on, reason, convert):
    assert flex_attention(*map(convert, qkv())) is None
    assert passed_on() == {reason: 1}


@pytest.mark.parametrize(
    "changes",
    [
        {"mask_mod": lambda b, h, i, j: i - j},
        {"mask_mod": lambda b, h, i, j: (j <= i)[None]},
        {"mask_mod": lambda b, h, i, j: True if j <= i else torch.tensor(False)},
        {"mask_mod": lambda b, h, i, j: torch.ones(3, dtype=torch.bool)[j]},
        {"mask_mod": lambda i, j: j <= i},
        # The shared lists fit the first sequence or head. In the last, a block is wrongly hidden,
        # or wrongly full.
        {"mask_mod": lambda b, h, i, j: j <= i + b},
        {"mask_mod": lambda b, h, i, j: (j <= i) & (j >= h // 3)},
        {"kv_indices": torch.full((1, 1, 3, 3), 3)},
        {"kv_indices": torch.full((1, 1, 3, 3), -1)},
        {"kv_indices": torch.zeros(1, 1, 3, 3)},
        {"kv_num_blocks": torch.full((1, 1, 3), 4)},
        {"kv_num_blocks": torch.ones(1, 2, 3).int(), "kv_indices": torch.ones(1, 2, 3, 3).int()},
        {"kv_num_blocks": torch.ones(4, 3).int(), "kv_indices": torch.ones(4, 3, 3).int()},
        {"BLOCK_SIZE": (8, 16)},
        {"BLOCK_SIZE": (0, 16)},
    ],
)
def test_unfit_block_masks_go_to_pytorch(passed_on, changes):
    assert flex_attention(*qkv(), block_mask=causal_mask(**changes)) is None
    assert passed_on() == {"block mask": 1}


def test_a_tensor_scale_goes_to_pytorch(passed_on):
    flex_attention(*qkv(), scale=torch.tensor(0.5))
    assert passed_on() == {"arguments": 1}


def test_transforms_and_modes_go_to_pytorch(passed_on):
    def attend(q):
        flex_attention(q, q, q)
        return q.sum()

    q = qkv()[0]
    torch.func.grad(attend)(q)
    torch.vmap(attend)(q[None])
    with FlopCounterMode(display=False):
        attend(q)
    with torch.autograd.forward_ad.dual_level():
        attend(q)
    assert passed_on() == {"tracing": 3, "gradients": 1}


def test_another_threads_mode_does_not_count(passed_on):
    with ThreadPoolExecutor(1) as thread, FlopCounterMode(display=False):
        thread.submit(flex_attention, *qkv(requires_grad=True)).result()
    assert stats() == Stats(1, {})


def test_a_mode_counts_after_another_threads_mode_ends(passed_on, monkeypatch):
    inputs = qkv()
    with FlopCounterMode(display=False), monkeypatch.context() as patcher:
        patcher.setattr(torch.utils._python_dispatch, "_is_in_torch_dispatch_mode", False)
        flex_attention(*inputs)
    assert passed_on() == {"tracing": 1}


@pytest.mark.skipif(not hasattr(fake_tensor, "CppFakeTensorMode"), reason="needs a later PyTorch")
def test_a_fake_mode_that_is_not_on_the_stack_counts(passed_on):
    inputs = qkv()
    with fake_tensor.CppFakeTensorMode():
        flex_attention(*inputs)
    assert passed_on() == {"tracing": 1}


@pytest.mark.skipif(not flex._PYTORCH_REFUSES_GRADIENTS, reason="this PyTorch accepts the call")
def test_a_refusal_of_gradients_gives_our_reason():
    q, k, v = qkv(requires_grad=True)

    def cause(detail, *arguments, **changes):
        with pytest.raises(NotImplementedError, match=f"backward on CPU.*{detail}") as raised:
            flex_attention(q, *arguments, block_mask=causal_mask(**changes))
        return raised.value.__cause__

    cause("'shape'.*enable_gqa", k[:, :2], v[:, :2])
    cause("'score_mod'", k, v, lambda score, b, h, i, j: score)
    cause(r"'block mask'.*seq_lengths is \(40, 39\)", k, v, seq_lengths=(40, 39))
    cause("at b = 1, h = 0.*given B and H", k, v, mask_mod=lambda b, h, i, j: j <= i + b)
    assert type(cause("one boolean", k, v, mask_mod=lambda b, h, i, j: i - j)) is TypeError
    with FlopCounterMode(display=False):
        cause("'tracing'.*selective checkpointing", k, v)
    assert stats() == Stats(0, {"shape": 1, "score_mod": 1, "block mask": 3, "tracing": 1})


def test_an_error_of_the_programs_own_is_not_swallowed():
    def interrupted(b, h, i, j):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        flex_attention(*qkv(), block_mask=causal_mask(mask_mod=interrupted))


def invalid_calls():
    q, k, v = qkv()
    yield (q[0], k[0], v[0]), {}
    yield (q, k[..., :8], v), {}
    yield (q, k[:, :2], v[:, :2]), {}
    yield (q, k[:, :3], v[:, :3]), {"enable_gqa": True}
    yield (q, k[:1], v[:1]), {}
    yield (q, k[:1], v[:1]), {"block_mask": causal_mask()}
    yield (q[:, :, :39], k, v), {"block_mask": causal_mask()}
    yield (q, k, v), {"block_mask": causal_mask(seq_lengths=(40, 39))}
    yield (q, k, v), {"block_mask": causal_mask().to("meta")}
    yield (q, k, v), {"block_mask": torch.ones(40, 40, dtype=torch.bool)}
    yield (q, k, v), {"kernel_options": {"OUTPUT_LOGSUMEXP": True}}
    yield (q, k, v), {"return_aux": True}
    if hasattr(pytorch, "AuxRequest"):
        yield (q, k, v), {"return_aux": pytorch.AuxRequest(max_scores=True)}
        yield (q, k, v), {"return_aux": pytorch.AuxRequest(), "return_lse": True}
    if hasattr(pytorch, "_sliced_mask_mod_error"):
        yield (q, k, v), {"block_mask": causal_mask()[:]}


def test_invalid_calls_raise_pytorchs_errors():
    for inputs, options in invalid_calls():
        errors = []
        for function in (flex_attention, stock):
            with pytest.raises(Exception) as raised:  # noqa: PT011 (the other function gives the type)
                function(*inputs, **options)
            errors.append(repr(raised.value))
        assert errors[0] == errors[1]
    assert stats() == Stats(0, {})


def test_compiled_calls_go_to_pytorch_in_one_graph():
    inputs, block_mask = qkv(), causal_mask()
    with patch():
        compiled = torch.compile(pytorch.flex_attention, backend="eager", fullgraph=True)
        out = compiled(*inputs, block_mask=block_mask)
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(*inputs, block_mask=block_mask)
    assert stats() == Stats(0, {"tracing": 1})
    assert_close(out, flex_attention(*inputs, block_mask=block_mask))


def layer(q, k, v):
    return pytorch.flex_attention(q, k, v, block_mask=causal_mask()).square().sum()


def gradients(run, backward=nullcontext):
    """The gradients of `run`. Only its forward pass is under `patch()`."""
    torch.manual_seed(0)
    inputs = qkv(requires_grad=True)
    with patch():
        loss = run(*inputs)
    with backward():
        loss.backward()
    return [x.grad for x in inputs]


@pytest.mark.skipif(not flex._PYTORCH_REFUSES_GRADIENTS, reason="this PyTorch accepts the call")
def test_compiled_calls_that_need_gradients_are_served():
    block_mask = causal_mask()

    @torch.compile(backend="eager")
    def compiled(q, k, v):
        return pytorch.flex_attention(q, k, v, block_mask=block_mask).square().sum()

    assert_close(gradients(compiled), gradients(layer))
    assert stats() == Stats(2, {})


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("backward", [nullcontext, lambda: FlopCounterMode(display=False)])
def test_a_checkpoint_reruns_on_splitcore_after_the_patch_ends(use_reentrant, backward):
    found = gradients(lambda *x: checkpoint(layer, *x, use_reentrant=use_reentrant), backward)
    assert stats().passed_on == {}
    assert_close(found, gradients(layer))
    assert pytorch.flex_attention is stock
