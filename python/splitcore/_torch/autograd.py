"""Makes `attention`, `merge` and `split` take part in PyTorch's autograd.

Those functions come here only when a tensor needs a gradient, or to draw a seed for dropout. The
drop-ins also call `drop_in_attention` without gradients, and it then runs plain `attention`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from splitcore import _attention, _backward
from splitcore._graphs import outside_graphs
from splitcore._tensor_checks import any_requires_gradients, raise_traced
from splitcore._torch.derivatives import (
    MaybeTensors,
    are_ordinary,
    recomputed_gradients,
    without_second_derivatives,
)
from splitcore._torch.plain import plain_attention, plain_merge
from splitcore._torch.saved_call import INPUTS, Options, put_together, take_apart

# A function with the arguments and results of `_backward.merge_gradients`.
MergeGradients = Callable[..., tuple[list[Tensor], list[Tensor]]]


def draw_seed_tensor() -> Tensor:
    """Draws a seed for dropout from PyTorch's CPU generator, in a way that a tracer can record."""
    return torch.randint(2**63 - 1, (), device="cpu")


def draw_seed() -> int:
    """Draws a seed for dropout from PyTorch's CPU generator."""
    return int(draw_seed_tensor())


def attention(q: Any, k: Any, v: Any, options: Options) -> Any:
    """Runs `splitcore.attention` with the keywords `options`, and records its backward pass."""
    return _record_attention(q, k, v, options, has_second_derivatives=False)


def drop_in_attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """`splitcore.attention` with second derivatives, which the functions that it replaces have.

    Under `create_graph=True`, the backward pass recomputes attention in plain PyTorch.
    """
    if torch.is_grad_enabled() and _has_learned_input(q, k, v, options):
        return _record_drop_in(q, k, v, options)
    return _attention.attention(q, k, v, **options)


def merge(outs: Sequence[Any], lses: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Runs `splitcore.merge`, and records its backward pass."""
    return record_merge(_attention.merge, _backward.merge_gradients, outs, lses)


def record_merge(
    run: Callable[..., Any], gradients: MergeGradients, outs: Sequence[Any], lses: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """Returns `run(outs, lses)`, with `gradients` as its backward pass."""
    _refuse_transforms("outs[0]")
    for name, parts in (("outs", outs), ("lses", lses)):
        for index, part in enumerate(parts):
            if not isinstance(part, Tensor):
                raise TypeError(
                    f"{name}[{index}] is a {type(part).__name__}, and another part requires "
                    "gradients; expected a PyTorch tensor"
                )
            if part.is_cuda:
                raise ValueError(
                    f"{name}[{index}] is a CUDA tensor, for which merge has no gradient; expected "
                    "CPU tensors, or a call under torch.no_grad()"
                )
    out, lse = _Merge.apply(run, gradients, *outs, *lses)
    return out, lse


def split(
    run: Callable[[Tensor], Sequence[Tensor]], x: Tensor, axis: int, out: object = None
) -> tuple[Tensor, ...]:
    """Returns `run(x)`, which cuts x along `axis`, and records its backward pass."""
    _refuse_transforms("x")
    _refuse_out(out)
    return tuple(_Split.apply(run, axis, x))


def _has_learned_input(q: Any, k: Any, v: Any, options: Options) -> bool:
    extra = options.get("qk_extra")
    pair = extra if isinstance(extra, tuple | list) else ()
    return any_requires_gradients(q, k, v, options.get("bias"), options.get("sinks"), *pair)


@outside_graphs
def _record_drop_in(q: Any, k: Any, v: Any, options: Options) -> Any:
    return _record_attention(q, k, v, options, has_second_derivatives=True)


def _record_attention(
    q: Any, k: Any, v: Any, options: Options, has_second_derivatives: bool
) -> Any:
    _refuse_transforms("q")
    _backward.refuse_without_gradients(q, k, v, options)
    _refuse_out(options.get("out"))
    tensors, settings = take_apart(q, k, v, options)
    if settings.get("dropout") and "seed" not in settings:
        settings["seed"] = draw_seed()
    results = _Attention.apply(settings, options.get("out_dtype"), has_second_derivatives, *tensors)
    return results if options.get("return_lse") else results[0]


def _refuse_transforms(name: str) -> None:
    if torch._C._are_functorch_transforms_active():
        raise_traced(name, "torch.func")


def _refuse_out(out: object) -> None:
    if out is not None:
        raise ValueError(
            "out is given, and an input requires gradients; expected no out, or a call under "
            "torch.no_grad()"
        )


class _ReverseMode(Function):
    """A function that has a backward pass, and refuses forward-mode tangents."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ValueError(
            "an input has a forward-mode tangent, which splitcore does not propagate; expected a "
            "detached tensor"
        )


class _Attention(_ReverseMode):
    """Attention on the tensors and settings that `take_apart` gives. It returns (out, lse)."""

    @staticmethod
    def forward(
        ctx: Any, settings: Options, out_dtype: Any, has_second_derivatives: bool, *tensors: Any
    ) -> Any:
        q, k, v, options = put_together(tensors, settings)
        # Detached tensors pass the quick checks in C++.
        *results, residue = _backward.attention_for_backward(
            q.detach(), k.detach(), v.detach(), options, out_dtype
        )
        ctx.settings, ctx.has_second_derivatives = settings, has_second_derivatives
        ctx.save_for_backward(*results, residue, *tensors)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        out, lse, residue, *tensors = ctx.saved_tensors
        needed, settings = ctx.needs_input_grad[3:], ctx.settings
        makes_graph = torch.is_grad_enabled()
        if (makes_graph and ctx.has_second_derivatives) or not are_ordinary(d_out, d_lse):

            def recompute(*tensors: Tensor | None) -> tuple[Tensor, Tensor]:
                return plain_attention(*put_together(tensors, settings), out.dtype)

            gradients = recomputed_gradients(recompute, tensors, needed, (d_out, d_lse))
        else:
            with torch.no_grad() if makes_graph else nullcontext():
                options = {**settings, "out_residue": residue}
                gradients = _fused_gradients(tensors, options, needed, out, lse, d_out, d_lse)
        if makes_graph and not ctx.has_second_derivatives:
            gradients = without_second_derivatives(gradients, (*tensors, d_out, d_lse))
        return None, None, None, *gradients


def _fused_gradients(
    tensors: MaybeTensors,
    settings: Options,
    needed: Sequence[bool],
    out: Tensor,
    lse: Tensor,
    d_out: Tensor | None,
    d_lse: Tensor | None,
) -> MaybeTensors:
    """Runs the backward pass in C++. Returns a gradient, or None, for each of `tensors`."""
    q, k, v, options = put_together(tensors, settings)
    wanted = [name for name, is_needed in zip(INPUTS, needed, strict=False) if is_needed]
    d_out = zeros_if_none(d_out, out)
    gradients = _backward.gradients_of(
        q.detach(),
        k.detach(),
        v.detach(),
        out.detach(),
        lse.detach(),
        d_out,
        d_lse,
        options,
        wanted,
    )
    return [getattr(gradients, name) for name in INPUTS] + [None] * (len(tensors) - len(INPUTS))


def zeros_if_none(gradient: Tensor | None, result: Tensor) -> Tensor:
    """Returns the gradient of `result`. If none arrived, it is zeros that take no memory."""
    return result.new_zeros(()).expand(result.shape) if gradient is None else gradient


class _Merge(_ReverseMode):
    """A merge of `parts`, which are all the outs and then all the lses."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[..., Any], gradients: MergeGradients, *parts: Tensor
    ) -> Any:
        ctx.gradients = gradients
        ctx.save_for_backward(*parts)
        return run(*_halves(parts))

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        parts = ctx.saved_tensors
        if torch.is_grad_enabled() or not are_ordinary(d_out, d_lse):

            def recompute(*parts: Tensor) -> tuple[Tensor, Tensor]:
                return plain_merge(*_halves(parts))

            needed = ctx.needs_input_grad[2:]
            return None, None, *recomputed_gradients(recompute, parts, needed, (d_out, d_lse))
        d_outs, d_lses = ctx.gradients(*_halves(parts), d_out, d_lse)
        return None, None, *d_outs, *d_lses


def _halves(parts: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    count = len(parts) // 2
    return list(parts[:count]), list(parts[count:])


class _Split(_ReverseMode):
    """A split, whose gradient is the pieces' gradients joined along the same axis."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[Tensor], Sequence[Tensor]], axis: int, x: Tensor) -> Any:
        ctx.axis = axis
        return tuple(run(x))

    @staticmethod
    def backward(ctx: Any, *d_pieces: Tensor) -> Any:
        return None, None, torch.cat(d_pieces, ctx.axis)
