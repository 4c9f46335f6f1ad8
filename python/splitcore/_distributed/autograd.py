"""Records a collective call for autograd, as one node whose backward pass is collective too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from splitcore._arrays import Array
from splitcore._distributed.agreement import Agreement
from splitcore._distributed.tensors import as_tensor
from splitcore._graphs import outside_graphs

OptionalTensors = Sequence[torch.Tensor | None]


class Node(NamedTuple):
    """What autograd needs to know of a finished call."""

    outputs: Sequence[torch.Tensor]
    saved: OptionalTensors  # The tensors that the backward pass reads.
    # backward(saved, the outputs' gradients) returns the inputs' gradients. It must hold no tensor
    # itself, or autograd could neither free that tensor nor notice a change to it.
    backward: Callable[[Any, Sequence[torch.Tensor]], OptionalTensors]


def needing_gradients(arguments: Mapping[str, object]) -> tuple[str, ...]:
    """Returns the names of the arguments whose gradients autograd expects from a call made now."""
    if not torch.is_grad_enabled():
        return ()
    return tuple(
        name for name, x in arguments.items() if isinstance(x, torch.Tensor) and x.requires_grad
    )


def gradient_facts(wanted: tuple[str, ...]) -> dict[str, object]:
    """Returns the fact on which the ranks must agree so that all of them have a backward pass."""
    return {"what needs a gradient": f"[{', '.join(wanted)}]" if wanted else "nothing"}


def as_values(array: Array, name: str) -> torch.Tensor:
    """Returns `as_tensor` of an input, which may require gradients because `record` gives them."""
    if isinstance(array, torch.Tensor) and array.requires_grad:
        with torch.no_grad():
            return as_tensor(array, name)
    return as_tensor(array, name)


def record(agreement: Agreement, inputs: Sequence[object], node: Node) -> tuple[torch.Tensor, ...]:
    """Returns the node's outputs as differentiable functions of the caller's `inputs`.

    `agreement` is the finished check that opened the call. The whole call is one node, so no rank
    can skip a part of its backward pass, whichever gradients that rank asks for.
    """
    outputs: tuple[torch.Tensor, ...] = _Collective.apply(agreement, node, *inputs)
    return outputs


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, agreement: Agreement, node: Node, *_inputs: object) -> Any:
        ctx.ranks, ctx.function, ctx.number = agreement.ranks, agreement.function, agreement.number
        ctx.compute_gradients = node.backward
        ctx.save_for_backward(*node.saved)
        # Autograd would not let the caller change an output in place if it were a view.
        return tuple(output.detach() for output in node.outputs)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> Any:
        with Agreement(ctx.ranks, f"the backward pass of {ctx.function}") as agreement:
            if torch.is_grad_enabled():
                raise ValueError(
                    f"create_graph is True, but {ctx.function} has no second derivative; expected "
                    "create_graph=False"
                )
            saved = ctx.saved_tensors  # Raises if one of them was changed in place, or freed.
            checked = [as_tensor(x, "the result's gradient") for x in d_outputs]
            agreement.state({"the call being differentiated": f"number {ctx.number}"})
        agreement.wait()
        return None, None, *ctx.compute_gradients(saved, checked)
