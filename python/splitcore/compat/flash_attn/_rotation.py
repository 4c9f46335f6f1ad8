import torch
from torch import Tensor


def rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Returns x with rotary position embeddings applied, computed in float32 or better.

    x is [..., heads, width], and `positions` broadcasts to its leading axes. `cos` and `sin` are
    [positions, pairs], and only the first 2 * pairs columns of x are rotated. Pair i is columns 2i
    and 2i + 1 if `interleaved`, and otherwise columns i and i + pairs.
    """
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"the rotary tables have shapes {list(cos.shape)} and {list(sin.shape)}; expected "
            f"both [positions, at most {x.shape[-1] // 2}]"
        )
    by_head = positions.unsqueeze(-1)
    try:
        # Look the positions up with `embedding`, which refuses a negative one, unlike indexing.
        cos, sin = (torch.nn.functional.embedding(by_head, table) for table in (cos, sin))
    except IndexError:
        raise ValueError(
            f"tokens stand at positions {int(positions.min())} to {int(positions.max())}; "
            f"expected them within the {len(cos)} rows of the rotary tables"
        ) from None
    pairs = cos.shape[-1]
    if interleaved:
        firsts, seconds = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        firsts, seconds = slice(0, pairs), slice(pairs, 2 * pairs)
    promoted = x.to(torch.promote_types(x.dtype, torch.float32))
    a, b = promoted[..., firsts], promoted[..., seconds]
    # Convert the tables once, or each product below would convert them again.
    if cos.dtype in (torch.float16, torch.bfloat16):
        cos, sin = cos.float(), sin.float()
    out = x.clone()
    out[..., firsts] = a * cos - b * sin
    out[..., seconds] = a * sin + b * cos
    return out
