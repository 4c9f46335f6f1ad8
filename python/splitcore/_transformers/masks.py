"""The mask function that transformers' models call for each kind of layer in a forward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import masking_utils as stock

from splitcore._graphs import outside_graphs
from splitcore._torch.context import unfit_context
from splitcore._transformers.graphs import context as graph_context
from splitcore._transformers.graphs.origins import mask_in_graph
from splitcore._transformers.kernel_masks import kernel_mask_of, lazy_mask
from splitcore._transformers.mask_functions import MaskFunction, band_of, documents_of
from splitcore._transformers.pattern import Geometry, Pattern

_Sizes = tuple[int, int, int]  # The batch size, the queries and the keys.


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: MaskFunction = stock.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Tensor | None:
    """Builds a model's mask. transformers calls this in place of its own `eager_mask`.

    The result has the values of eager's mask, and is None where that is. Usually its elements are
    never built: it is a `LazyMask` or, in a graph, a tensor that the compiler can leave out.
    """
    sizes = batch_size, q_length, kv_length
    arguments = sizes, q_offset, kv_offset, mask_function, attention_mask, options
    device = torch.device(options.get("device", "cpu"))
    if not is_compiling():
        return _make_lazy(dtype, device, *arguments)
    if device.type == "cpu" and graph_context.can_record() and graph_context.holds_whole_model():
        pattern = _pattern_of(*arguments)
        return None if pattern is None else mask_in_graph(*sizes, dtype, *pattern)
    # A graph that ended before the layers would have to build the mask, as one of its results.
    return (_make_lazy if graph_context.may_break() else _make_dense)(dtype, device, *arguments)


@outside_graphs
def _make_lazy(dtype: torch.dtype, device: torch.device, *arguments: Any) -> Tensor | None:
    # A tracer would keep this batch's lengths as constants, and a meta tensor has no values to find
    # them from.
    if unfit_context() or device.type == "meta":
        return _make_dense(dtype, device, *arguments)
    pattern = _pattern_of(*arguments)
    return None if pattern is None else lazy_mask(kernel_mask_of(pattern, device), dtype, device)


def _make_dense(
    dtype: torch.dtype,
    device: torch.device,
    sizes: _Sizes,
    q_offset: Any,
    kv_offset: Any,
    function: MaskFunction,
    padding: Tensor | None,
    options: dict[str, Any],
) -> Tensor | None:
    """Builds eager's own mask, without reading the values of any tensor."""
    if padding is not None:
        options = {**options, "allow_is_bidirectional_skip": False}
    return stock.eager_mask(*sizes, q_offset, kv_offset, function, padding, dtype, **options)


def _pattern_of(
    sizes: _Sizes,
    q_offset: Any,
    kv_offset: Any,
    function: MaskFunction,
    padding: Tensor | None,
    options: dict[str, Any],
) -> Pattern | None:
    """Describes the mask, or returns None where eager would have none."""
    batch, queries, keys = sizes
    used = stock.prepare_padding_mask(padding, keys, kv_offset)
    may_skip = options.get("allow_is_bidirectional_skip")
    if may_skip and stock._ignore_bidirectional_mask_sdpa(used, keys, options.get("local_size")):
        return None

    if (band := band_of(function)) is not None:
        geometry = Geometry(*sizes, q_offset - kv_offset, **band).as_tensor()
        if used is None:
            return Pattern(geometry)
        if is_compiling() or used.shape != (batch, keys):  # A graph would guard on this test.
            used = used.narrow(1, kv_offset, keys).expand(batch, -1)
        # This is a copy, because the mask is read later, and the program may reuse that memory.
        return Pattern(geometry, used.to(torch.bool, copy=True))

    packed = documents_of(function)
    if packed is not None and used is None and queries == keys and q_offset == kv_offset == 0:
        band, documents, positions = packed
        positions = None if positions is None else positions.clone()
        if documents.shape == (batch, keys):
            geometry = Geometry(*sizes, **band).as_tensor()
            return Pattern(geometry, None, documents, positions)

    # Any other pattern is evaluated at once, because it may need `vmap`, which does not work inside
    # the PyTorch operator that makes a lazy tensor dense.
    options = {**options, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    keep = stock.sdpa_mask(*sizes, q_offset, kv_offset, function, padding, **options)
    return Pattern(Geometry(*sizes).as_tensor(), keep=keep)
