"""The order in which the sparse types "rf_v2" and "rf_v3" lay out a sequence's tokens.

A video's frames are cut into patches of 8 by 8 tokens, so that a block holds tokens that are close
in the picture. Text and other context come after the video.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitcore._numbers import integer
from splitcore.compat._mindie.operands import positive

_PATCH = 8


class Latent(NamedTuple):
    """A video's shape, in tokens."""

    frames: int
    height: int
    width: int

    @classmethod
    def of(cls, name: str, shape: Any) -> "Latent":
        if isinstance(shape, Tensor | np.ndarray):
            shape = shape.tolist()
        if not isinstance(shape, Sequence) or len(shape) != 3:
            raise ValueError(f"{name} is {shape!r}; expected (frames, height, width)")
        return cls(*(positive(f"{name}[{axis}]", size) for axis, size in enumerate(shape)))

    def first_frame_blocks(self, block_size: int) -> int:
        return math.ceil(self.height * self.width / block_size)

    def patch_order(self) -> Tensor:
        """Returns the indices of the video's tokens, in their new order.

        Each frame gives its whole patches, then the rows below them, then the columns beside them.
        If a frame has any such rest, the first frame keeps its order.
        """
        grid = torch.arange(math.prod(self), device="cpu").view(self)
        down, across = self.height // _PATCH, self.width // _PATCH
        height, width = down * _PATCH, across * _PATCH
        patches = grid[:, :height, :width].reshape(self.frames, down, _PATCH, across, _PATCH)
        parts = patches.transpose(2, 3), grid[:, height:], grid[:, :height, width:]
        order = torch.cat([part.flatten(1) for part in parts], 1)
        if (height, width) != (self.height, self.width):
            order[0] = grid[0].flatten()
        return order.flatten()


class TokenOrder(NamedTuple):
    """A sequence's new order."""

    tokens: Tensor  # The old index of each token.
    dense_blocks: list[int]  # The blocks that see every block, and that every block sees.


def order_after_text(txt_len: Any, latent: Latent, tokens: int, block_size: int) -> TokenOrder:
    """Orders a sequence that consists of `txt_len` tokens of text, and then one video."""
    text = integer(txt_len, "txt_len")
    if text < 0 or text + math.prod(latent) != tokens:
        raise ValueError(
            f"txt_len is {text} and latent_shape_q is {tuple(latent)}; expected text and video "
            f"that add up to the {tokens} tokens"
        )
    blocks = math.ceil(tokens / block_size)
    # MindIE-SD counts the text's blocks from the end, so the text may begin one block before them.
    text_blocks = range(blocks - math.ceil(text / block_size), blocks)
    return TokenOrder(
        torch.cat([text + latent.patch_order(), torch.arange(text, device="cpu")]),
        [*range(latent.first_frame_blocks(block_size)), *text_blocks],
    )


def order_of_spans(video_spans: Any, tokens: int, block_size: int) -> TokenOrder:
    """Orders a sequence that has several videos, with context before, between or after them.

    Each video starts a block. Context fills the rest of the block in which the one before it ends.
    """
    spans = _checked_spans(video_spans, tokens)
    is_context = torch.ones(tokens, dtype=torch.bool, device="cpu")
    for start, latent in spans:
        is_context[start : start + math.prod(latent)] = False
    context = is_context.nonzero().flatten()

    parts: list[Tensor] = []
    dense_blocks: list[int] = []
    for index, (start, latent) in enumerate(spans):
        placed = sum(map(len, parts))
        gap = -placed % block_size
        if gap > len(context):
            raise ValueError(
                f"video_spans[{index}] needs {gap} tokens outside the videos to start a block, and "
                f"{len(context)} are left; expected more context, or videos of whole blocks"
            )
        parts += [context[:gap], start + latent.patch_order()]
        context = context[gap:]
        first = (placed + gap) // block_size
        dense_blocks += range(first, first + latent.first_frame_blocks(block_size))
    order = torch.cat([*parts, context])
    dense_blocks += (is_context[order].nonzero().flatten() // block_size).unique().tolist()
    return TokenOrder(order, dense_blocks)


def _checked_spans(video_spans: Any, tokens: int) -> list[tuple[int, Latent]]:
    """Returns each video's first token and shape."""
    if not isinstance(video_spans, Sequence) or not video_spans:
        raise ValueError(f"video_spans is {video_spans!r}; expected a list of one or more spans")
    spans, end = [], 0
    for index, span in enumerate(video_spans):
        name = f"video_spans[{index}]"
        if not isinstance(span, Mapping) or not {"start", "latent_shape"} <= span.keys():
            raise ValueError(f"{name} is {span!r}; expected a dict with 'start' and 'latent_shape'")
        start = integer(span["start"], f"{name}['start']")
        latent = Latent.of(f"{name}['latent_shape']", span["latent_shape"])
        if start < end or start + math.prod(latent) > tokens:
            raise ValueError(
                f"{name} covers the tokens [{start}, {start + math.prod(latent)}); expected it to "
                f"lie within [{end}, {tokens})"
            )
        spans.append((start, latent))
        end = start + math.prod(latent)
    return spans
