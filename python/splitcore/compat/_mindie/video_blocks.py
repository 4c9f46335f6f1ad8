"""How the sparse types "rf_v2" and "rf_v3" choose blocks."""

import math

import torch
from torch import Tensor


def top_blocks(q: Tensor, k: Tensor, size: int, scale: float, sparsity: float) -> Tensor:
    """Returns booleans [batch, heads, rows, columns] for q and k of [batch, tokens, heads, width].

    Each row keeps 1 - `sparsity` of its blocks, rounded up: those with the largest product of mean
    q and mean k. It also keeps any block that ties with the last of them, or whose product is NaN.
    """
    with torch.autocast(q.device.type, enabled=False):  # Rounded scores would rank differently.
        scores = scale * _block_means(q, size) @ _block_means(k, size).mT
    count = max(math.ceil(scores.shape[-1] * (1 - sparsity)), 1)
    return ~(scores < scores.topk(count).values[..., -1:])


def _block_means(tokens: Tensor, size: int) -> Tensor:
    """Returns the mean of each block of tokens, as float32 [batch, heads, blocks, width]."""
    return torch.stack([part.mean(1, dtype=torch.float32) for part in tokens.split(size, 1)], 2)
