"""Finds the outlier channels of a head's keys: those too large to be quantised with the others.

A quantised cache stores outlier channels unrounded. The code calls a channel a `column`, and the
unrounded values `exact`. Channels are compared over runs of `RUN_TOKENS` tokens. Each token is
first divided by its own typical magnitude, so that padding tokens cannot hide an outlier.

Outlier channels cost memory and time, and a layer's first one costs most of that time. So there are
two thresholds: a layer starts to keep them when it meets a *severe* channel, and from then on it
keeps every *large* one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

RUN_TOKENS = 32
# `over_median` is computed as if the channel had this many more tokens of zeros, so that a short
# run does not pass a threshold by chance.
_PRIOR_TOKENS = 3
_NORMAL_MEDIAN = 0.6745  # The median of |x| for standard normal x.


class _Sizes(NamedTuple):
    """Four measures of how large a channel is. Its size is its root mean square over a run."""

    over_median: float  # The channel's size, over the median channel's size.
    spike: float  # The channel's largest element, over the median channel's size.
    # The channel's size, over the fifth largest channel's size. This finds up to four outliers (two
    # rotary pairs), since the fifth largest is then an ordinary channel.
    over_fifth: float
    # `over_median`, capped at that of the fifth largest channel. This finds five or more outliers.
    capped: float


# A channel is large if any measure exceeds its threshold here. The largest magnitude among 64
# normal numbers is about 2.6, so a channel below these thresholds barely changes a token's scale.
_LARGE = _Sizes(over_median=3.0, spike=10.0, over_fifth=3.0, capped=3.0)
# The thresholds for a severe channel are just above the measures of SmolLM2-135M's keys. On that
# model, int4 is the only format whose perplexity gets much worse if every channel is rounded.
_SEVERE = _Sizes(over_median=17.0, spike=40.0, over_fifth=7.5, capped=7.5)


def has_spike(keys: Tensor, zeroed: int, only_severe: bool) -> bool:
    """Whether any token has an element so far above its others that a full search is worthwhile.

    `zeroed` is the number of known outlier channels, which are zero in `keys` and are left out of
    the median. This runs at every step, so it uses NumPy, whose small operations are quicker than
    PyTorch's.
    """
    sizes = np.abs(keys.float().numpy())
    sizes.sort()
    median = sizes[..., (sizes.shape[-1] + zeroed - 1) // 2]
    limit = (_SEVERE if only_severe else _LARGE).spike
    return bool((sizes[..., -1] * (_NORMAL_MEDIAN / limit) > median).any())


def find_large_columns(keys: Tensor, known: Tensor, only_severe: bool) -> Tensor:
    """Returns the indices of the large channels that are not yet in `known`, as [heads, n].

    `keys` is [batch, heads, tokens, width], and `known` has a row of indices for each head. With
    `only_severe`, the result is empty unless some channel is severe. All heads get the same number
    of channels, so a head with fewer large ones makes up the number with its next largest.
    """
    sizes = _measure(keys)

    def excess(limits: _Sizes) -> Tensor:
        return (sizes / sizes.new_tensor(limits)).amax(2).scatter_(1, known, -1)

    if only_severe and not excess(_SEVERE).max() > 1:
        return known[:, :0]
    large = excess(_LARGE)
    return large.topk(int((large > 1).sum(1).max())).indices


def _measure(keys: Tensor) -> Tensor:
    """Returns each channel's `_Sizes` as [heads, width, 4]: the maxima over runs and sequences."""
    batch, heads, tokens, width = keys.shape
    sizes = keys.float().abs()
    # A token's typical magnitude is the squared mean of its square roots, which a few large
    # elements barely change.
    typical = sizes.sqrt().mean(3, keepdim=True).square_()
    # A sequence's first key is often tiny in most channels, which would make its other channels
    # look large. So each token uses the next token's typical magnitude if that is greater.
    typical[:, :, :-1] = torch.fmax(typical[:, :, :-1], typical[:, :, 1:])
    sizes = sizes.div_(typical).nan_to_num_(0)

    run = min(tokens, RUN_TOKENS)
    if remainder := tokens % run:  # The last run then overlaps the one before it.
        sizes = torch.cat([sizes[:, :, :-remainder], sizes[:, :, -run:]], dim=2)
    runs = sizes.reshape(batch, heads, -1, run, width)
    lengths = runs.amax(4).count_nonzero(3)[..., None]  # Padding may be tokens of zeros.
    norms = vector_norm(runs, dim=3)
    ranked = norms.sort(descending=True).values
    median, fifth = (ranked[..., rank, None] for rank in (width // 2, min(4, width // 2)))
    over_median = norms / median * (lengths / (lengths + _PRIOR_TOKENS)).sqrt()
    spike = runs.amax(3) / median * lengths.sqrt()
    over_fifth = norms / fifth
    capped = over_median / over_fifth.clamp(min=1)
    return torch.stack([over_median, spike, over_fifth, capped], dim=4).nan_to_num_(0).amax((0, 2))
