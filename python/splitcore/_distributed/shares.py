"""Cuts a whole sequence into the ranks' shares, and gathers them back."""

import torch

from splitcore._arrays import Array
from splitcore._distributed.agreement import Agreement
from splitcore._distributed.placement import Order, Placement, check_order, even_lengths
from splitcore._distributed.ranks import Group, Ranks
from splitcore._distributed.tensors import as_kind_of, as_tensor
from splitcore._graphs import outside_graphs
from splitcore._numbers import integer
from splitcore._tensor_checks import refuse_gradients


def shard(x: Array, axis: int, *, group: Group = None, order: Order = "zigzag") -> Array:
    """Returns a copy of this rank's share of x along `axis`.

    With "zigzag", rank r gets two runs of tokens: the r-th from the start and the r-th from the
    end, which evens out causal work. With "contiguous", it gets the r-th run. The shares' lengths
    differ by at most 1, and may be 0.

    Nothing is sent: each rank cuts its own x. `shard(torch.arange(n), 0)` gives the positions that
    this rank holds.
    """
    ranks = Ranks(group)
    if isinstance(x, torch.Tensor) and x.layout == torch.strided:
        # Only PyTorch's own operators touch x here, so it may be a fake or traced tensor.
        refuse_gradients(x, "x")
        sequence = x.detach()
    else:
        sequence = as_tensor(x, "x")
    axis = _axis_of(sequence, axis)
    placement = Placement(check_order(order), even_lengths(sequence.shape[axis], ranks.count))
    shape = list(sequence.shape)
    shape[axis] = placement.lengths[ranks.own]
    share = sequence.new_empty(shape)
    own_runs = placement.sequence_views(sequence, axis)[ranks.own]
    # The runs are copied one by one, because torch.cat refuses some dtypes under autocast.
    for target, run in zip(placement.share_views(share, axis), own_runs, strict=True):
        target.copy_(run)
    return as_kind_of(x, share)


@outside_graphs
def gather(x: Array, axis: int, *, group: Group = None, order: Order | None = None) -> Array:
    """Undoes `shard`: every rank gets the whole sequence.

    `order` is required. It is "zigzag" for shares that `shard` made by default, or "contiguous" if
    rank r holds the r-th run of tokens, of any length.
    """
    ranks = Ranks(group)
    with Agreement(ranks, "gather") as agreement:
        share = as_tensor(x, "x")
        axis, order = _axis_of(share, axis), check_order(order)
        before, length, after = share.shape[:axis], share.shape[axis], share.shape[axis + 1 :]
        shape = f"[{', '.join(map(str, (*before, '*', *after)))}]"
        facts = {"x's shape": shape, "x's dtype": share.dtype, "x's device": share.device.type}
        agreement.state({"axis": axis, "order": order, **facts}, length)
    placement = Placement(order, agreement.wait()[0])
    placement.check_lengths("x")
    sequence = share.new_empty((*before, placement.total, *after))
    outgoing = [placement.share_views(share, axis)] * ranks.count
    ranks.exchange(outgoing, placement.sequence_views(sequence, axis))
    return as_kind_of(x, sequence)


def _axis_of(x: torch.Tensor, axis: int) -> int:
    index = integer(axis, "axis")
    if not -x.ndim <= index < x.ndim:
        raise ValueError(f"axis is {index}; expected one of x's {x.ndim} axes")
    return index % x.ndim
