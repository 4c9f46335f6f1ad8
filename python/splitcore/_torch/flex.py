"""Decides which calls of `flex_attention` we serve, and passes on the rest.

In some versions, importing PyTorch's FlexAttention takes seconds, so this module is imported only
when it is needed.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import BlockMask

from splitcore._graphs import outside_graphs
from splitcore._mask import Mask
from splitcore._native import MAX_HEADS, MAX_WIDTH
from splitcore._refusals import is_refusal
from splitcore._tensor_checks import any_requires_gradients
from splitcore._torch import patch_options
from splitcore._torch.autograd import drop_in_attention
from splitcore._torch.context import unfit_context
from splitcore._torch.flex_mask import convert_block_mask
from splitcore._torch.patch_options import exact_in_training
from splitcore._torch.sdpa import autocast, unfit_dtypes, unfit_scale, unfit_sizes, unfit_tensors
from splitcore._torch.stats import count_call
from splitcore._torch.training import needs_gradients

stock: Callable[..., Any] = pytorch.flex_attention


def _pytorch_refuses_gradients() -> bool:
    """Whether PyTorch refuses every CPU tensor that requires gradients, as later versions do."""
    x = torch.empty(0, device="cpu", requires_grad=True)
    try:
        pytorch._validate_device(x, x, x)
    except NotImplementedError:
        return True
    except AttributeError:  # The function is private, so a later PyTorch may lack it.
        pass
    return False


_PYTORCH_REFUSES_GRADIENTS = _pytorch_refuses_gradients()

# What a reason in `stats()` means, for the calls that have no detail of their own.
_DETAILS = {
    "arguments": "scale, return_lse, return_aux or kernel_options is invalid or not offered",
    "block mask": "block_mask has another type; expected BlockMask itself",
    "device": "an input is not on the CPU",
    "dtype": "the inputs are not all float32, all float16 or all bfloat16",
    "gradients": "the call runs under forward-mode differentiation",
    "layout": "an input is sparse or nested",
    "score_mod": "the call has a score_mod",
    "tensor subclass": "an input is a tensor subclass",
    "tracing": "the call runs under a tracer, torch.func or a dispatch mode, such as that of "
    "selective checkpointing or FlopCounterMode",
}


class _Unfit(NamedTuple):
    """Why a call is passed on."""

    reason: str  # Its name in `stats()`.
    detail: str | None = None
    error: Exception | None = None


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: "pytorch.AuxRequest | None" = None,
) -> Any:
    """Computes `torch.nn.attention.flex_attention.flex_attention` on splitcore's kernels.

    It needs no compiler, and has an lse and gradients on the CPU. A call that needs something that
    splitcore does not offer, such as a `score_mod`, is passed on to PyTorch. So is an invalid call,
    which then raises PyTorch's own error. `stats()` counts the calls of both kinds. The options of
    an active `patch()` apply.
    """
    options = block_mask, scale, enable_gqa, return_lse, kernel_options
    reason = unfit_context() if score_mod is None else "score_mod"
    if reason is None and is_dynamo_compiling() and not _pytorch_would_refuse(query, key, value):
        reason = "tracing"
    if reason is None:
        served = _try_to_serve(query, key, value, *options, return_aux)
        if not isinstance(served, _Unfit):
            return served
        unfit = served
    else:
        unfit = _Unfit(reason)

    arguments = query, key, value, score_mod, *options
    aux = {} if return_aux is None else {"return_aux": return_aux}  # From PyTorch 2.9.
    if not is_dynamo_compiling() and _pytorch_would_refuse(query, key, value):
        results = _pass_on_and_explain(unfit, arguments, aux)
    else:
        results = stock(*arguments, **aux)
    count_call(unfit.reason)
    return results


def _pytorch_would_refuse(q: Any, k: Any, v: Any) -> bool:
    """Whether PyTorch raises for lack of a backward pass. Breaking the graph then harms nobody."""
    needs_backward = _PYTORCH_REFUSES_GRADIENTS and any_requires_gradients(q, k, v)
    return needs_backward and isinstance(q, Tensor) and q.is_cpu


@outside_graphs
def _pass_on_and_explain(unfit: _Unfit, arguments: tuple[Any, ...], aux: dict[str, Any]) -> Any:
    """Calls PyTorch, and adds to its refusal of gradients why we did not serve the call."""
    try:
        return stock(*arguments, **aux)
    except NotImplementedError as refusal:
        count_call(unfit.reason)
        detail = unfit.detail or _DETAILS.get(unfit.reason, "see docs/pytorch.md")
        raise NotImplementedError(
            f"{refusal} splitcore has that backward pass, but passed this call on to PyTorch for "
            f"the reason {unfit.reason!r}: {detail}"
        ) from unfit.error or refusal


@outside_graphs
def _try_to_serve(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: BlockMask | None,
    scale: float | None,
    grouped: bool,
    return_lse: bool,
    kernel_options: Any,
    aux: Any,
) -> Any:
    """Returns the results of a served call, or else an `_Unfit`."""
    reason = unfit_tensors(q, k, v, None) or unfit_scale(scale) or _unfit_request(return_lse, aux)
    if reason is not None:
        return _Unfit(reason)
    if block_mask is not None and type(block_mask) is not BlockMask:
        return _Unfit("block mask")
    if torch.is_autocast_enabled("cpu"):
        q, k, v = autocast(q), autocast(k), autocast(v)
    if reason := unfit_dtypes(q, k, v, None):
        return _Unfit(reason)
    if expected := _expected_of_shapes(q, k, v, block_mask, grouped):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        return _Unfit("shape", f"query, key and value have shapes {shapes}; expected {expected}")
    if reason := _unfit_kernel_options(q, k, v, kernel_options):
        return _Unfit(reason)
    batch, heads, queries, _ = q.shape
    try:
        shape = batch, heads, queries, k.shape[2]
        mask = None if block_mask is None else convert_block_mask(block_mask, shape)
    except Exception as error:  # The operators in a `mask_mod` raise errors of many types.
        if not is_refusal(error):
            raise
        # The error's traceback keeps the tensors alive, so return it only if it will be shown.
        shown = error if _pytorch_would_refuse(q, k, v) else None
        return _Unfit("block mask", f"{type(error).__name__}: {error}", shown)

    out, lse = _attend(q, k, v, mask, scale, bool(return_lse if aux is None else aux.lse))
    count_call(None)
    if aux is not None:
        return out, pytorch.AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _unfit_request(return_lse: bool, aux: Any) -> str | None:
    if aux is None:
        return None
    is_request = type(aux) is getattr(pytorch, "AuxRequest", None)
    if not is_request or return_lse:
        return "arguments"
    return "arguments" if any(aux._replace(lse=False)) else None


def _expected_of_shapes(
    q: Tensor, k: Tensor, v: Tensor, block_mask: BlockMask | None, grouped: bool
) -> str | None:
    """Returns a requirement that the shapes fail, or None if we serve them."""
    if not q.ndim == k.ndim == v.ndim == 4 or 0 in q.shape or 0 in k.shape:
        return "four axes, none of them empty"
    batch, heads, _, width = q.shape
    kv_batch, kv_heads, _, k_width = k.shape
    if width != k_width or k.shape[:3] != v.shape[:3]:
        return "key to have query's head dimension, and value's other axes"
    if heads % kv_heads != 0 if grouped else heads != kv_heads:
        return "equal numbers of heads or, with enable_gqa=True, a multiple of key's in query"
    # PyTorch shares K and V between sequences only if each sequence has lists of its own.
    if kv_batch != batch and (
        kv_batch != 1 or block_mask is None or block_mask.kv_num_blocks.shape[:1] != (batch,)
    ):
        return "equal batch sizes, or a key batch of 1 and a block_mask with query's batch size"
    if unfit_sizes(q, v, (batch, heads)):
        return f"head dimensions of 1 to {MAX_WIDTH}, and at most {MAX_HEADS} sequences and heads"
    return None


def _unfit_kernel_options(q: Tensor, k: Tensor, v: Tensor, options: Any) -> str | None:
    """Lets PyTorch check the options. They only tune its kernels, so valid ones are ignored."""
    if options is not None:
        try:
            pytorch._apply_kernel_options(q, k, v, False, options)
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
            return "arguments"
    return None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, scale: float | None, has_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the result, with its axes in q's order in memory as PyTorch's are, and any lse."""
    if len(k) != len(q):
        k, v = k.expand(len(q), -1, -1, -1), v.expand(len(q), -1, -1, -1)
    order = [*sorted(range(3), key=q.stride().__getitem__, reverse=True), 3]
    # Models pass views of [batch, tokens, heads, width]. In that layout nothing needs a copy.
    is_transposed = order.index(2) < order.index(1)
    if is_transposed:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    layout = "bshd" if is_transposed else "bhsd"
    compute, is_invariant = patch_options.current
    # PyTorch may have no backward pass on the CPU, so training stays here and is computed exactly.
    compute = exact_in_training(compute, needs_gradients(q, k, v, None))
    options = {"mask": mask, "scale": scale, "compute": compute, "batch_invariant": is_invariant}
    results = drop_in_attention(q, k, v, layout=layout, return_lse=has_lse, **options)
    out, lse = results if has_lse else (results, None)
    if is_transposed:
        out, lse = out.transpose(1, 2), None if lse is None else lse.transpose(1, 2)
    if order[0] != 0 and not out.permute(order).is_contiguous():
        out = torch.empty_permuted(out.shape, order, dtype=out.dtype, device="cpu").copy_(out)
    # Our backward pass reads the lse. PyTorch returns a copy, which a program may change in place.
    return out, None if lse is None else lse.clone(memory_format=torch.contiguous_format)
