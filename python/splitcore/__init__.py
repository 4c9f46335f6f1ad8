"""Fused, load-balanced attention."""

from splitcore._attention import attention, merge
from splitcore._backward import Gradients, attention_backward
from splitcore._machine import get_num_threads, info, release_memory, set_num_threads
from splitcore._mask import Mask
from splitcore._native import __version__
from splitcore._plan import Plan, plan
from splitcore._quantized import Quantized, quantize
from splitcore._select_blocks import select_blocks
from splitcore._split import SplitPlan, plan_split, split
from splitcore._write_kv import write_kv

__all__ = [
    "Gradients",
    "Mask",
    "Plan",
    "Quantized",
    "SplitPlan",
    "__version__",
    "attention",
    "attention_backward",
    "get_num_threads",
    "info",
    "merge",
    "plan",
    "plan_split",
    "quantize",
    "release_memory",
    "select_blocks",
    "set_num_threads",
    "split",
    "write_kv",
]
