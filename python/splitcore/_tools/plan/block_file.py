"""Reads the blocks of a block mask from a .npy file."""

from tokenize import TokenError
from typing import Any
from zipfile import is_zipfile

import numpy as np
import numpy.typing as npt

_MAX_BLOCKS = 1 << 28


def read_blocks(mask: dict[str, Any]) -> npt.NDArray[np.bool_] | None:
    """Returns the array in the file that a problem's `mask` names, or None if it names none."""
    file = mask.get("blocks")
    if file is None:
        # A saved plan has only the size. Planning it without its blocks would show a dense call.
        if mask.get("block_size") is not None:
            raise ValueError("mask.block_size is given without blocks; expected --blocks FILE too")
        return None
    if not isinstance(file, str):
        raise TypeError(f"mask.blocks is {file!r:.60}; expected the path of a .npy file")
    if mask.get("block_size") is None:
        raise ValueError(f"the block size of {file} is missing; expected --block-size, such as 128")
    try:
        # Mapping the file never unpickles it, and allocates nothing for a shape that is too large.
        array = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        fault = "is an .npz archive" if is_zipfile(file) else f"cannot be read ({error!s:.100})"
        raise ValueError(
            f"{file} {fault}; expected a whole .npy file of booleans, as numpy.save writes"
        ) from None
    if array.size > _MAX_BLOCKS:
        raise ValueError(f"{file} has {array.size} blocks; expected at most {_MAX_BLOCKS}")
    # Floats may be a bias, in which 0 means visible, and other integers may be indices of blocks.
    expected = "expected booleans, or integers that are 0 or 1"
    if array.dtype.kind not in "biu":
        raise ValueError(f"{file} has dtype {array.dtype}; {expected}")
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if extreme not in (0, 1):
            raise ValueError(f"{file} holds {extreme}; {expected}")
    return np.array(array, bool, order="C")
