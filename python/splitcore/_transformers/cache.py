"""A dynamic cache that appends in place."""

from collections.abc import Iterable
from functools import partial
from typing import Any, get_args

from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from splitcore._quantized import Format
from splitcore._transformers.cache_layers import Layer, WindowLayer


class Cache(DynamicCache):
    """A `DynamicCache` that appends tokens in place, and can quantise them.

    `DynamicCache` copies all of its tokens at each update, whereas this cache writes new tokens
    into spare slots. It takes the arguments of `DynamicCache`. For a decoder-only model,
    `Cache(config)` is short for `Cache(config=config)`.

    Args:
        ddp_cache_data: each layer's keys and values, as iterating over a cache gives them.
        config: the model's configuration. Without it, sliding-window layers keep every token.
        format: a format of `splitcore.quantize`. By default, keys and values keep their dtype.
    """

    def __init__(
        self,
        ddp_cache_data: Iterable[tuple[Tensor | None, ...]] | PreTrainedConfig | None = None,
        config: PreTrainedConfig | None = None,
        offloading: bool = False,
        offload_only_non_sliding: bool = False,
        *,
        format: Format | None = None,
    ) -> None:
        if isinstance(ddp_cache_data, PreTrainedConfig):
            config, ddp_cache_data = _lone_config(ddp_cache_data, config), None
        elif isinstance(ddp_cache_data, str) or not isinstance(ddp_cache_data, Iterable | None):
            _refuse_config(ddp_cache_data)
        if not isinstance(config, PreTrainedConfig | None):
            _refuse_config(config)
        if format is not None and format not in get_args(Format):
            raise ValueError(f"format is {format!r}; expected None or one of {get_args(Format)}")
        super().__init__(ddp_cache_data, config, offloading, offload_only_non_sliding)
        if not self.layers:
            self.layer_class_to_replicate = partial(Layer, format)  # type: ignore[assignment]
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                self.layers[index] = _replacement(layer, format)
            elif format is not None and isinstance(layer, CacheLayerMixin):
                raise ValueError(
                    f"layer {index} needs a {type(layer).__name__}, which cannot be quantised; "
                    "expected format=None"
                )


def _refuse_config(value: object) -> None:
    raise TypeError(f"config is a {type(value).__name__}; expected a model's config")


def _lone_config(config: PreTrainedConfig, second: object) -> PreTrainedConfig:
    """Checks and returns a config that was given as the first argument, as in `Cache(config)`.

    `Cache(config)` must be a model's whole cache. An encoder-decoder needs two caches, so its
    config is refused.
    """
    if second is not None:
        raise TypeError("a config is followed by a second one; expected Cache(config, format=...)")
    if config.is_encoder_decoder:
        raise ValueError(
            "config is that of an encoder-decoder, which needs two caches; "
            "expected EncoderDecoderCache(Cache(), Cache())"
        )
    return config


def _replacement(stock: Any, format: Format | None) -> Layer:
    """Returns our layer with the same window and tokens as `stock`, a transformers layer."""
    is_window = isinstance(stock, DynamicSlidingWindowLayer)
    layer = WindowLayer(format, sliding_window=stock.sliding_window) if is_window else Layer(format)
    if stock.keys is not None and stock.values is not None:
        layer.update(stock.keys, stock.values)
        if is_window:
            layer.cumulative_length = stock.cumulative_length
    return layer
