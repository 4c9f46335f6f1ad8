"""How the sparse type "ada_bsa" estimates each block's attention, and chooses blocks from that."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_SCORES = 1 << 22  # The scores that are held at once, unless one row of blocks has more.
_FEWEST_LIMITED_BLOCKS = 10  # `row_sparse` does not limit a row with fewer blocks.


def block_masses(
    q: Tensor, k: Tensor, size: int, stride: int, scale: float, causal: bool
) -> Tensor:
    """Estimates the attention in each block of one sequence, as float32 [heads, rows, columns].

    q and k are [tokens, heads, width]. The score matrix is cut into cells of `stride` by `stride`,
    and a cell's score is the sum of its antidiagonal. A block's mass is the sum, over its cells, of
    the softmax along each row of cells. With `causal`, blocks past the diagonal have none.
    """
    # The cells along each side of a block, which may be larger than the sequence.
    cells = math.ceil(min(size, max(len(q), len(k))) / stride)
    heads, group = q.shape[1], q.shape[1] // k.shape[1]
    rows, columns = math.ceil(len(q) / size), math.ceil(len(k) / size)
    masses = q.new_zeros((heads, rows, columns), dtype=torch.float32)
    rows_at_once = max(_MOST_SCORES // (columns * cells * cells), 1)
    for head in range(heads):
        # With each cell's queries reversed, one dot product adds up its antidiagonal.
        q_cells = _in_cells(q[:, head], stride).flip(1).flatten(1) * scale
        k_cells = _in_cells(k[:, head // group], stride).flatten(1)
        for first in range(0, rows, rows_at_once):
            end = min(first + rows_at_once, rows)
            visible_cells = k_cells[: end * cells if causal else None]
            with torch.autocast(q.device.type, enabled=False):  # Rounding would change the ranking.
                scores = q_cells[first * cells : end * cells] @ visible_cells.T
            if causal:
                row, column = (torch.arange(n, device=q.device) // cells for n in scores.shape)
                scores.masked_fill_(column > first + row[:, None], -math.inf)
            # Pooling with a divisor of 1 sums each block, and `ceil_mode` keeps the short ones.
            sums = torch.nn.functional.avg_pool2d(
                scores.softmax(-1)[None], cells, ceil_mode=True, divisor_override=1
            )[0]
            masses[head, first:end, : sums.shape[1]] = sums
    return masses


def _in_cells(tokens: Tensor, stride: int) -> Tensor:
    """Copies [tokens, width] to float32 [cells, stride, width]. Zeros fill the last cell."""
    padded = torch.nn.functional.pad(tokens.float(), (0, 0, 0, -len(tokens) % stride))
    return padded.reshape(len(padded) // stride, stride, tokens.shape[1])


@dataclass(frozen=True)
class ChoiceRule:
    """The arguments of `sparse_block_estimate` that say which blocks a row keeps."""

    threshold: float
    row_sparse: float
    causal: bool
    keep_sink: bool
    keep_recent: bool

    def choose(self, masses: Tensor) -> Tensor:
        """Returns which blocks are kept, as booleans shaped like `masses`."""
        rows, columns = masses.shape[1:]
        column = torch.arange(columns, device=masses.device)
        row = torch.arange(rows, device=masses.device)[:, None]
        # The number of blocks that each row can see, as [rows, 1].
        visible = (row + 1).clamp(max=columns) if self.causal else torch.full_like(row, columns)
        # These blocks are kept without a place in the ranking, or a share in `threshold`.
        unranked = ((column == 0) & self.keep_sink) | (
            (column == visible - 1) & (self.keep_recent or not self.causal)
        )
        masses = masses.masked_fill(unranked, 0)
        # A comparison with NaN is false, so a row with a NaN keeps all of its blocks.
        kept = ~(masses < self._least_kept_mass(masses, visible)) | unranked | (column == 0)
        return (kept | ((visible <= 2) & self.causal)) & (column < visible)

    def _least_kept_mass(self, masses: Tensor, visible: Tensor) -> Tensor:
        """Returns the mass that a block needs in order to be kept, as [heads, rows, 1]."""
        ranked = masses.sort(descending=True).values
        totals = ranked.cumsum(-1)
        # The rank of the last block that is kept. At `visible`, all are.
        if self.threshold < 1:
            last = (totals < self.threshold * totals[..., -1:]).sum(-1, keepdim=True)
        else:
            last = visible.expand(len(masses), -1, 1)
        most = visible.float() * min(self.row_sparse, 1)
        is_limited = (last > most) & (visible >= _FEWEST_LIMITED_BLOCKS)
        last = torch.where(is_limited, most.long() - 1, last)
        # Infinity serves rank -1, which keeps no block, and 0 the rank after the last.
        ends = [torch.full_like(totals[..., :1], value) for value in (math.inf, 0)]
        return torch.cat([ends[0], ranked, ends[1]], -1).gather(-1, last + 1)
