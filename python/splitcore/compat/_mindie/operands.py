"""Checks the operands and sizes of MindIE-SD's sparse functions, and attends over chosen blocks."""

from typing import Any

from torch import Tensor

from splitcore._attention import attention
from splitcore._mask import Mask
from splitcore._numbers import integer
from splitcore.compat._npu.checks import HALF_DTYPES, check_tensor
from splitcore.compat._npu.layouts import tokens_first


def positive(name: str, value: Any) -> int:
    number = integer(value, name)
    if number < 1:
        raise ValueError(f"{name} is {number}; expected 1 or more")
    return number


def half_operand(name: str, tensor: Tensor, layout: str, heads: int) -> Tensor:
    """Checks a float16 or bfloat16 operand, and views it as [batch, tokens, heads, width]."""
    return tokens_first(name, check_tensor(name, tensor, HALF_DTYPES), layout, heads)


def attend(
    q: Tensor, k: Tensor, v: Tensor, layout: str, mask: Mask | None, **options: Any
) -> Tensor:
    """Attention over [batch, tokens, heads, width] views. The result is contiguous in `layout`."""
    if layout == "BNSD":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out: Tensor = attention(
        q, k, v, layout="bhsd" if layout == "BNSD" else "bshd", mask=mask, **options
    )
    return out.flatten(2) if layout == "BSH" else out
