"""Compares splitcore with transformers' stock attention and cache, on a long prompt."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import splitcore.transformers


class Stopwatch:
    """A streamer that notes when `generate` hands over the prompt and each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def make_prompt(tokenizer: Any, length: int) -> torch.Tensor:
    places = ["harbour", "orchard", "mill", "library", "quarry", "market", "bridge"]
    log = "".join(
        f"On day {day} the courier took {day * 7 % 23} parcels to the {places[day % 7]}. "
        for day in range(1, length // 10 + 2)
    )
    tokens: torch.Tensor = tokenizer(log, return_tensors="pt", verbose=False).input_ids
    return tokens[:, :length]


def generate(name: str, attention: str, prompt: torch.Tensor, count: int) -> torch.Tensor:
    """Generates `count` tokens with one attention implementation, and prints its times."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=attention, dtype=torch.float32
    )
    greedy = {"do_sample": False, "pad_token_id": model.config.eos_token_id}
    model.generate(prompt[:, :8], max_new_tokens=2, **greedy)  # Loads the weights into memory.
    cache = splitcore.transformers.Cache(model.config) if attention == "splitcore" else None
    watch = Stopwatch()
    tokens: torch.Tensor = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=count,
        max_new_tokens=count,
        cache=cache,
        streamer=watch,
        **greedy,
    )
    start, first, *_ = watch.times
    each = (watch.times[-1] - first) / max(count - 1, 1)
    print(f"{attention:>9}: first token {first - start:.2f} s, then {each * 1e3:.1f} ms a token")
    return tokens[0, prompt.shape[1] :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=4000)
    parser.add_argument("--new-tokens", type=int, default=32)
    arguments = parser.parse_args()

    splitcore.transformers.register()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    room = tokenizer.model_max_length - arguments.new_tokens
    prompt = make_prompt(tokenizer, min(arguments.prompt_tokens, room))
    print(f"{arguments.model}, {prompt.shape[1]} tokens of prompt")
    stock, ours = (
        generate(arguments.model, attention, prompt, arguments.new_tokens)
        for attention in ("sdpa", "splitcore")
    )
    if not torch.equal(stock, ours):
        raise SystemExit(f"The tokens differ:\n{stock.tolist()}\n{ours.tolist()}")
    print(f"Same {len(ours)} tokens: {tokenizer.decode(ours)!r}")


if __name__ == "__main__":
    main()
