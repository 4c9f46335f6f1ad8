"""`splitcore.transformers.unpad` on pretrained models inside sentence-transformers."""

import copy

import numpy as np
import pytest
import sentence_transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import splitcore.transformers
import tiny_models
from splitcore._bench import encoder_workloads
from splitcore.transformers import unpad

calls = tiny_models.calls

EAGER = {"device": "cpu", "model_kwargs": {"attn_implementation": "eager"}}
TEXTS = [
    "Berlin has about 3.7 million registered residents, which makes it Germany's largest city.",
    "Berlin is known for its museums.",
    "",
]


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", **EAGER)


def assert_six_packed_layers(calls):
    assert [call["layout"] for call in calls] == ["thd"] * 6
    assert splitcore.transformers.stats() == splitcore.transformers.Stats(6, {})


def test_embeddings(embedder, calls):
    ours = copy.deepcopy(embedder)
    ours[0].can_flatten_inputs = True  # As when it is loaded on flash attention.
    assert unpad(ours) is ours
    np.testing.assert_allclose(ours.encode(TEXTS), embedder.encode(TEXTS), rtol=0, atol=1e-5)
    assert_six_packed_layers(calls)


def test_reranking(calls):
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", **EAGER)
    pairs = [("How many people live in Berlin?", text) for text in TEXTS]
    expected = model.predict(pairs)
    np.testing.assert_allclose(unpad(model).predict(pairs), expected, rtol=0, atol=1e-4)
    assert_six_packed_layers(calls)


def test_a_model_that_reads_masked_positions_is_refused(embedder):
    colbert = copy.deepcopy(embedder)
    colbert[0].query_expansion = {"strategy": "fixed", "length": 32}
    with pytest.raises(ValueError, match="query_expansion has attend=False"):
        unpad(colbert)


def test_the_benchmark_states_its_padding_and_checks_its_embeddings(embedder, monkeypatch):
    def load_one_layer(*_, **__):
        model = copy.deepcopy(embedder)
        del model[0].model.encoder.layer[1:]
        return model

    monkeypatch.setattr(sentence_transformers, "SentenceTransformer", load_one_layer)
    for workload in encoder_workloads.WORKLOADS:
        padding = workload.prepare().measure_figures()["% padding"]
        assert workload.description.endswith(f", {padding:.0f}% padding")
    monkeypatch.setattr(tiny_models.operands, "attention", lambda q, *_, **__: q)
    with pytest.raises(RuntimeError, match="splitcore is wrong"):
        workload.prepare()
