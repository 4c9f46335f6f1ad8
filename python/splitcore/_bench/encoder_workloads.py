"""Workloads that time sentence-transformers' `encode` after `splitcore.transformers.unpad`.

The baseline is the same pretrained model on transformers' sdpa attention. Both times include
tokenising and pooling.
"""

import copy
import random
from functools import partial

import numpy as np

import splitcore as sc
import splitcore.transformers
from splitcore._bench.workload import OURS, Race, Workload
from splitcore._extras import installed

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_STOCK = "sdpa"
_TOLERANCE = 1e-4
_BATCH = 32  # The default of `encode`.
_CHUNK_TOKENS = 64

_QUERY = "how often should I descale an espresso machine?"
_SENTENCES = (
    "Hard water leaves scale in the boiler, so descale the machine every two or three months.",
    "The night train to Vienna leaves at half past eight and has sleeping cars with showers.",
    "Refunds go back to the card that you paid with, and usually arrive within five working days.",
    "Tomatoes need six hours of direct sun and steady watering, or the fruit will split.",
    "An index speeds up reads, but the database must update it whenever a row changes.",
    "The council voted on Tuesday to close the old bridge to cars for the whole summer.",
    "Most adults recover from a cold in a week without any treatment.",
    "A fixed-rate mortgage keeps the monthly payment the same even if interest rates rise.",
    "To reset the router, hold the button on the back until the light starts to blink.",
    "Humpback whales feed in polar seas and travel thousands of kilometres to breed.",
    "Let the dough rest overnight in the fridge, and bake it straight from cold.",
    "The tenant must give one month's notice in writing before moving out.",
    "Printing with movable type spread from Mainz to most of Europe within fifty years.",
    "Solar panels still produce power on cloudy days, though much less of it.",
    "She scored twice in the second half, which put her team into the final.",
    "If the update fails, free some space on the disk and restart the installer.",
)


def _passages(fewest_sentences: int, most_sentences: int) -> list[str]:
    """Returns a batch of passages, whose lengths are spread evenly over the given range."""
    sample = random.Random(0).sample
    counts = range(fewest_sentences, most_sentences + 1)
    return [" ".join(sample(_SENTENCES, counts[index % len(counts)])) for index in range(_BATCH)]


def _encode(texts: list[str], most_tokens: int | None = None) -> Race:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(sc.get_num_threads())
    options = {"attn_implementation": _STOCK, "dtype": torch.float32}
    stock = SentenceTransformer(_MODEL, device="cpu", model_kwargs=options)
    if most_tokens is not None:
        stock.max_seq_length = most_tokens
    same_weights = {id(weight): weight for weight in stock.parameters()}
    ours = splitcore.transformers.unpad(copy.deepcopy(stock, same_weights))

    error = float(np.abs(ours.encode(texts) - stock.encode(texts)).max())
    if not error <= _TOLERANCE:
        raise RuntimeError(f"{OURS} is wrong: its embeddings are {error:.2g} from {_STOCK}'s")
    padding = 100 * float((stock.preprocess(texts)["attention_mask"] == 0).double().mean())
    runs = {OURS: partial(ours.encode, texts), _STOCK: partial(stock.encode, texts)}
    return Race({**runs}, (_STOCK,), measure_figures=lambda: {"% padding": padding})


WORKLOADS = [
    Workload(f"embed-{name}", f"all-MiniLM-L6-v2, float32: {what}", partial(_encode, *arguments))
    for name, what, *arguments in (
        ("padded", f"{_BATCH} passages of 2 to 7 sentences, 39% padding", _passages(2, 7)),
        (
            "full",
            f"{_BATCH} passages cut to {_CHUNK_TOKENS} tokens, 0% padding",
            _passages(5, 7),
            _CHUNK_TOKENS,
        ),
        ("query", "one short query, 0% padding", [_QUERY]),
    )
    if installed("torch", "transformers", "sentence_transformers")
]
