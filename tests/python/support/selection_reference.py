"""`select_blocks` in float64, straight from its definition. It shares no code with the library."""

import numpy as np

import splitcore as sc
from reference import values_of, visible_pairs


def as_pair(size):
    return size if isinstance(size, tuple) else (size, size)


def dense_mask(mask, batch, heads, queries, keys):
    """Booleans [batch, heads, queries, keys] for visible pairs, and positions [batch, queries]."""
    bands, positions = zip(
        *(visible_pairs(mask, b, queries, keys) for b in range(batch)), strict=True
    )
    seen = np.broadcast_to(np.stack(bands)[:, None], (batch, heads, queries, keys))
    if mask.keep is not None:
        seen = seen & mask.keep
    if mask.blocks is not None:
        blocks = mask.blocks.reshape((1,) * (4 - mask.blocks.ndim) + mask.blocks.shape)
        blocks = blocks.repeat(heads // blocks.shape[1], 1)
        for axis, tokens, size in zip(
            (2, 3), (queries, keys), as_pair(mask.block_size), strict=True
        ):
            blocks = blocks.take(np.arange(tokens) // size, axis, mode="clip")
        seen = seen & blocks
    return seen, np.stack(positions)[..., 0]


def block_sums(x, size, axis):
    return np.add.reduceat(x, np.arange(0, x.shape[axis], size), axis)


def block_means(x, used, size):
    """The mean of each block's used tokens. x is [batch, heads, tokens, width]."""
    sums = block_sums(np.where(used[..., None], x, 0), size, 2)
    return sums / block_sums(used.astype(int), size, 2).clip(1)[..., None]


def estimates(q, k, block_size, mask, scale):
    """Returns each block's log of estimated attention, and whether it is visible or always kept."""
    (batch, heads, queries, width), (_, kv_heads, keys, _) = q.shape, k.shape
    rows, columns = as_pair(block_size)
    seen, positions = dense_mask(mask, batch, heads, queries, keys)
    pairs = block_sums(block_sums(seen.astype(int), rows, 2), columns, 3)
    seen_keys = seen.reshape(batch, kv_heads, -1, keys).any(2)
    with np.errstate(all="ignore"):
        q_means = block_means(q, seen.any(3), rows)
        k_means = block_means(k, seen_keys, columns).repeat(heads // kv_heads, 1)
        scores = q_means @ k_means.swapaxes(2, 3) * (width**-0.5 if scale is None else scale)
        log_mass = scores + np.log(pairs)
    is_own_key = (positions[:, None, :, None] == np.arange(keys)).astype(int)
    always = (block_sums(block_sums(is_own_key, rows, 2), columns, 3) > 0) | ~np.isfinite(scores)
    always[..., 0] = True
    return log_mass, pairs > 0, always & (pairs > 0)


def assert_right_choice(
    blocks, q, k, block_size=128, keep_mass=0.95, top_k=None, mask=None, scale=None, layout="bhsd"
):
    """Checks the result of `select_blocks`. Rounding may decide between nearly equal choices."""
    q, k = (values_of(x) if layout == "bhsd" else values_of(x).swapaxes(1, 2) for x in (q, k))
    log_mass, visible, always = estimates(q, k, block_size, mask or sc.Mask(), scale)
    assert (blocks.dtype, blocks.shape) == (np.bool_, visible.shape)
    assert not (blocks & ~visible).any(), "a hidden block was kept"
    assert not (always & ~blocks).any(), "a block that is always kept was dropped"

    slack = 1e-4
    added, dropped = blocks & ~always, visible & ~blocks
    least_added = np.where(added, log_mass, np.inf).min(-1)
    assert (np.where(dropped, log_mass, -np.inf).max(-1) <= least_added + slack).all()

    log_mass = np.where(np.isfinite(log_mass), log_mass, -np.inf)
    mass = np.exp(log_mass - log_mass.max(-1, keepdims=True, initial=-1e300))
    share = mass / mass.sum(-1, keepdims=True).clip(1)
    count, kept_share = blocks.sum(-1), (share * blocks).sum(-1)
    most = np.inf if top_k is None else top_k
    has_enough = (count >= most) | ((kept_share >= keep_mass - slack) & (keep_mass < 1))
    assert (has_enough | ~dropped.any(-1)).all(), "a row has too few blocks"
    share_before_last = kept_share - np.where(added, share, 1).min(-1)
    needs_last = (count <= most) & (share_before_last < keep_mass + slack)
    assert (needs_last | ~added.any(-1)).all(), "a row has too many blocks"
