"""Fine-tunes a model with LoRA over packed documents, on eager attention and then on splitcore.

The documents are the paragraphs of some text files, by default splitcore's own manual. Each step
packs them end to end into one sequence, whose `position_ids` restart at each document. Eager
attention scores every pair of tokens and masks most of them. splitcore gets the documents' lengths,
and scores only the pairs within a document. It needs `pip install peft`.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from rich.progress import Progress
from transformers import AutoModelForCausalLM, AutoTokenizer

import splitcore.transformers

MANUAL = sorted((Path(__file__).resolve().parents[1] / "docs").glob("*.md"))
NO_LABEL = -100  # transformers leaves a token with this label out of the loss.
LOSS_TOLERANCE = 1e-3

Batch = dict[str, torch.Tensor]


def read_documents(tokenizer: Any, files: list[Path]) -> list[list[int]]:
    """Returns the tokens of each paragraph, followed by the end-of-text token."""
    text = "\n\n".join(file.read_text(encoding="utf-8") for file in files)
    paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]
    if not paragraphs:
        raise SystemExit("There is no text to train on; give some files with --text")
    encoded = tokenizer(paragraphs, verbose=False).input_ids
    return [[*tokens, tokenizer.eos_token_id] for tokens in encoded]


def pack(documents: list[list[int]], steps: int, length: int) -> list[Batch]:
    """Lays the documents end to end, repeated if need be, and cuts them into one batch a step."""
    stream = (pair for document in itertools.cycle(documents) for pair in enumerate(document))
    pairs = torch.tensor(list(itertools.islice(stream, steps * length))).view(steps, 1, length, 2)
    return [
        # A document's first token has no label, since only another document comes before it.
        {
            "input_ids": tokens,
            "position_ids": positions,
            "labels": tokens.masked_fill(positions == 0, NO_LABEL),
        }
        for positions, tokens in zip(*pairs.movedim(3, 0).contiguous(), strict=True)
    ]


def train(name: str, attention: str, batches: list[Batch]) -> tuple[list[float], float]:
    """Trains a new adapter. Returns each step's loss, and the median step's time in seconds."""
    base: Any = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=attention, dtype=torch.float32
    )
    torch.manual_seed(0)  # Both runs start from the same adapter.
    model = get_peft_model(base, LoraConfig(r=8, task_type="CAUSAL_LM")).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)
    losses, times = [], []
    with Progress() as progress:
        bar = progress.add_task(f"{attention:>9}", total=len(batches))
        for batch in batches:
            start = time.perf_counter()
            # transformers separates packed documents only if there is no cache.
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - start)
            losses.append(loss.item())
            progress.update(bar, advance=1, description=f"{attention:>9}, loss {losses[-1]:.3f}")
    return losses, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, nargs="+", default=MANUAL, help="files to train on")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=1024, help="the number in each step")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.tokens < 2:
        parser.error("expected at least 1 step, of at least 2 tokens")

    splitcore.transformers.register()
    documents = read_documents(AutoTokenizer.from_pretrained(arguments.model), arguments.text)
    batches = pack(documents, arguments.steps, arguments.tokens)
    print(f"{arguments.model}, {arguments.steps} steps of {arguments.tokens} tokens")
    (eager, eager_seconds), (ours, our_seconds) = (
        train(arguments.model, attention, batches) for attention in ("eager", "splitcore")
    )

    print("step    eager  splitcore")
    for step, (expected, loss) in enumerate(zip(eager, ours, strict=True), 1):
        print(f"{step:4} {expected:8.4f} {loss:10.4f}")
    print(f"    eager: {eager_seconds:.2f} s a step")
    print(f"splitcore: {our_seconds:.2f} s a step, {eager_seconds / our_seconds:.2f} times as fast")
    print(splitcore.transformers.stats())
    difference = (torch.tensor(ours) - torch.tensor(eager)).abs().max()
    if not difference <= LOSS_TOLERANCE:
        raise SystemExit(f"The losses differ by up to {difference:.1e}")
    print(f"Same losses, within {difference:.1e}")


if __name__ == "__main__":
    main()
