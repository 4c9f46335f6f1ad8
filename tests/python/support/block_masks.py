"""Random calls with block masks, and the dense masks that those stand for."""

import dataclasses

import numpy as np

import splitcore as sc
from arrays import scrambled
from random_calls import RandomCall


def dense_keep(blocks, block_size, heads, queries, keys):
    """The `keep` that shows what `blocks` does, as [batch or 1, heads, queries, keys]."""
    block_queries, block_keys = np.broadcast_to(block_size, 2)
    blocks = blocks.reshape((1,) * (4 - blocks.ndim) + blocks.shape)
    rows = np.arange(queries) // block_queries * (blocks.shape[2] != 1)
    columns = np.arange(keys) // block_keys * (blocks.shape[3] != 1)
    return blocks[:, :, rows[:, None], columns].repeat(heads // blocks.shape[1], 1)


def as_dense(mask, heads, queries, keys):
    """The same mask, with its blocks given as part of `keep`."""
    keep = dense_keep(mask.blocks, mask.block_size, heads, queries, keys)
    keep = keep if mask.keep is None else keep & mask.keep
    return sc.Mask(mask.left, mask.right, mask.align, mask.offset, mask.prefix, mask.tree, keep)


class BlockCall(RandomCall):
    """A random call with a block mask. `dense_options` gives the same mask densely."""

    query_limits = (1, 1, 4, 30, 130, 130)
    key_limits = (70, 330, 330, 700)

    def __init__(self, seed):
        super().__init__(seed)
        sizes = (1, 3, 7, 16, 16, 32, 48, 64, 100, 128, 2**63 - 1)
        size = (self.pick(*sizes), self.pick(*sizes))
        batch, heads, queries, keys = self.mask_shape
        shape = [
            batch,
            self.pick(heads, self.kv_heads),
            -(-queries // size[0]),
            -(-keys // size[1]),
        ]
        shape = [length if self.chance(0.85) else 1 for length in shape][self.pick(0, 0, 0, 1, 2) :]
        blocks = self.rng.random(shape) < self.pick(0.1, 0.5, 0.5, 0.9)
        if self.chance(0.15):  # Neighbouring rows of blocks that are equal share their panels.
            blocks = np.broadcast_to(blocks[..., :1, :], shape)
        mask = dataclasses.replace(
            self.options["mask"],
            blocks=scrambled(blocks, self.rng) if self.chance(0.5) else blocks,
            block_size=size[0] if size[0] == size[1] else size,
        )
        self.options["mask"] = mask

    @property
    def dense_options(self):
        return self.options | {"mask": as_dense(self.options["mask"], *self.mask_shape[1:])}
