"""Attention over sequences that are spread across the ranks of a torch.distributed group.

The part of a sequence that one rank holds is its "share". Every function but `shard` is collective:
each rank of `group` (by default the whole job) must make the same call. If any rank's arguments are
bad, or if the ranks disagree, every rank raises. The backward pass of a collective function is
collective too.
"""

from splitcore._distributed.decode import sharded_decode
from splitcore._distributed.ring import ring_attention
from splitcore._distributed.shares import gather, shard
from splitcore._distributed.ulysses import ulysses_attention

__all__ = ["gather", "ring_attention", "shard", "sharded_decode", "ulysses_attention"]
