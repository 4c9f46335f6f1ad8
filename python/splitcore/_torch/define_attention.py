"""Defines an operator that computes attention, together with the operator of its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from splitcore._backward import Gradients, refuse_without_gradients
from splitcore._torch.autograd import draw_seed_tensor, zeros_if_none
from splitcore._torch.cache_arguments import value_width
from splitcore._torch.define import Autograd, define
from splitcore._torch.derivatives import without_second_derivatives
from splitcore._torch.saved_call import INPUTS

# What the backward pass has from the forward pass and from autograd: out, lse, d_out and d_lse.
Results = tuple[Tensor, Tensor, Tensor, Tensor | None]


def define_attention(
    name: str,
    parameters: Sequence[str],
    kernel: Callable[..., Any],
    gradients: Callable[..., Gradients],
    last_parameters: Sequence[str] = (),
) -> Any:
    """Adds an operator that returns (out, lse), and has dropout and gradients. Returns it.

    Args:
        name: the operator's name in `torch.ops.splitcore`.
        parameters: those of the schema that come after q, k and v. The operator takes `dropout` and
            `seed` after them. `bias`, `sinks` and the pair `qk_extra` have gradients.
        kernel: as in `define`.
        gradients: called as `gradients(results, wanted, *arguments)`, where `wanted` has the names
            of the gradients to compute.
        last_parameters: more of the schema's, which come after `seed`.
    """
    declared = ["Tensor q", "Tensor k", "Tensor v", *parameters]
    declared += ["float dropout=0.0", "Tensor? seed=None", *last_parameters]
    names = [each.split()[1].partition("=")[0] for each in declared]
    # The backward operator is told the positions of the inputs whose gradients it computes. The
    # parts of `qk_extra` have the positions -2 and -1.
    input_names = [*names, "q_extra", "k_extra"]

    # The dispatcher passes arguments by position, and omits trailing ones that have their defaults.
    def by_name(arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(names, arguments, strict=False))

    def replaced(arguments: Sequence[Any], name: str, value: Any) -> Sequence[Any]:
        position = names.index(name)
        return *arguments[:position], value, *arguments[position + 1 :]

    def allocate(*arguments: Any) -> tuple[Tensor, Tensor]:
        q, _, v, *_ = arguments
        given = by_name(arguments)
        return allocate_out_and_lse(q, value_width(v, given), given.get("out_dtype"))

    def with_seed(arguments: Sequence[Any]) -> Sequence[Any]:
        """Draws a missing seed with an operator of PyTorch's, so that a graph records the draw.

        Our operator is then a pure function of its arguments. A compiler gives the backward pass
        the same seed, and does not merge two calls that should drop different weights.
        """
        given = by_name(arguments)
        if given.get("dropout", 0) == 0 or given.get("seed") is not None:
            return arguments
        return replaced(arguments, "seed", draw_seed_tensor())

    def run_backward(
        out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, positions: list[int], *arguments: Any
    ) -> list[Tensor]:
        """Returns the gradients of the arguments at `positions`."""
        wanted = [input_names[position] for position in positions]
        found = gradients((out, lse, d_out, d_lse), wanted, *arguments)
        return [getattr(found, each) for each in wanted]

    def allocate_backward(
        out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, positions: list[int], *arguments: Any
    ) -> list[Tensor]:
        inputs = *arguments, *(by_name(arguments).get("qk_extra") or ())
        return [inputs[each].new_empty(inputs[each].shape) for each in positions]

    def record(run: Callable[..., Any], *arguments: Any) -> Any:
        q, k, v, *_ = arguments
        given = by_name(arguments)
        refuse_without_gradients(q, k, v, given)
        for cache in "kv":
            if given.get(f"{cache}_format") is not None:
                raise ValueError(
                    f"{cache} is a quantised operand, which has no gradient; expected a call that "
                    "needs none"
                )
        if given.get("qk_extra") is None:
            return _Recorded.apply(run, backward, *arguments)
        return record_with_extra(run, replaced(arguments, "qk_extra", None), given["qk_extra"])

    def record_with_extra(run: Callable[..., Any], others: Sequence[Any], extra: list[Any]) -> Any:
        """Gives autograd the parts of `qk_extra` as its last inputs, as it ignores lists."""
        count = len(others)

        def as_arguments(inputs: Sequence[Any]) -> Sequence[Any]:
            return replaced(inputs[:count], "qk_extra", list(inputs[count:]))

        def forward(*inputs: Any) -> Any:
            return run(*as_arguments(inputs))

        def gradients_at(
            out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, positions: list[int], *inputs: Any
        ) -> Any:
            positions = [each if each < count else each - len(inputs) for each in positions]
            return backward(out, lse, d_out, d_lse, positions, *as_arguments(inputs))

        return _Recorded.apply(forward, gradients_at, *others, *extra)

    backward = define(
        f"_{name.lstrip('_')}_backward(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, "
        f"int[] positions, {', '.join(declared)}) -> Tensor[]",
        run_backward,
        allocate_backward,
    )
    schema = f"{name}({', '.join(declared)}) -> (Tensor, Tensor)"
    return define(schema, kernel, allocate, Autograd((*INPUTS, "qk_extra"), record, with_seed))


def allocate_out_and_lse(
    q: Tensor, width: int, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    return q.new_empty((*rows, width), dtype=dtype), q.new_empty(rows, dtype=torch.float32)


def read_seed(seed: Tensor | None) -> int | None:
    """Converts an operator's seed to that of `attention`, by reading its 64 bits as unsigned."""
    if seed is None:
        return None
    if seed.dtype is not torch.int64 or seed.numel() != 1:
        raise TypeError(
            f"seed has dtype {seed.dtype} and shape {list(seed.shape)}; expected one int64"
        )
    return int(seed) % 2**64


class _Recorded(Function):
    """A call of an attention operator, whose backward pass calls the operator `backward`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], backward: Any, *arguments: Any) -> Any:
        results = run(*arguments)
        ctx.operator = backward
        ctx.constants = [None if isinstance(x, Tensor) else x for x in arguments]
        ctx.save_for_backward(*results, *[x if isinstance(x, Tensor) else None for x in arguments])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        out, lse, *tensors = ctx.saved_tensors
        arguments = [
            other if x is None else x for x, other in zip(tensors, ctx.constants, strict=True)
        ]
        needed = ctx.needs_input_grad[2:]
        positions = [position for position, is_needed in enumerate(needed) if is_needed]
        with torch.no_grad():
            found = ctx.operator(out, lse, zeros_if_none(d_out, out), d_lse, positions, *arguments)
        if torch.is_grad_enabled():
            found = without_second_derivatives(found, (*tensors, d_out, d_lse))
        by_position = dict(zip(positions, found, strict=True))
        return None, None, *[by_position.get(position) for position in range(len(needed))]
