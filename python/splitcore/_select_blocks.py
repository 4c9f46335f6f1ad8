"""Chooses a block mask from q and k."""

from dataclasses import replace
from typing import Any, Literal

from splitcore import _native
from splitcore._arrays import Array, kind_of
from splitcore._call import Operand
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask, as_block_pair, as_block_size, borrow_mask
from splitcore._numbers import integer, real
from splitcore._quantized import Quantized, borrow_operand, data_of
from splitcore._tensor_checks import any_requires_gradients


@outside_graphs
def select_blocks(
    q: Operand,
    k: Operand,
    block_size: int | tuple[int, int] = 128,
    keep_mass: float = 0.95,
    top_k: int | None = None,
    mask: Mask | None = None,
    scale: float | None = None,
    layout: Literal["bhsd", "bshd"] = "bhsd",
) -> Array:
    """Chooses the blocks of the score matrix that hold most of the attention. It is approximate.

    A block's attention is estimated as its visible pairs times exp(scale * mean q . mean k). Each
    row of blocks always keeps its first block, its diagonal blocks and any block whose estimate is
    not finite. It then adds blocks from the largest estimate down. A block that `mask` hides wholly
    is never kept.

    Args:
        q, k: as for `attention`, on the CPU. They may require gradients, and get none.
        block_size: the queries and the keys in a block, as one number or a pair.
        keep_mass: the share of each row's estimated attention to keep, in (0, 1].
        top_k: the most blocks in a row. The blocks that are always kept count towards it, and stay
            even if there are more of them.
        mask: the mask that attention will apply besides the chosen blocks.
        scale: multiplies the dot product. Defaults to 1 / sqrt(head_dim).
        layout: the axis order of q and k.

    Returns:
        A boolean array of q's library, [batch, q_heads, rows, columns], for `Mask(blocks=...)`.
    """
    size = as_block_size(block_size, "block_size")
    like = data_of(q)
    kind = kind_of(like.__class__)
    blocks = _native.select_blocks(
        borrow_operand(_detached(q), "q"),
        borrow_operand(_detached(k), "k"),
        *as_block_pair(size),
        real(keep_mass, "keep_mass"),
        None if top_k is None else integer(top_k, "top_k"),
        None if mask is None else borrow_mask(mask),
        None if scale is None else real(_detached(scale), "scale"),
        layout,
        kind.allocate,
        like,
    )
    return kind.publish(blocks, like)


def _detached(value: Any) -> Any:
    """Returns the value without its link to autograd, because a boolean result has no gradient."""
    if isinstance(value, Quantized):
        return replace(value, scale=_detached(value.scale), offset=_detached(value.offset))
    return value.detach() if any_requires_gradients(value) else value
