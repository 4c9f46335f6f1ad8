"""Checks Ascend's quantisation arguments, and puts the codes and scales in a `KernelCall`.

docs/ascend.md defines the modes. Here "factors" means either scales or offsets.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from splitcore._quantized import Format
from splitcore.compat._arguments import given_together
from splitcore.compat._npu.arguments import Arguments
from splitcore.compat._npu.cache_forms import MX_BLOCK
from splitcore.compat._npu.checks import (
    HALF_DTYPES,
    AtLeast,
    check_choice,
    check_shape,
    check_tensor,
    refuse_given,
)
from splitcore.compat._npu.kernel_call import Coded, KernelCall
from splitcore.compat._npu.layouts import width_of
from splitcore.compat._npu.operands import Operands

_PLAIN_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
_INT8_SCALES = ("dequant_scale1", "quant_scale1", "dequant_scale2")
_KV_SCALES = ("key_antiquant_scale", "value_antiquant_scale")
_KV_OFFSETS = ("key_antiquant_offset", "value_antiquant_offset")
_STACKED = ("antiquant_scale", "antiquant_offset")
_MX_PAIR = 2 * MX_BLOCK  # MXFP8 scales are stored in pairs, which cover this many elements.
# In modes 1, 3 and 6, factors are indexed by a token's position in its sequence. In modes 4 and 5,
# they are indexed by its page and slot.
_MODES_BY_POSITION = (1, 3, 6)
_MODES_BY_PAGE = (4, 5)


def set_input_quantization(arguments: Arguments, operands: Operands, call: KernelCall) -> None:
    """Checks the dtypes of q, k and v, and replaces the quantised ones in `call` with `Coded`.

    There are four cases: nothing is quantised, only K and V are, all three are int8, or all three
    are MXFP8. Arguments that belong to another case are refused.
    """
    dtype = check_tensor("query", operands.q, (*HALF_DTYPES, torch.int8, torch.float8_e4m3fn)).dtype
    when = f"with a query of {dtype}"
    if dtype != torch.int8:
        refuse_given(when, **arguments.named(*_INT8_SCALES))
    if dtype != torch.float8_e4m3fn:
        check_choice("query_quant_mode", arguments.query_quant_mode, [0], when)
        refuse_given(when, dequant_scale_query=arguments.dequant_scale_query)
    if dtype in HALF_DTYPES and operands.k.dtype not in _PLAIN_DTYPES:
        _set_quantized_caches(arguments, operands, call)
        return
    check_tensor("key", operands.k, [dtype])
    check_tensor("value", operands.v, [dtype])
    refuse_given(when, **arguments.named(*_KV_OFFSETS, *_STACKED))
    if dtype in HALF_DTYPES:
        companions = "query_rope", "key_rope", "key_shared_prefix", "value_shared_prefix"
        for name, tensor in arguments.named(*companions).items():
            if tensor is not None:
                check_tensor(name, tensor, [dtype])
    if dtype == torch.float8_e4m3fn:
        _set_mxfp8(arguments, operands, call)
        return
    refuse_given(f"{when} and a key of the same", **arguments.named(*_KV_SCALES))
    if dtype == torch.int8:
        _set_all_int8(arguments, operands, call)


def value_width(operands: Operands) -> int:
    return _width(operands.v)


def set_output_quantization(
    arguments: Arguments, operands: Operands, call: KernelCall
) -> torch.dtype:
    """Adds the scale and offset of any int8 output to `call`. Returns the output's dtype."""
    query_dtype = operands.q.dtype
    (scale_name, scale), (offset_name, offset) = arguments.named(
        "quant_scale2", "quant_offset2"
    ).items()
    if scale is None:
        refuse_given(f"without {scale_name}", **{offset_name: offset})
        like = operands.q if operands.rope is None else operands.rope[0]
        dtypes = [like.dtype] if like.dtype in HALF_DTYPES else list(HALF_DTYPES)
    else:
        dtypes = [torch.int8]
        allowed = [torch.float32, *([torch.bfloat16] if query_dtype == torch.bfloat16 else [])]
        channels = operands.heads, value_width(operands)
        scale = check_tensor(scale_name, scale, allowed)
        offset = torch.zeros_like(scale) if offset is None else _like(offset_name, offset, scale)
        for key, factors in (("out_scale", scale), ("out_offset", offset)):
            call.ascend_options[key] = (
                _per_channel(scale_name, factors, *channels).float().expand(channels)
            )
    dtype = arguments.out_dtype or dtypes[0]
    check_choice("out_dtype", dtype, dtypes)
    return dtype


def _format(name: str, codes: Tensor, mode: int) -> Format:
    if mode == 6:
        check_tensor(name, codes, (torch.uint8, torch.float4_e2m1fn_x2))
        return "mxfp4"
    check_tensor(name, codes, (torch.int8, torch.int32))
    return "int8" if codes.dtype == torch.int8 else "int4"


def _width(view: Tensor) -> int:
    """The number of values in one token's row. A 4-bit format holds two in each byte."""
    if view.dtype in (*HALF_DTYPES, torch.int8, torch.float8_e4m3fn):
        return width_of(view)
    return 2 * view.element_size() * width_of(view)


def _bytes(codes: Tensor) -> Tensor:
    """Views codes as `Quantized` stores them: int8 as it is, and 4-bit codes as uint8."""
    if codes.dtype == torch.int8:
        return codes
    return (codes if codes.stride(-1) == 1 else codes.contiguous()).view(torch.uint8)


def _exponents(name: str, scale: Any) -> Tensor:
    """Checks E8M0 scales, and views them as uint8."""
    return check_tensor(name, scale, (torch.uint8, torch.float8_e8m0fnu)).view(torch.uint8)


def _like(name: str, offset: Any, scale: Tensor) -> Tensor:
    """Checks that an offset has the dtype and shape of its scale."""
    checked = check_tensor(name, offset, [scale.dtype])
    check_shape(name, checked, tuple(scale.shape))
    return checked


def _per_channel(name: str, factors: Tensor, heads: int, width: int) -> Tensor:
    check_choice(f"the size of {name}", factors.numel(), (1, heads * width))
    return factors.reshape(1, 1) if factors.numel() == 1 else factors.reshape(heads, width)


def _factors(name: str, factors: Tensor, mode: int, codes: Tensor, operands: Operands) -> Tensor:
    """Checks the scales or offsets of K or V, and views them to broadcast against the codes.

    If `_by_position` is true, the result is [batch, heads, position, width] instead.
    """
    heads, batch = operands.kv_heads, operands.batch.size
    if mode in (0, 2):
        check_tensor(name, factors, [operands.q.dtype])
        if mode == 0:
            return _per_channel(name, factors, heads, _width(codes))
        check_shape(name, factors, (heads,))
        return factors[:, None]

    factors = _exponents(name, factors) if mode == 6 else factors
    check_tensor(name, factors, [torch.uint8 if mode == 6 else torch.float32])
    keys = AtLeast(operands.batch.columns)
    shapes: dict[int, list[tuple[int | AtLeast, ...]]] = {
        1: [(batch, keys), (1, batch, keys)],
        3: [(batch, heads, keys)],
        4: [(len(codes), operands.block_size)],
        5: [(len(codes), heads, operands.block_size)],
        6: [(1, batch, heads, keys, _width(codes) // MX_BLOCK)],
    }
    check_shape(name, factors, *shapes[mode])
    if mode in (1, 4):
        factors = factors.flatten(end_dim=-2)[:, None]
    by_head = factors[0] if mode == 6 else factors[..., None]
    if mode in _MODES_BY_PAGE:
        return by_head.transpose(1, 2)
    return by_head if _by_position(mode, operands) else by_head[:, :, : keys.size].transpose(1, 2)


def _by_position(mode: int, operands: Operands) -> bool:
    """Whether the factors are indexed by position while the codes are paged or packed."""
    return mode in _MODES_BY_POSITION and (operands.paged or operands.packed)


def _cache_factors(arguments: Arguments) -> list[tuple[str, int, Tensor, Tensor | None]]:
    """Returns (the scale's name, mode, scale, offset) for K and then for V.

    The separate arguments for K and V take precedence over the stacked `antiquant_scale`.
    """
    scales, offsets = arguments.named(*_KV_SCALES), arguments.named(*_KV_OFFSETS)
    if not given_together(**scales) and arguments.antiquant_scale is not None:
        refuse_given("with antiquant_scale", **offsets)
        name, mode = "antiquant_scale", arguments.antiquant_mode
        check_choice("antiquant_mode", mode, (0, 1))
        scale, offset = check_tensor(name, arguments.antiquant_scale), arguments.antiquant_offset
        check_shape(name, scale, (2, *scale.shape[1:]))
        pair = (None, None) if offset is None else _like("antiquant_offset", offset, scale)
        return [(name, mode, scale[side], pair[side]) for side in (0, 1)]

    (k_name, k_mode), (v_name, v_mode) = arguments.named(
        "key_antiquant_mode", "value_antiquant_mode"
    ).items()
    check_choice(k_name, k_mode, range(7))
    check_choice(v_name, v_mode, (k_mode, k_mode or 1), f"with {k_name} {k_mode}")
    given_together(**offsets)
    return [
        (
            name,
            mode,
            check_tensor(f"{name}, for a key of {arguments.key.dtype},", scale),
            None if offset is None else _like(offset_name, offset, scale),
        )
        for (name, scale), (offset_name, offset), mode in zip(
            scales.items(), offsets.items(), (k_mode, v_mode), strict=True
        )
    ]


def _set_quantized_caches(arguments: Arguments, operands: Operands, call: KernelCall) -> None:
    """Handles a float query with quantised K and V. A shared prefix uses the same factors."""
    refuse_given("with a quantised key", query_rope=arguments.query_rope)
    check_tensor("value", operands.v, [operands.k.dtype])
    coded, prefix = [], []
    for side, (name, mode, scale, offset) in enumerate(_cache_factors(arguments)):
        codes = (operands.k, operands.v)[side]
        format = _format("key", codes, mode)
        if mode in _MODES_BY_PAGE and not operands.paged:
            raise ValueError(f"block_table is missing; expected it with {name} in mode {mode}")
        if mode in _MODES_BY_POSITION:
            refuse_given(f"with {name} in mode {mode}", **arguments.named("key_shared_prefix"))
        scale = _factors(name, scale, mode, codes, operands)
        offset = None if offset is None else _factors(name, offset, mode, codes, operands)
        by_position = _by_position(mode, operands)
        coded.append(Coded(_bytes(codes), scale, by_position, format=format, offset=offset))
        if operands.prefix is not None:
            shared = check_tensor("the shared prefix", operands.prefix[side], [codes.dtype])
            prefix.append(Coded(_bytes(shared), scale, format=format, offset=offset))
    call.k, call.v = coded
    call.options["shared_prefix"] = prefix or None


def _one_scale(name: str, scale: Any) -> Tensor:
    checked = check_tensor(name, scale, (torch.float32, torch.int64, torch.uint64))
    check_choice(f"the size of {name}", checked.numel(), [1])
    # A 64-bit scale holds the float32's bits in its low half.
    return (
        checked.reshape(1)
        if checked.is_floating_point()
        else checked.view(1).view(torch.float32)[:1]
    )


def _set_all_int8(arguments: Arguments, operands: Operands, call: KernelCall) -> None:
    """Handles q, k and v of int8, for which the softmax weights are rounded to int8 too."""
    refuse_given("with a query of int8", **arguments.named("query_rope", "key_shared_prefix"))
    scores, weights, values = (
        _one_scale(*named) for named in arguments.named(*_INT8_SCALES).items()
    )
    if not 0 < float(weights) < math.inf:
        raise ValueError(f"quant_scale1 is {float(weights)}; expected a positive, finite number")
    call.q = Coded(operands.q, scores, format="int8")
    call.k = Coded(operands.k, torch.ones_like(scores), format="int8")
    call.v = Coded(operands.v, values, format="int8")
    call.ascend_options.update(
        weight_scale=float(weights), row_max=scores.new_empty(operands.q.shape[:-1])
    )


def _set_mxfp8(arguments: Arguments, operands: Operands, call: KernelCall) -> None:
    """Handles q, k and v of MXFP8. MX blocks lie along D in q and k, and along the tokens in v."""
    when = "with a query of float8_e4m3fn"
    modes = arguments.named("query_quant_mode", "key_antiquant_mode", "value_antiquant_mode")
    for (name, mode), wanted in zip(modes.items(), (6, 6, 8), strict=True):
        check_choice(name, mode, [wanted], when)
    check_choice("input_layout", operands.layout, ["TND"], when)
    check_choice("sparse_mode", arguments.sparse_mode, (0, 3), when)
    if arguments.sparse_mode == 0:
        refuse_given(f"in sparse_mode 0 {when}", atten_mask=arguments.atten_mask)
    for name, view in (("query", operands.q), ("value", operands.v)):
        check_choice(f"the D of {name}", view.shape[-1], (64, 128), when)
    if operands.paged and operands.block_size % _MX_PAIR:
        raise ValueError(f"block_size is {operands.block_size}; expected a multiple of 64 {when}")

    scales = arguments.named("dequant_scale_query", *_KV_SCALES)
    q_name, k_name, v_name = scales
    q_scale, k_scale, v_scale = (_exponents(*named) for named in scales.items())
    tokens, heads, width = operands.q.shape
    kv_heads, pairs = operands.kv_heads, (width // _MX_PAIR, 2)
    by_kv_head = (kv_heads, tokens, heads // kv_heads, *pairs)
    check_shape(q_name, q_scale, (tokens, heads, *pairs), by_kv_head)
    if q_scale.ndim == len(by_kv_head):
        q_scale = q_scale.transpose(0, 1).flatten(1, 2)

    outer, columns = len(operands.k), (operands.v.shape[-1], 2)
    if operands.paged:
        slots = operands.block_size
        check_shape(k_name, k_scale, (outer, kv_heads, slots, *pairs))
        check_shape(v_name, v_scale, (outer, kv_heads, slots // _MX_PAIR, *columns))
        k_scale, v_scale = k_scale.transpose(1, 2), v_scale.permute(0, 2, 4, 1, 3).flatten(1, 2)
    else:
        counts = [math.ceil(keys / _MX_PAIR) for keys in operands.batch.kv_lens]
        check_shape(k_name, k_scale, (outer, kv_heads, *pairs))
        restarting = f"{v_name}, whose groups restart with each sequence,"
        check_shape(restarting, v_scale, (sum(counts), kv_heads, *columns))
        by_sequence = pad_sequence(list(v_scale.split(counts)), batch_first=True)
        v_scale = by_sequence.permute(0, 2, 1, 4, 3).flatten(2, 3)
    call.q = Coded(operands.q.view(torch.uint8), q_scale.flatten(-2), format="mxfp8")
    call.k = Coded(operands.k.view(torch.uint8), k_scale.flatten(-2), format="mxfp8")
    call.v = Coded(
        operands.v.view(torch.uint8),
        v_scale,
        not operands.paged,
        format="mxfp8",
        block_axis="tokens",
    )
