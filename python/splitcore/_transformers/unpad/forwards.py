"""The `forward` of an unpadded encoder, and of the heads that read every position.

A call that has padding and cannot be packed runs on its padded tensors. `stats()` counts it once,
under "unpad: " and the reason.
"""

from collections.abc import Callable
from contextvars import ContextVar
from inspect import Signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from splitcore._torch.context import unfit_context
from splitcore._transformers import calls
from splitcore._transformers.fitness import DTYPES
from splitcore._transformers.graphs.marks import assume_constant_result
from splitcore._transformers.unpad.packing import Packing
from splitcore._transformers.variants import variants

_IGNORED_LABEL = -100

# True while a head runs whose loss depends on padded positions.
_loss_reads_padding = ContextVar("loss_reads_padding", default=False)


class Call(NamedTuple):
    """A call of a stock `forward`. The first of its `arguments` is the module."""

    forward: Callable[..., Any]
    signature: Signature
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> Any:
        return self.forward(*self.arguments, **self.options)

    def inputs(self) -> dict[str, Any]:
        """Returns every argument but the module, by name."""
        if len(self.arguments) == 1:  # `bind` is slow enough to show in a short query's time.
            return self.options
        named = self.signature.bind(*self.arguments, **self.options).arguments
        del named["self"]
        others: dict[str, Any] = named.pop("kwargs", {})
        return named | others


def run_encoder(call: Call) -> Any:
    """Runs an encoder on the packed batch if it can, and returns padded outputs."""
    if _is_traced():
        _count("tracing")
        return call.run()
    encoder, inputs = call.arguments[0], call.inputs()
    mask = inputs.get("attention_mask")
    if _hides_nothing(mask):
        # Leaving the mask out saves a second look at it, in transformers. But with no mask,
        # `position_ids` that restart would mean several documents.
        if mask is not None and _fits(mask, inputs) and inputs.get("position_ids") is None:
            return call.forward(encoder, **{**inputs, "attention_mask": None})
        return call.run()
    if reason := _why_padded(encoder, inputs):
        _count(reason)
        return call.run()

    packing = Packing(inputs["attention_mask"].bool())
    packed = _packed_inputs(encoder, inputs, packing)
    output = call.forward(encoder, **{**inputs, **packed, "return_dict": True})

    packed_last = output.last_hidden_state
    last = output.last_hidden_state = packing.unpack(packed_last)
    if output.hidden_states is not None:  # An entry is None if the caller selected other layers.
        output.hidden_states = tuple(
            last if each is packed_last else None if each is None else packing.unpack(each)
            for each in output.hidden_states
        )
    if "pooler_output" in output:  # The stock pooler saw one row.
        output.pooler_output = encoder.pooler(last)
    as_tuple = inputs.get("return_dict", encoder.config.return_dict) is False
    return output.to_tuple() if as_tuple else output


def run_token_head(call: Call) -> Any:
    """Runs a head that labels each token. Padding is skipped unless it has a label."""
    if _is_traced():
        return call.run()
    inputs = call.inputs()
    labels, mask = inputs.get("labels"), inputs.get("attention_mask")
    if labels is None or not isinstance(mask, Tensor) or labels.numel() != mask.numel():
        return call.run()
    if labels.is_cpu and mask.is_cpu:
        at_padding = labels.reshape(mask.shape)[mask == 0]
        if (at_padding != _IGNORED_LABEL).any():
            return _run_padded(call)
    return call.run()


def run_next_token_head(call: Call) -> Any:
    """Runs a head that predicts each next token. Its loss may read a padded position's logits."""
    has_labels = not _is_traced() and call.inputs().get("labels") is not None
    return _run_padded(call) if has_labels else call.run()


def run_span_head(call: Call) -> Any:
    """Runs a head for question answering, whose logits compete across all positions of a row.

    Its loss is a softmax over those positions, so it needs the padding. With no loss, the skipped
    positions get the lowest logit. The logit of a state of zeros could beat every real token's.
    """
    if _is_traced():
        return call.run()
    inputs = call.inputs()
    if inputs.get("start_positions") is not None and inputs.get("end_positions") is not None:
        return _run_padded(call)
    output, mask = call.run(), inputs.get("attention_mask")
    if not (_hides_nothing(mask) or _why_padded(call.arguments[0].base_model, inputs)):
        skipped = inputs["attention_mask"] == 0
        skipped[:, 0] = False
        for logits in output[:2]:
            logits.masked_fill_(skipped, torch.finfo(logits.dtype).min)
    return output


def _run_padded(call: Call) -> Any:
    token = _loss_reads_padding.set(True)
    try:
        return call.run()
    finally:
        _loss_reads_padding.reset(token)


def _is_traced() -> bool:
    """Whether a graph is being recorded. Its shapes cannot depend on the values in the mask."""
    return is_compiling() or unfit_context() is not None


# The mark makes Dynamo count while tracing, and not recompile whenever a count changes.
@assume_constant_result
def _count(reason: str) -> None:
    calls[f"unpad: {reason}"] += 1


def _hides_nothing(mask: Any) -> bool:
    if mask is None:
        return True
    return type(mask) is Tensor and mask.ndim == 2 and mask.is_cpu and bool(mask.all())


def _fits(mask: Any, inputs: dict[str, Any]) -> bool:
    """Whether `mask` is a plain tensor with one element for each token of the call."""
    tokens = inputs.get("input_ids")
    if tokens is None:
        tokens = inputs.get("inputs_embeds")
    return type(mask) is Tensor and tokens is not None and mask.shape == tokens.shape[:2]


def _why_padded(encoder: Any, inputs: dict[str, Any]) -> str | None:
    """Returns the reason why a call whose mask hides something cannot be packed, or None."""
    config, mask = encoder.config, inputs["attention_mask"]
    if config._attn_implementation not in variants:
        return "other attention"
    has_cache = inputs.get("cache") is not None or inputs.get("past_key_values") is not None
    if has_cache or getattr(config, "is_decoder", False):
        return "decoder"
    if not _fits(mask, inputs) or inputs.get("cu_seq_lens_q") is not None:
        return "mask"
    if not (mask.is_cpu and encoder.device.type == "cpu"):
        return "device"
    if encoder.dtype not in DTYPES:
        return "dtype"
    if inputs.get("output_attentions", config.output_attentions):
        return "output_attentions"
    if config.chunk_size_feed_forward:  # The chunk size need not divide the packed length.
        return "chunking"
    if _loss_reads_padding.get():
        return "loss"
    if _has_adapter_for_each_row(encoder):
        return "adapter_names"
    real = mask.bool()
    # A query that sees no key gets the mean of all its row's values, so it needs the padding.
    if not real.any(1).all():
        return "empty row"
    # A window counts the padding that it spans.
    if _window(config) is not None and (real[:, 1:] > real[:, :-1]).any():
        return "window"
    return None


def _has_adapter_for_each_row(encoder: torch.nn.Module) -> bool:
    """Whether this is a call of peft with `adapter_names`, which it gives its layers by hooks."""
    hooks = (hook for module in encoder.modules() for hook in module._forward_pre_hooks.values())
    return any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks)


def _window(config: Any) -> int | None:
    """How many keys a query of ModernBERT's local layers sees on each side. None without them."""
    is_local = config.model_type == "modernbert" and "sliding_attention" in config.layer_types
    return int(config.sliding_window) if is_local else None


def _packed_inputs(encoder: Any, inputs: dict[str, Any], packing: Packing) -> dict[str, Any]:
    """Returns the encoder's arguments that differ for the packed batch."""
    shape, dtype = inputs["attention_mask"].shape, encoder.dtype
    packed: dict[str, Any] = {
        name: packing.pack(inputs[name])
        for name in ("input_ids", "inputs_embeds")
        if inputs.get(name) is not None
    }
    packed["position_ids"] = packing.pack(_positions(encoder.embeddings, inputs).expand(shape))
    if (types := inputs.get("token_type_ids")) is not None:
        packed["token_type_ids"] = packing.pack(types.expand(shape))
    packed["attention_mask"] = mask = packing.mask(dtype)
    if (window := _window(encoder.config)) is not None:
        local = packing.mask(dtype, window)
        packed["attention_mask"] = {"full_attention": mask, "sliding_attention": local}
    return packed


def _positions(embeddings: Any, inputs: dict[str, Any]) -> Any:
    """Returns the `position_ids` that the stock encoder would use for the padded batch."""
    if (given := inputs.get("position_ids")) is not None:
        return given
    if not hasattr(embeddings, "create_position_ids_from_input_ids"):
        return torch.arange(inputs["attention_mask"].shape[1], device="cpu")
    pad_id = embeddings.padding_idx  # RoBERTa's positions start after it.
    if (ids := inputs.get("input_ids")) is not None:
        return embeddings.create_position_ids_from_input_ids(ids, pad_id)
    return embeddings.create_position_ids_from_inputs_embeds(inputs["inputs_embeds"], pad_id)
