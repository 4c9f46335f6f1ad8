"""A process group, and the three ways in which tensors move within it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from splitcore._distributed.tensors import as_bytes

Group = dist.ProcessGroup | None
Tensors = Sequence[torch.Tensor]


class Ranks:
    """A process group. Its ranks count from 0, whatever their numbers in the whole job are.

    `own` is this process's rank in the group, and `count` is the group's size.
    """

    def __init__(self, group: Group) -> None:
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"group does not hold rank {dist.get_rank()}; expected one that does")
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group is {group!r}; expected a ProcessGroup or None")
        self.group = group
        self.own = dist.get_rank(group)
        self.count = dist.get_world_size(group)

    def name(self, rank: int) -> str:
        """Names a rank for an error message, by its number in the whole job, as torchrun does."""
        return f"rank {rank if self.group is None else dist.get_global_rank(self.group, rank)}"

    def control_device(self) -> str:
        """Returns the device for small messages: the CPU, unless the back end cannot use it.

        NCCL, for one, sends only from a GPU.
        """
        pairs = dist.get_backend_config(self.group).split(",")  # As in "cpu:gloo,cuda:nccl".
        devices = [pair.partition(":")[0] for pair in pairs]
        return "cpu" if "cpu" in devices else devices[0]

    def start_all_gather(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Starts an all-gather. Returns all ranks' tensors, stacked, and the work to wait for."""
        stack = tensor.new_empty((self.count, *tensor.shape))
        return stack, dist.all_gather(list(stack), tensor, self.group, async_op=True)

    def start_passing(
        self, outgoing: Tensors, incoming: Tensors, distance: int = 1, first_tag: int = 0
    ) -> list[dist.Work]:
        """Starts sending `outgoing` round the ring of ranks, and filling `incoming` likewise.

        Each rank sends to the rank `distance` after it. The tensors must be contiguous, and are
        tagged from `first_tag` on. Returns the transfers to wait for.
        """
        transfers = [
            dist.P2POp(operation, tensor, group=self.group, tag=tag, group_peer=peer % self.count)
            for operation, tensors, peer in (
                (dist.irecv, incoming, self.own - distance),
                (dist.isend, outgoing, self.own + distance),
            )
            for tag, tensor in enumerate(tensors, first_tag)
            if tensor.numel()
        ]
        return dist.batch_isend_irecv(transfers) if transfers else []

    def exchange(self, outgoing: Sequence[Tensors], incoming: Sequence[Tensors]) -> None:
        """Sends `outgoing[r]` to each rank r, and fills `incoming[r]` from it, in one all-to-all.

        The tensors may have any strides, and must all have the same dtype.
        """
        sent, sent_pieces, sent_bytes = _flat_buffer(outgoing)
        received, received_pieces, received_bytes = _flat_buffer(incoming)
        for piece, view in sent_pieces:
            piece.copy_(view)
        dist.all_to_all_single(received, sent, received_bytes, sent_bytes, self.group)
        for piece, view in received_pieces:
            view.copy_(piece)


def _flat_buffer(
    by_rank: Sequence[Tensors],
) -> tuple[torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]], list[int]]:
    """Allocates one buffer with room for all of the views, end to end.

    Returns the buffer as bytes, a pair (its piece of the buffer, the view) for each view, and the
    number of bytes for each rank.
    """
    views = [view for tensors in by_rank for view in tensors]
    sizes = [view.numel() for view in views]
    flat = views[0].new_empty(sum(sizes))
    pieces = [
        (piece.view(view.shape), view) for piece, view in zip(flat.split(sizes), views, strict=True)
    ]
    return as_bytes(flat), pieces, [sum(view.nbytes for view in tensors) for tensors in by_rank]
