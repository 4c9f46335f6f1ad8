"""Cuts a whole sequence into the ranks' shares, and gathers them back."""

from collections.abc import Sequence
from functools import partial

import torch

from splitcore._arrays import Array
from splitcore._distributed.agreement import Agreement
from splitcore._distributed.autograd import (
    Node,
    as_values,
    gradient_facts,
    needing_gradients,
    record,
)
from splitcore._distributed.placement import Order, Placement, check_order, even_lengths
from splitcore._distributed.ranks import Group, Ranks
from splitcore._distributed.tensors import as_kind_of, as_tensor
from splitcore._graphs import outside_graphs
from splitcore._numbers import integer


def shard(x: Array, axis: int, *, group: Group = None, order: Order = "zigzag") -> Array:
    """Returns a copy of this rank's share of x along `axis`.

    With "zigzag", rank r gets two runs of tokens: the r-th from the start and the r-th from the
    end, which evens out causal work. With "contiguous", it gets the r-th run. The shares' lengths
    differ by at most 1, and may be 0.

    Nothing is sent: each rank cuts its own x. `shard(torch.arange(n), 0)` gives the positions that
    this rank holds. In the gradient of x, the other ranks' tokens are 0.
    """
    ranks = Ranks(group)
    # Only PyTorch's own operators touch a tensor here, so it may be fake, traced or need gradients.
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided
    sequence = x if is_dense else as_tensor(x, "x")
    axis = _axis_of(sequence, axis)
    placement = Placement(check_order(order), even_lengths(sequence.shape[axis], ranks.count))
    shape = list(sequence.shape)
    shape[axis] = placement.lengths[ranks.own]
    share = sequence.new_empty(shape)
    own_runs = placement.sequence_views(sequence, axis)[ranks.own]
    # The runs are copied one by one, because torch.cat refuses some dtypes under autocast.
    # Each view is made after the copy before it, because autograd refuses to write to an older one.
    for index, run in enumerate(own_runs):
        placement.share_views(share, axis)[index].copy_(run)
    return as_kind_of(x, share)


@outside_graphs
def gather(x: Array, axis: int, *, group: Group = None, order: Order | None = None) -> Array:
    """Undoes `shard`: every rank gets the whole sequence.

    `order` is required. It is "zigzag" for shares that `shard` made by default, or "contiguous" if
    rank r holds the r-th run of tokens, of any length.

    If x requires gradients, every rank must run the backward pass. The gradient of a share is the
    sum of all ranks' gradients for its tokens.
    """
    ranks = Ranks(group)
    with Agreement(ranks, "gather") as agreement:
        share, wanted = as_values(x, "x"), needing_gradients({"x": x})
        axis, order = _axis_of(share, axis), check_order(order)
        before, length, after = share.shape[:axis], share.shape[axis], share.shape[axis + 1 :]
        shape = f"[{', '.join(map(str, (*before, '*', *after)))}]"
        facts = {"x's shape": shape, "x's dtype": share.dtype, "x's device": share.device.type}
        agreement.state({"axis": axis, "order": order, **facts, **gradient_facts(wanted)}, length)
    placement = Placement(order, agreement.wait()[0])
    placement.check_lengths("x")
    sequence = share.new_empty((*before, placement.total, *after))
    outgoing = [placement.share_views(share, axis)] * ranks.count
    ranks.exchange(outgoing, placement.sequence_views(sequence, axis))
    if wanted:
        node = Node([sequence], (), partial(_gather_backward, ranks, placement, axis))
        (sequence,) = record(agreement, [x], node)
    return as_kind_of(x, sequence)


def _gather_backward(
    ranks: Ranks, placement: Placement, axis: int, _saved: object, d_results: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Adds all ranks' gradients of this rank's tokens, in rank order and in at least float32."""
    (d_sequence,) = d_results
    shape = list(d_sequence.shape)
    shape[axis] = placement.lengths[ranks.own]
    parts = d_sequence.new_empty((ranks.count, *shape))
    incoming = [placement.share_views(part, axis) for part in parts]
    ranks.exchange(placement.sequence_views(d_sequence, axis), incoming)
    total = parts.new_zeros(shape, dtype=parts.dtype if parts.itemsize >= 4 else torch.float32)
    for part in parts:
        total += part.to(total.dtype)
    return [total.to(parts.dtype)]


def _axis_of(x: torch.Tensor, axis: int) -> int:
    index = integer(axis, "axis")
    if not -x.ndim <= index < x.ndim:
        raise ValueError(f"axis is {index}; expected one of x's {x.ndim} axes")
    return index % x.ndim
