"""OpenVINO's attention operators, given their inputs in the layout that each of them wants.

Inputs are rearranged and bound beforehand, and results stay in OpenVINO's own buffers, so that a
run times little but the operator.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

import splitcore as sc
from splitcore._arrays import Array
from splitcore._bench.shapes import Qkv, Shape, rotating
from splitcore._bench.timing import Run

# OpenVINO imports its model converter, which sends usage statistics. This makes that import fail,
# which OpenVINO allows for.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402

Feed = dict[str, Array]
# Converts a model's output to one [heads, queries, width] array for each of its sequences.
Arrange = Callable[[Array], Sequence[Array]]

_TYPES = {"float32": ov.Type.f32, "bfloat16": ov.Type.bf16, "int32": ov.Type.i32}
_PAGE_SLOTS = 32  # The only page size of the paged operator on the CPU.
_ANY_SIZE = -1


class Request:
    """A compiled model, bound to copies of its inputs."""

    def __init__(self, model: Any, feed: Feed, arrange: Arrange) -> None:
        self._request = model.create_infer_request()
        self._dtype = feed["q"].dtype
        self._arrange = arrange
        for name, array in feed.items():
            tensor = ov.Tensor(_TYPES[array.dtype.name], list(array.shape))
            tensor.data.view(array.dtype)[...] = array
            self._request.set_tensor(name, tensor)

    def run(self) -> None:
        self._request.infer(share_outputs=True)

    def sequences(self) -> Sequence[Array]:
        return self._arrange(self._request.get_output_tensor(0).data.view(self._dtype))


def supports(shape: Shape) -> bool:
    """Returns whether OpenVINO can compute in the shape's dtype on this CPU."""
    capabilities = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {"float32": "FP32", "bfloat16": "BF16"}.get(shape.dtype) in capabilities


def forms(shape: Shape, data: list[Qkv]) -> dict[str, Run]:
    """Returns a run of each operator that suits the shape, by name.

    `scaled_dot_product_attention` has one kernel for dynamic shapes, and another for static ones,
    which is left out of causal prefill and of decode because it is never the fastest there. The
    paged operator is always causal, and is the only one with a sliding window.
    """
    binders: dict[str, Callable[[Shape, list[Qkv]], list[list[Request]]]] = {}
    if shape.left is None:
        binders["OpenVINO"] = partial(_bind_scaled_dot_product, static=False)
    if not (shape.causal or shape.cold):
        binders["OpenVINO static"] = partial(_bind_scaled_dot_product, static=True)
    if shape.causal or max(shape.q_lens) == 1:
        binders["OpenVINO paged"] = _bind_paged
    runs = {}
    for name, bind in binders.items():
        try:
            request_sets = bind(shape, data)
            for requests in request_sets:
                _run_all(requests)  # The first run compiles kernels and allocates the output.
        except RuntimeError as error:  # Some of its kernels fail on some shapes or versions.
            warnings.warn(f"{name} is left out, because it cannot run: {error}", stacklevel=1)
        else:
            runs[name] = rotating(_run_all, [[requests] for requests in request_sets])
    return runs


def to_arrays(result: Any) -> list[Array]:
    """Converts the result of a run to one [heads, queries, width] array for each sequence."""
    return [sequence for request in result for sequence in request.sequences()]


def _run_all(requests: list[Request]) -> list[Request]:
    for request in requests:
        request.run()
    return requests


@cache
def _core() -> Any:
    return ov.Core()


def _compile(shape: Shape, node: Any, inputs: list[Any]) -> Any:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": sc.get_num_threads(),
        "INFERENCE_PRECISION_HINT": _TYPES[shape.dtype],
        "KV_CACHE_PRECISION": _TYPES[shape.dtype],
    }
    return _core().compile_model(ov.Model([node.output(0)], inputs), "CPU", settings)


def _inputs_for(feed: Feed, dynamic_axes: Sequence[int]) -> list[Any]:
    """Returns a model's inputs for arrays like the feed's, but of any size along these axes."""
    return [
        ov.opset13.parameter(
            [_ANY_SIZE if axis in dynamic_axes else n for axis, n in enumerate(array.shape)],
            _TYPES[array.dtype.name],
            name=name,
        )
        for name, array in feed.items()
    ]


def _bind_scaled_dot_product(shape: Shape, data: list[Qkv], static: bool) -> list[list[Request]]:
    """Returns the requests for each set of data. A ragged batch has one for each sequence."""
    group = shape.q_heads // shape.kv_heads
    causal = shape.causal and not shape.draft

    def feed_of(q: Array, k: Array, v: Array) -> Feed:
        if causal:
            return {"q": q, "k": k.repeat(group, 1), "v": v.repeat(group, 1)}
        # The query heads of each KV head become further queries of one head.
        feed = {"q": q.reshape(len(q), shape.kv_heads, -1, shape.width), "k": k, "v": v}
        return feed | ({"bias": shape.folded_bias()[None, None]} if shape.draft else {})

    def compile_for(feed: Feed) -> Any:
        inputs = _inputs_for(feed, () if static else (0, 2))
        node = ov.opset13.scaled_dot_product_attention(*inputs, causal=causal)
        return _compile(shape, node, inputs)

    def arrange(out: Array) -> list[Array]:
        return list(out.reshape(len(out), shape.q_heads, -1, shape.v_width))

    models = [compile_for(feed_of(*part)) for part in shape.unpadded(data[0])]
    return [
        [
            Request(model, feed_of(*part), arrange)
            for model, part in zip(models, shape.unpadded(arrays), strict=True)
        ]
        for arrays in data
    ]


def _bind_paged(shape: Shape, data: list[Qkv]) -> list[list[Request]]:
    feeds = [_paged_feed(shape, *arrays) for arrays in data]
    inputs = _inputs_for(feeds[0], dynamic_axes=(0,))
    operands = [each.output(0) for each in (*inputs, *_paged_options(shape))]
    node = ov.op._PagedAttentionExtension(operands)
    sizes = node.get_rt_info()
    sizes["num_k_heads"] = sizes["num_v_heads"] = shape.kv_heads
    sizes["k_head_size"], sizes["v_head_size"] = shape.width, shape.v_width
    model = _compile(shape, node, inputs)

    def arrange(out: Array) -> list[Array]:
        heads = out.reshape(len(out), shape.q_heads, -1).swapaxes(0, 1)
        return np.split(heads, np.cumsum(shape.q_lens)[:-1], axis=1)

    return [[Request(model, feed, arrange)] for feed in feeds]


def _paged_options(shape: Shape) -> list[Any]:
    """Returns the paged operator's constant inputs, which follow those of `_paged_feed`."""

    def constant(value: Any, dtype: Any = np.int32) -> Any:
        return ov.op.Constant(np.array(value, dtype))

    no_floats = partial(constant, [], np.float32)
    return [
        constant(shape.width**-0.5, np.float32),
        constant(0 if shape.left is None else shape.left + 1),  # The sliding window.
        no_floats(),  # ALiBi's slopes.
        constant(max(shape.kv_lens)),
        # The remaining inputs turn off features that these shapes do not use.
        constant([]),  # Aggregated scores.
        *(constant([]), constant([]), no_floats()),  # Rotation of the cache.
        *(no_floats(), constant(0), constant(0)),  # Sparse attention.
        constant(np.zeros((0, 0, 0, 0)), np.float32),  # Sinks.
        *(constant(0), constant([]), constant([]), constant([])),  # Eviction.
        constant([]),  # Token types.
        *(constant([], np.uint8), constant([])),  # A mask among the queries.
    ]


def _paged_feed(shape: Shape, q: Array, k: Array, v: Array) -> Feed:
    """Returns the paged operator's arrays, in its order.

    The operator takes the queries and their own keys and values as packed tokens, and writes those
    keys and values to the pages. Each sequence's pages lie in order.
    """
    q_lens, kv_lens = np.array(shape.q_lens), np.array(shape.kv_lens)
    earlier_keys = kv_lens - q_lens
    page_starts = np.cumsum([0, *(-(-kv_lens // _PAGE_SLOTS))], dtype=np.int32)

    def packed(array: Array, starts: Array) -> Array:
        spans = zip(array, starts, q_lens, strict=True)
        tokens = [x[:, at : at + n].swapaxes(0, 1).reshape(n, -1) for x, at, n in spans]
        return np.concatenate(tokens)

    def paged(array: Array) -> Array:
        _, heads, _, width = array.shape
        slots = np.zeros((heads, page_starts[-1] * _PAGE_SLOTS, width), array.dtype)
        for x, first, n in zip(array, page_starts[:-1] * _PAGE_SLOTS, kv_lens, strict=True):
            slots[:, first : first + n] = x[:, :n]
        return slots.reshape(heads, -1, _PAGE_SLOTS, width).swapaxes(0, 1)

    return {
        "q": packed(q, np.zeros_like(q_lens)),
        "k": packed(k, earlier_keys),
        "v": packed(v, earlier_keys),
        "k_pages": paged(k),
        "v_pages": paged(v),
        "earlier_keys": earlier_keys.astype(np.int32),
        "q_starts": np.cumsum([0, *q_lens], dtype=np.int32),
        "page_ids": np.arange(page_starts[-1], dtype=np.int32),
        "page_starts": page_starts,
    }
