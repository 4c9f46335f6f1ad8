"""Serves a transformers model by continuous batching over a paged cache.

A request joins the batch as soon as there are free pages for all of its tokens, and leaves when it
ends. Each step packs one token of every reply, and a chunk of every unread prompt, into one row.
The step makes one plan, which serves every layer.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import splitcore as sc

PAGE_SIZE = 16
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Name three primary colours.",
    "Summarise this in one sentence: " + "The courier took the parcels to the harbour. " * 20,
    "Why is the sky blue?",
    "Say hello in Spanish.",
]


@dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int  # The most tokens in the reply.
    reply: list[int] = field(default_factory=list)
    cached: int = 0  # The number of tokens already in the cache.
    pages: list[int] = field(default_factory=list)

    @property
    def page_count(self) -> int:
        return -(-(len(self.prompt) + self.limit) // PAGE_SIZE)


@dataclass
class Step:
    """What every layer needs for one step."""

    pools: torch.Tensor  # [layers, k and v, pages, slots, kv_heads, head_dim]
    page_table: torch.Tensor
    slots: torch.Tensor  # Where each new token goes in a pool.
    plan: sc.Plan


def paged_attention(
    layer: Any, q: Any, k: Any, v: Any, mask: None, *, scaling: float, step: Step, **_: Any
) -> tuple[torch.Tensor, None]:
    """The attention function that transformers calls. q, k and v are [1, heads, tokens, width]."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    k_pool, v_pool = step.pools[layer.layer_idx]
    sc.write_kv(k_pool, v_pool, k, v, slots=step.slots, layout="thd")
    out = step.plan.run(q, k_pool, v_pool, page_table=step.page_table, layout="thd", scale=scaling)
    return out[None], None


def advance(model: Any, batch: list[Request], pools: torch.Tensor, chunk: int) -> None:
    """Runs one step. Each request whose prompt is now all read gains a token."""
    new = [(r.prompt + r.reply)[r.cached : r.cached + chunk] for r in batch]
    q_lens = torch.tensor([len(tokens) for tokens in new])
    kv_lens = q_lens + torch.tensor([r.cached for r in batch])
    table = torch.nn.utils.rnn.pad_sequence([torch.tensor(r.pages) for r in batch], True)
    positions = torch.cat(
        [
            torch.arange(end - n, end)
            for n, end in zip(q_lens.tolist(), kv_lens.tolist(), strict=True)
        ]
    )
    pages = table[torch.repeat_interleave(q_lens), positions // PAGE_SIZE]
    plan = sc.plan(
        q_lens=q_lens,
        kv_lens=kv_lens,
        q_heads=model.config.num_attention_heads,
        kv_heads=pools.shape[-2],
        head_dim=pools.shape[-1],
        dtype=pools.dtype,
        mask=sc.Mask.causal(),
    )
    logits = model(
        torch.tensor([[token for tokens in new for token in tokens]]),
        position_ids=positions[None],
        logits_to_keep=q_lens.cumsum(0) - 1,  # Each request's last token.
        use_cache=False,
        step=Step(pools, table, pages * PAGE_SIZE + positions % PAGE_SIZE, plan),
    ).logits[0]
    for request, cached, token in zip(
        batch, kv_lens.tolist(), logits.argmax(-1).tolist(), strict=True
    ):
        request.cached = cached
        if cached >= len(request.prompt):
            request.reply.append(token)


@torch.inference_mode()
def serve(model: Any, requests: list[Request], pages: int, chunk: int) -> Iterator[Request]:
    """Generates greedy replies, and yields each request as it ends.

    The model is left on `paged_attention`, so it cannot be called in the usual way afterwards.
    """
    config = model.config
    is_llama = config.model_type in ("llama", "qwen2", "qwen3")
    if not is_llama or getattr(config, "sliding_window", None):
        raise ValueError(f"the model is a {config.model_type}; expected Llama or Qwen, no window")
    # These rotary embeddings depend on the longest request, so one reply would change the others.
    if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        raise ValueError(f"the model's rope_type is {rope!r}; expected fixed frequencies")
    if (most := max(request.page_count for request in requests)) > pages:
        raise ValueError(f"a request needs {most} pages; expected at most the pool's {pages}")
    AttentionInterface.register("serve_example", paged_attention)
    model.set_attn_implementation("serve_example")
    stop = model.generation_config.eos_token_id
    stops = stop if isinstance(stop, list) else [stop]
    page_shape = PAGE_SIZE, config.num_key_value_heads, model.model.layers[0].self_attn.head_dim
    pools = torch.empty(config.num_hidden_layers, 2, pages, *page_shape, dtype=model.dtype)

    free, waiting = list(range(pages)), list(requests)
    running: list[Request] = []
    while waiting or running:
        while waiting and waiting[0].page_count <= len(free):
            request = waiting.pop(0)
            request.pages = [free.pop() for _ in range(request.page_count)]
            running.append(request)
        advance(model, running, pools, chunk)
        for request in list(running):
            if request.reply and (
                request.reply[-1] in stops or len(request.reply) >= request.limit
            ):
                running.remove(request)
                free += request.pages
                yield request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=40, help="the most tokens in a reply")
    parser.add_argument("--pages", type=int, default=32, help="the size of the cache")
    parser.add_argument("--chunk", type=int, default=128, help="a prompt's tokens in one step")
    arguments = parser.parse_args()
    if min(arguments.new_tokens, arguments.chunk) < 1:
        parser.error("--new-tokens or --chunk is below 1; expected positive counts")

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    requests = [Request(prompt, arguments.new_tokens) for prompt in prompts]

    start = time.perf_counter()
    for request in serve(model, requests, arguments.pages, arguments.chunk):
        reply = tokenizer.decode(request.reply, skip_special_tokens=True)
        print(f"{QUESTIONS[requests.index(request)][:50]}\n    {reply!r}")
    tokens, seconds = sum(len(r.reply) for r in requests), time.perf_counter() - start
    print(f"Served {len(requests)} requests: {tokens} new tokens in {seconds:.1f} s")


if __name__ == "__main__":
    main()
