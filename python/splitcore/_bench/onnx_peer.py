"""ONNX Runtime's fused attention operators, given their inputs in the layout that they want."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

import splitcore as sc
from splitcore._arrays import Array
from splitcore._bench.shapes import Qkv, Shape


def supports(shape: Shape) -> bool:
    """Returns whether to time ONNX Runtime on this shape.

    Its CPU operators have no bfloat16, and with a window they store the whole score matrix.
    """
    return shape.dtype == "float32" and shape.left is None


def session(node: Any, feed: dict[str, Array], outputs: list[str]) -> Any:
    """Returns a session that runs one node, on inputs with the ranks and dtypes of `feed`."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
        )
        for name, array in feed.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "peer", inputs, results)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = sc.get_num_threads()
    # ONNX Runtime's threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def attention(shape: Shape, data: Qkv) -> Callable[[], list[Array]]:
    """Returns a run of ONNX Runtime's attention. A ragged batch runs one sequence at a time."""
    feeds = [_feed(shape, *part) for part in shape.unpadded(data)]
    if shape.causal:
        node = helper.make_node(
            "GroupQueryAttention",
            ["q", "k", "v", "", "", "last_keys", "total_keys"],
            ["out", "present_k", "present_v"],
            domain="com.microsoft",
            num_heads=shape.q_heads,
            kv_num_heads=shape.kv_heads,
        )
    else:
        node = helper.make_node(
            "MultiHeadAttention", [*"qkv"], ["out"], domain="com.microsoft", num_heads=shape.q_heads
        )
    run = session(node, feeds[0], ["out"]).run
    return lambda: [run(["out"], feed)[0] for feed in feeds]


def to_arrays(shape: Shape, result: list[Array]) -> list[Array]:
    """Converts the result of a run to one [heads, queries, width] array for each sequence."""
    return [
        sequence.reshape(len(sequence), shape.q_heads, -1).swapaxes(0, 1)
        for batch in result
        for sequence in batch
    ]


def _feed(shape: Shape, q: Array, k: Array, v: Array) -> dict[str, Array]:
    def heads_joined(array: Array) -> Array:
        return array.swapaxes(1, 2).reshape(len(array), array.shape[2], -1)

    feed = {"q": heads_joined(q), "k": k, "v": v}
    if shape.causal:
        feed.update(
            k=heads_joined(k),
            v=heads_joined(v),
            last_keys=np.full(len(k), k.shape[2] - 1, np.int32),
            total_keys=np.array([k.shape[2]], np.int32),
        )
    return {name: np.ascontiguousarray(array) for name, array in feed.items()}
