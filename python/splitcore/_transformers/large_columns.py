"""Finds the columns of a head's keys that are too large to share a scale with the others.

Columns are compared over runs of tokens, after each token is divided by its own typical size, so
that padding cannot hide one. Exact columns cost memory and time, and most of the time goes on the
first. So there are two grades: a *severe* column makes a layer start to keep exact columns, and
from then on it keeps every *large* one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

RUN_TOKENS = 32
# A run is judged as if it had this many more tokens of zeros, so chance cannot decide a short one.
_PRIOR_TOKENS = 3
_NORMAL_MEDIAN = 0.6745  # The median of |x| for standard normal x.


class _Sizes(NamedTuple):
    """Four measures of a column. The size of a column in a run is its root mean square."""

    over_median: float  # Its size over that of the median column.
    spike: float  # Its largest element over the size of the median column.
    # Its size over that of the fifth largest column. Up to four large columns, which is two rotary
    # pairs, do not change that one.
    over_fifth: float
    of_many: float  # `over_median`, but at most the fifth largest column's. It finds five or more.


# The largest of 64 normal numbers is about 2.6, so a column below these barely moves the scale.
_LARGE = _Sizes(over_median=3.0, spike=10.0, over_fifth=3.0, of_many=3.0)
# These are just above the keys of SmolLM2-135M, on which only int4 loses much perplexity.
_SEVERE = _Sizes(over_median=17.0, spike=40.0, over_fifth=7.5, of_many=7.5)


def has_spike(keys: Tensor, zeroed: int, only_severe: bool) -> bool:
    """Whether any element seems to be a spike. `zeroed` of the columns are left out.

    This runs at every step, so it uses NumPy, whose small operations are quicker than PyTorch's.
    """
    sizes = np.abs(keys.float().numpy())
    sizes.sort()
    median = sizes[..., (sizes.shape[-1] + zeroed - 1) // 2]
    limit = (_SEVERE if only_severe else _LARGE).spike
    return bool((sizes[..., -1] * (_NORMAL_MEDIAN / limit) > median).any())


def find_large_columns(keys: Tensor, known: Tensor, only_severe: bool) -> Tensor:
    """Returns [heads, n] more columns to keep exact, beside the `known` ones of the same form.

    `keys` is [batch, heads, tokens, width]. With `only_severe`, it finds none unless one is severe.
    Every head gets as many as the head that needs most, and fills them with its next largest.
    """
    sizes = _measure(keys)

    def excess(limits: _Sizes) -> Tensor:
        return (sizes / sizes.new_tensor(limits)).amax(2).scatter_(1, known, -1)

    if only_severe and not excess(_SEVERE).max() > 1:
        return known[:, :0]
    large = excess(_LARGE)
    return large.topk(int((large > 1).sum(1).max())).indices


def _measure(keys: Tensor) -> Tensor:
    """[heads, width, 4]: the fields of `_Sizes`, each at its largest in any run of any sequence."""
    batch, heads, tokens, width = keys.shape
    sizes = keys.float().abs()
    # A few large elements barely move the mean of the square roots.
    typical = sizes.sqrt().mean(3, keepdim=True).square_()
    # A sequence's first key is often tiny in most columns, which does not make the others large.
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
    of_many = over_median / over_fifth.clamp(min=1)
    return torch.stack([over_median, spike, over_fifth, of_many], dim=4).nan_to_num_(0).amax((0, 2))
