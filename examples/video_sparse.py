"""Attends within a sliding 3-D window over a video latent, and times that beside dense attention.

    python examples/video_sparse.py

The default latent is Wan 2.1's for 81 frames at 480p: 21 x 30 x 52 = 32,760 tokens. In the usual
order of frame, row and column, a token's neighbours are scattered over the sequence. So the tokens
are reordered into small 3-D tiles, and the window slides a tile at a time. Each pair of tiles is
then one block of the mask, which is either wholly kept or wholly hidden.

Blocks whose sizes are multiples of 16 are the fastest, but a tile must divide the latent, and no
tile that divides 21 x 30 x 52 holds a multiple of 16 tokens. The default of 3 x 6 x 4 holds 72.
"""

import argparse
import time

import numpy as np
from numpy.typing import NDArray

import splitcore as sc

HEAD_DIM = 128


def coordinates(shape: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns the (frame, row, column) of each element of a 3-D grid, as [elements, 3]."""
    return np.indices(shape.tolist()).reshape(3, -1).T


def window_blocks(grid: NDArray[np.int64], window: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Returns which tiles each tile sees. At an edge the window stops, and so keeps its size."""
    tiles = coordinates(grid)
    first = (tiles - window // 2).clip(0, np.maximum(grid - window, 0))[:, None]
    return np.asarray(((first <= tiles) & (tiles < first + window)).all(axis=-1))


def main() -> None:
    parser = argparse.ArgumentParser(description="A sliding 3-D window beside dense attention")
    for name, default, meaning in (
        ("--latent", [21, 30, 52], "the latent's size, in tokens"),
        ("--tile", [3, 6, 4], "a tile's size, in tokens"),
        ("--window", [3, 3, 5], "the window's size, in tiles"),
    ):
        parser.add_argument(
            name, type=int, nargs=3, default=default, metavar=("T", "H", "W"), help=meaning
        )
    parser.add_argument("--heads", type=int, default=2, help="Wan 2.1 has 12 or 40")
    parser.add_argument("--save", metavar="FILE", help="save the blocks, for `splitcore plan`")
    arguments = parser.parse_args()
    latent, tile, window = np.array([arguments.latent, arguments.tile, arguments.window])
    if min(*latent, *tile, *window, arguments.heads) < 1:
        parser.error("expected positive sizes")
    for axis, length, side in zip(("frames", "rows", "columns"), latent, tile, strict=True):
        if length % side:
            parser.error(f"--tile has {side} {axis}; expected a divisor of --latent's {length}")

    tokens, block_size, grid = int(latent.prod()), int(tile.prod()), latent // tile
    tile_of = np.ravel_multi_index(tuple((coordinates(latent) // tile).T), tuple(grid))
    order = np.argsort(tile_of, kind="stable")
    blocks = window_blocks(grid, window)
    mask = sc.Mask(blocks=blocks, block_size=block_size)
    print(f"{tokens} tokens in blocks of {block_size}, of which {blocks.mean():.1%} are kept")
    if arguments.save:
        try:
            np.save(arguments.save, blocks)
        except OSError as error:
            parser.error(f"--save cannot write {arguments.save}: {error.strerror}")

    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, arguments.heads, tokens, HEAD_DIM), np.float32)
    start = time.perf_counter()
    sc.attention(q, k, v)
    dense = time.perf_counter() - start

    # The time includes the reordering, which a model would do only once for all its layers.
    start = time.perf_counter()
    out = np.empty_like(q)
    out[:, :, order] = sc.attention(*(x.take(order, axis=2) for x in (q, k, v)), mask=mask)
    sparse = time.perf_counter() - start
    print(f"Dense {dense:.3f} s, window {sparse:.3f} s: {dense / sparse:.1f} times as fast")

    # Check some queries of the last head against plain NumPy, in the tokens' first order.
    queries = np.linspace(0, tokens - 1, 32).astype(int)
    scores = q[0, -1, queries].astype(np.float64) @ k[0, -1].T / np.sqrt(HEAD_DIM)
    weights = np.exp(scores - scores.max()) * blocks[tile_of[queries, None], tile_of]
    expected = weights @ v[0, -1] / weights.sum(axis=-1, keepdims=True)
    difference = np.abs(out[0, -1, queries] - expected).max()
    print(f"The largest difference from NumPy is {difference:.1e}")
    if not difference < 1e-4:
        raise SystemExit("The results differ")


if __name__ == "__main__":
    main()
