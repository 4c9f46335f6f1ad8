"""Loads the layers of a `Cache` that splitcore 0.1 pickled.

Such a layer has a list `_buffers` of [batch, heads, slots, width] tensors. The list is [keys,
values] or, if the layer is quantised, [key codes, key scales, value codes, value scales]. Slot 0
holds position `_base`, and the tokens are at the positions from `_oldest` up to `_length`. The
other slots are uninitialised, and are not copied.
"""

from typing import Any


def is_old(state: dict[str, Any]) -> bool:
    return "_buffers" in state


def restore(layer: Any, state: dict[str, Any]) -> None:
    """Initialises `layer` from the pickled fields. Its `__init__` has not yet been called."""
    format = state.get("_format")
    if state["is_sliding"]:
        layer.__init__(format, sliding_window=state["sliding_window"])
        layer.cumulative_length, layer.record_past = state["_length"], state["record_past"]
    else:
        layer.__init__(format)
    if not state["is_initialized"]:
        return
    slots = slice(state["_oldest"] - state["_base"], state["_length"] - state["_base"])
    parts = [buffer[:, :, slots].clone() for buffer in state["_buffers"]]
    layer.is_initialized, layer.device = True, state["device"]
    if format is None:
        layer.keys, layer.values = parts
    else:
        key_width, value_width = state["_widths"]
        layer._keys.assign_codes(*parts[:2], key_width, state["_dtype"])
        layer._values.assign_codes(*parts[2:], value_width, state["_dtype"])
