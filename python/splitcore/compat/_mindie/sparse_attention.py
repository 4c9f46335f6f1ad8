"""MindIE-SD's `sparse_attention`, which chooses blocks and attends over them."""

from typing import Any

from torch import Tensor

from splitcore._arrays import checked_tensor
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask
from splitcore._numbers import real
from splitcore.compat._mindie.ada_operators import ada_block_sparse_attention, sparse_block_estimate
from splitcore.compat._mindie.operands import attend, half_operand, positive
from splitcore.compat._mindie.video_blocks import top_blocks
from splitcore.compat._mindie.video_order import (
    Latent,
    TokenOrder,
    order_after_text,
    order_of_spans,
)
from splitcore.compat._npu.checks import check_choice, check_shape, check_tensor, refuse_given
from splitcore.compat._npu.layouts import check_rank, tokens_first

_VIDEO_TYPES = ("rf_v2", "rf_v3")
_ADA_STRIDE = 8


@outside_graphs
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool | None = False,
    head_num: int = 1,
    input_layout: str = "BNSD",
    inner_precise: int = 0,
    sparse_type: str | None = None,
    txt_len: int = 0,
    block_size: int = 128,
    latent_shape_q: list[int] | None = None,
    latent_shape_k: list[int] | None = None,
    video_spans: list[dict[str, Any]] | None = None,
    keep_sink: bool | None = True,
    keep_recent: bool | None = True,
    cdf_threshold: float = 1.0,
    sparsity: float = 0.0,
    precision: str = "bf16",
) -> Tensor:
    """Attention over blocks that are chosen from q and k, in layout BNSD or BSND.

    `sparse_type` is None for dense attention, "ada_bsa" for any sequence, or "rf_v2" or "rf_v3" for
    video. `sparsity` is the share of each row's blocks to leave out.

    - "ada_bsa" also takes `is_causal`, `keep_sink`, `keep_recent` and `cdf_threshold`.
    - The video types need `latent_shape_q`, which is (frames, height, width) of the tokens that
      follow `txt_len` tokens of text. `video_spans` describes several videos instead.

    MindIE-SD silently ignores `attn_mask`, and `is_causal` outside "ada_bsa". Both are refused.
    So is any `precision` but "bf16". `inner_precise` changes nothing.
    """
    check_choice("input_layout", input_layout, ("BNSD", "BSND"))
    check_choice("sparse_type", sparse_type, (None, *_VIDEO_TYPES, "ada_bsa"))
    refuse_given("because MindIE-SD ignores it", attn_mask=attn_mask)
    if sparse_type != "ada_bsa":
        check_choice("is_causal", bool(is_causal), [False], "unless sparse_type is 'ada_bsa'")
    if sparse_type not in _VIDEO_TYPES:
        refuse_given("unless sparse_type is 'rf_v2' or 'rf_v3'", video_spans=video_spans)
    check_choice("precision", precision, ["bf16"], "because the quantised kernels are not offered")
    operands = {"q": q, "k": k, "v": v}
    for name, tensor in operands.items():
        check_rank(name, check_tensor(name, tensor), input_layout)
    heads = positive("head_num", head_num)

    if sparse_type is None:
        kv_heads = k.shape[input_layout.index("N")]
        q, k, v = (
            tokens_first(name, tensor, input_layout, heads if name == "q" else kv_heads)
            for name, tensor in operands.items()
        )
        return attend(q, k, v, input_layout, None, scale=scale)

    views = [half_operand(name, tensor, input_layout, heads) for name, tensor in operands.items()]
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else real(scale, "scale")
    size, sparsity = positive("block_size", block_size), _share("sparsity", sparsity)
    if sparse_type == "ada_bsa":
        if size % _ADA_STRIDE:
            raise ValueError(f"block_size is {size}; expected a multiple of {_ADA_STRIDE}")
        common: dict[str, Any] = {
            "input_layout": input_layout,
            "sparse_size": size,
            "num_heads": heads,
            "num_key_value_heads": heads,
            "causal": is_causal,
        }
        chosen = sparse_block_estimate(
            q,
            k,
            stride=_ADA_STRIDE,
            scale_value=scale / _ADA_STRIDE,
            threshold=_share("cdf_threshold", cdf_threshold),
            keep_sink=bool(keep_sink),
            keep_recent=bool(keep_recent),
            row_sparse=1 - sparsity,
            **common,
        )
        return ada_block_sparse_attention(q, k, v, *chosen, scale_value=scale, **common)

    for name, tensor in operands.items():
        check_shape(name, tensor, tuple(q.shape))
        checked_tensor(tensor.detach(), name)
    order = _video_order(
        views[0].shape[1], size, txt_len, latent_shape_q, latent_shape_k, video_spans
    )
    q, k, v = (view[:, order.tokens] for view in views)
    # "rf_v2" gives every sequence the blocks that it chose for the first.
    choosing = slice(1 if sparse_type == "rf_v2" else None)
    blocks = top_blocks(q[choosing].detach(), k[choosing].detach(), size, scale, sparsity)
    blocks[:, :, order.dense_blocks] = True
    blocks[:, :, :, order.dense_blocks] = True
    out = attend(q, k, v, input_layout, Mask(blocks=blocks, block_size=size), scale=scale)
    return out.index_select(input_layout.index("S"), order.tokens.argsort())


def _share(name: str, value: float) -> float:
    number = real(value, name)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} is {number}; expected a number from 0 to 1")
    return number


def _video_order(
    tokens: int, size: int, txt_len: int, shape_q: Any, shape_k: Any, video_spans: Any
) -> TokenOrder:
    """Checks the arguments that say where the videos are, and returns the tokens' new order."""
    if video_spans is not None:
        check_choice("txt_len", txt_len, [0], "with video_spans")
        refuse_given("with video_spans", latent_shape_q=shape_q, latent_shape_k=shape_k)
        return order_of_spans(video_spans, tokens, size)
    latent = Latent.of("latent_shape_q", shape_q)
    if shape_k is not None and Latent.of("latent_shape_k", shape_k) != latent:
        raise ValueError(f"latent_shape_k is {shape_k}; expected latent_shape_q's {tuple(latent)}")
    return order_after_text(txt_len, latent, tokens, size)
