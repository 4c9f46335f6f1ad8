"""Workloads that time a model's `generate` with splitcore's attention and `Cache`.

The baseline is transformers' sdpa attention with `DynamicCache`.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import splitcore as sc
import splitcore.transformers
from splitcore._bench.adapter_overhead import overhead_of
from splitcore._bench.workload import OURS, Race, Workload
from splitcore._extras import installed

_SMOLLM2_135M: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
_STOCK = "sdpa"
_NEW_TOKENS = 8
# The most prompt tokens on which `_first_token` compares our logits with sdpa's. The whole of the
# long prompt would take half a minute.
_CHECKED_TOKENS = 512
# The most that a logit may differ from sdpa's. The logits reach about 2, where bfloat16 numbers
# are 0.016 apart.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}


def _models(dtype: str) -> tuple[Any, Any]:
    """Returns a model on our attention and one on the stock sdpa, with the same random weights."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.set_num_threads(sc.get_num_threads())
    torch.manual_seed(0)
    splitcore.transformers.register()
    config = LlamaConfig(**_SMOLLM2_135M)
    stock = AutoModelForCausalLM.from_config(config, attn_implementation=_STOCK, dtype=dtype).eval()
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    ours.set_attn_implementation(OURS)
    return ours, stock


def _generate(model: Any, cache: Any, tokens: int, new_tokens: int) -> Any:
    """Generates after a prompt of `tokens` tokens, and returns the first new token's logits."""
    import torch

    prompt = torch.arange(tokens)[None]
    options = {"max_new_tokens": new_tokens, "output_logits": True, "return_dict_in_generate": True}
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, cache=cache, **options).logits[0]


def _check(runs: dict[str, Callable[..., Any]], dtype: str, *arguments: int) -> None:
    logits = {name: run(*arguments) for name, run in runs.items()}
    for name, each in logits.items():
        error = float((each - logits[_STOCK]).abs().max())
        if not error <= _TOLERANCES[dtype]:
            raise RuntimeError(f"{name} is wrong: its logits are {error:.2g} from {_STOCK}'s")


def _first_token(dtype: str, context: int) -> Race:
    ours, stock = _models(dtype)
    runs: dict[str, Callable[..., Any]] = {
        OURS: lambda tokens: _generate(ours, splitcore.transformers.Cache(ours.config), tokens, 1),
        _STOCK: lambda tokens: _generate(stock, None, tokens, 1),
    }
    _check(runs, dtype, min(context, _CHECKED_TOKENS))
    return Race({name: partial(run, context) for name, run in runs.items()}, (_STOCK,))


def _generation(dtype: str, context: int) -> Race:
    import torch
    from transformers import DynamicCache

    ours, stock = _models(dtype)
    config = stock.config
    shape = config.num_hidden_layers, 2, 1, config.num_key_value_heads, context, config.head_dim
    past = torch.randn(shape, dtype=stock.dtype)

    def filled_cache_run(model: Any, cache: Any) -> Callable[[], Any]:
        """Fills the cache with `past`. Returns a run that generates tokens, then crops them off."""
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)

        def run() -> Any:
            logits = _generate(model, cache, context + 1, _NEW_TOKENS)
            cache.crop(-_NEW_TOKENS)
            return logits

        return run

    runs = {
        OURS: filled_cache_run(ours, splitcore.transformers.Cache(config)),
        f"{OURS}, stock cache": filled_cache_run(ours, DynamicCache(config=config)),
        _STOCK: filled_cache_run(stock, DynamicCache(config=config)),
    }
    _check(runs, dtype)

    return Race(runs, (_STOCK,), measure_figures=partial(overhead_of, runs[OURS]))


WORKLOADS = [
    Workload(
        f"{name}-{context}{suffix}",
        f"SmolLM2-135M, {dtype}: {what} after {context} tokens",
        partial(prepare, dtype, context),
    )
    for dtype, suffix, contexts in (("float32", "", (64, 8000)), ("bfloat16", "-bf16", (64, 4096)))
    for name, what, prepare in (
        ("first-token", "the first token", _first_token),
        ("generate", f"{_NEW_TOKENS} more tokens", _generation),
    )
    for context in contexts
    if installed("torch", "transformers")
]
