"""Tells what kind of graph is being traced. Call these only while `is_compiling()` is true."""

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from transformers.utils.output_capturing import _active_collector

from splitcore._torch.context import is_strict_export
from splitcore._transformers.graphs.marks import assume_constant_result


def can_record() -> bool:
    """Whether the graph can hold our operators.

    They have no rules for forward-mode differentiation or `torch.func`, and no ONNX translation.
    """
    is_transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return not (is_transformed or _is_for_onnx())


def may_break() -> bool:
    """Whether plain Python may run here, between two graphs."""
    return is_dynamo_compiling() and not _needs_one_graph()


def holds_whole_model() -> bool:
    """Whether the model's layers will be in this graph too.

    A model's `forward` sets the collector inside a `try` block, where Dynamo cannot resume after a
    break. So Dynamo traces that only if the whole of `forward` is one graph.
    """
    return _active_collector.compiling or not may_break()


def is_for_export() -> bool:
    """Whether the graph will run without the Python objects that it was traced with."""
    return not is_dynamo_compiling() or is_strict_export()


@assume_constant_result
def _is_for_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


@assume_constant_result
def _needs_one_graph() -> bool:
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph)
