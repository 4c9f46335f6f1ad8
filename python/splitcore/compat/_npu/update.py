"""`npu_attention_update`, Ascend's operator for merging partial results."""

import torch
from torch import Tensor

from splitcore._attention import merge
from splitcore._graphs import outside_graphs
from splitcore._tensor_checks import refuse_gradients
from splitcore.compat._npu.checks import (
    HALF_DTYPES,
    AtLeast,
    check_choice,
    check_shape,
    check_tensor,
    warn_of_limit,
)
from splitcore.compat._npu.translation import mark_empty_rows


@outside_graphs
def npu_attention_update(
    lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    """Merges partial results over disjoint keys, and returns (out, lse).

    Each `local_out` is [rows, width] and each `lse` is [rows]. An infinite lse, of either sign,
    marks a row that saw no key in that part. With `update_type` 0, the returned lse is an empty
    tensor.
    """
    check_choice("update_type", update_type, (0, 1))
    _check_parts(lse, local_out)
    out, joined = merge(local_out, lse)
    return out, mark_empty_rows(joined) if update_type == 1 else joined.new_empty(0)


def _check_parts(lse: list[Tensor], local_out: list[Tensor]) -> None:
    if len(lse) != len(local_out) or len(lse) == 0:
        raise ValueError(
            f"lse has {len(lse)} entries and local_out {len(local_out)}; "
            "expected as many, and at least 1"
        )
    first = check_tensor("local_out[0]", local_out[0], (*HALF_DTYPES, torch.float32))
    check_shape("local_out[0]", first, (AtLeast(0), AtLeast(1)))
    for index, (part_lse, part) in enumerate(zip(lse, local_out, strict=True)):
        for name, tensor, dtype, shape in (
            (f"lse[{index}]", part_lse, torch.float32, first.shape[:1]),
            (f"local_out[{index}]", part, first.dtype, first.shape),
        ):
            check_shape(name, check_tensor(name, tensor, [dtype]), tuple(shape))
            refuse_gradients(tensor, name)
    if len(lse) > 16 or first.shape[1] > 512 or first.shape[1] % 8:
        warn_of_limit("join at most 16 parts, of a width up to 512 that 8 divides")
