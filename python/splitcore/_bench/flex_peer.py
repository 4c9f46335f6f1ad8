"""PyTorch's compiled FlexAttention, and the `BlockMask`s that it is timed with."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import splitcore as sc
from splitcore._arrays import Array

NAME = "FlexAttention"


def compiled() -> Callable[..., Tensor]:
    """Returns `flex_attention`, which its first call compiles for that call's shapes alone."""
    torch.set_num_threads(sc.get_num_threads())
    return torch.compile(flex_attention, dynamic=False)


def of_full_blocks(blocks: Array, size: int) -> BlockMask:
    """Lists the kept blocks of [heads, rows, columns] as full, so that no `mask_mod` is run."""
    kept = torch.from_numpy(blocks)[None].int()
    counts = kept.sum(-1, dtype=torch.int32)
    columns = kept.argsort(dim=-1, descending=True, stable=True).int()
    no_partial_blocks = torch.zeros_like(counts), torch.zeros_like(columns)
    return BlockMask.from_kv_blocks(*no_partial_blocks, counts, columns, BLOCK_SIZE=size)


def of_causal_documents(documents: Array) -> BlockMask:
    """Returns the mask in which each token sees its own document up to itself."""
    document_of = torch.from_numpy(documents)

    def mask_mod(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (document_of[query] == document_of[key])

    return create_block_mask(mask_mod, None, None, len(documents), len(documents), device="cpu")
