"""The error of compute="int8" on a pretrained model's q, k and v, as docs/api.md states it."""

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import splitcore as sc
from reference import cosine, reference

CAUSAL = sc.Mask.causal()


@pytest.fixture(scope="module")
def pretrained_layers():
    """Every fifth layer's q, k and v on 400 tokens of text."""
    name, layers = "HuggingFaceTB/SmolLM2-135M-Instruct", []

    def record(module, q, k, v, mask, **options):
        layers.append([x.numpy().copy() for x in (q, k, v)])
        return sdpa_attention_forward(module, q, k, v, None, **options)

    transformers.AttentionInterface.register("recording", record)
    model = transformers.AutoModel.from_pretrained(
        name, attn_implementation="recording", dtype=torch.float32
    )
    tokens = transformers.AutoTokenizer.from_pretrained(name)(np.einsum.__doc__).input_ids
    with torch.no_grad():
        model(torch.tensor([tokens[:400]]))
    return [(arrays, reference(*arrays, mask=CAUSAL)[0]) for arrays in layers[::5]]


def test_a_pretrained_models_layers(isa, pretrained_layers):
    for arrays, expected in pretrained_layers:
        assert cosine(sc.attention(*arrays, mask=CAUSAL, compute="int8"), expected) >= 0.999
