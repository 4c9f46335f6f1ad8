"""Models on our attention, against their own eager attention."""

import copy
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.mistral.modeling_mistral import eager_attention_forward
from transformers.models.mllama.modeling_mllama import MllamaTextCrossAttention

import tiny_models
from splitcore._bench import model_workloads
from splitcore._transformers.attention import attention_forward
from splitcore._transformers.eager import usual_attention
from tiny_models import (
    CONFIGS,
    DECODERS,
    LEFT_PADDED,
    TOKENS,
    assert_same_logits,
    generate,
    make_model,
    ours_and_eager,
    random_operands,
)

calls = tiny_models.calls

RIGHT_PADDED = LEFT_PADDED.flip(1)
# Each entry is an attention mask, each sequence's first slot, and each sequence's number of keys.
PADDINGS = {
    "left": (LEFT_PADDED, [0, 4, 17], [21, 17, 4]),
    "right": (RIGHT_PADDED, [0, 0, 0], [21, 17, 4]),
    "both": (LEFT_PADDED * RIGHT_PADDED, [0, 4, 21], [21, 13, 0]),
}


def is_structured(call):
    return call["bias"] is None and call["mask"].keep is None


def our_mask(**arguments):
    return transformers.AttentionMaskInterface()["splitcore"](**arguments)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("model_type", [*DECODERS, "bert"])
def test_padding_becomes_lengths(model_type, padding, calls):
    used, starts, lens = PADDINGS[padding]
    auto_class = getattr(
        transformers, "AutoModelForMaskedLM" if model_type == "bert" else "AutoModelForCausalLM"
    )
    ours, eager = (
        model(TOKENS, attention_mask=used).logits
        for model in ours_and_eager(model_type, auto_class)
    )
    assert_same_logits(ours, eager)
    assert [(call["kv_starts"], call["kv_lens"]) for call in calls] == [(starts, lens)] * 2
    assert all(map(is_structured, calls))


def test_vit(calls):
    images = torch.arange(2 * 3 * 48 * 48.0).sin().view(2, 3, 48, 48)
    used = RIGHT_PADDED[::2, :10]
    models = ours_and_eager("vit", transformers.AutoModelForImageClassification)
    assert_same_logits(*(model(images, attention_mask=used).logits for model in models))
    assert [call["kv_lens"] for call in calls] == [[10, 4]] * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("model_type", "auto_class", "inputs"),
    [
        ("t5", "AutoModelForSeq2SeqLM", {"input_ids": TOKENS, "attention_mask": RIGHT_PADDED}),
        (
            "whisper",
            "AutoModelForSpeechSeq2Seq",
            {"input_features": torch.arange(720.0).sin().view(3, 8, 30)},
        ),
    ],
)
def test_encoder_decoders(model_type, auto_class, inputs, mode, calls):
    used = LEFT_PADDED[:, 2:]
    decoder_inputs = {"decoder_input_ids": TOKENS[:, 2:], "decoder_attention_mask": used}
    models = ours_and_eager(model_type, getattr(transformers, auto_class))
    with mode():
        ours, eager = (model(**inputs, **decoder_inputs).logits for model in models)
    assert_same_logits(ours, eager)
    assert len(calls) == 6
    assert all(call["mask"].keep is None for call in calls)
    assert [call["kv_starts"] for call in calls[2::2]] == [[0, 2, 15]] * 2


@pytest.mark.parametrize(
    ("name", "auto_class", "side"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM", "left"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "right"),
    ],
)
def test_pretrained_models(name, auto_class, side, calls, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["The ferry leaves at dawn, unless the fog is too thick to see the pier.", "It rains."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    inputs["position_ids"] = (inputs.attention_mask.cumsum(1) - 1).clamp(min=0)  # As generate does.
    model = getattr(transformers, auto_class).from_pretrained(name, attn_implementation="splitcore")

    def run(attention):
        model.set_attn_implementation(attention)
        return model(**inputs)[0][inputs.attention_mask.bool()].double()

    ours, eager = run("splitcore"), run("eager")
    model.double()
    exact = run("eager")
    # GPT-2's logits reach 170, where the rest of a float32 model is itself off by about 1e-4.
    assert (ours - eager).abs().max() <= 1e-4 + (eager - exact).abs().max()

    # To check the limit of 1e-4 alone, run the model in float64 and only our attention in float32.
    recorded = tiny_models.operands.attention

    def in_float32(*operands, **options):
        return recorded(*(x.float() for x in operands), **options).double()

    monkeypatch.setattr(tiny_models.operands, "attention", in_float32)
    assert_same_logits(run("splitcore"), exact)
    assert len(calls) == 2 * model.config.num_hidden_layers
    assert all(map(is_structured, calls))


@pytest.mark.parametrize("model_type", DECODERS)
@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 3}], ids=str
)
def test_generation(model_type, options, calls):
    assert_same_logits(*(generate(model, **options) for model in ours_and_eager(model_type)))
    assert len(calls) == 2 * 8
    assert all(map(is_structured, calls))


def test_a_static_cache_without_padding(calls):
    options = {"attention_mask": torch.ones_like(TOKENS), "cache_implementation": "static"}
    assert_same_logits(*(generate(model, **options) for model in ours_and_eager("gemma2")))
    assert len(calls) == 2 * 8


def test_gaps_in_the_padding_take_one_row_of_mask(calls):
    used = LEFT_PADDED * (torch.arange(21) % 3 != 1)
    ours, eager = (model(TOKENS, attention_mask=used).logits for model in ours_and_eager("gemma2"))
    assert_same_logits(ours, eager)
    assert [call["mask"].keep.shape for call in calls] == [(3, 1, 1, 21)] * 2


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_packed_documents_become_lengths(model_type, calls):
    positions = torch.tensor([[*range(8), *range(13)], [*range(4, 24), 0]])
    ours, eager = (
        model(TOKENS[:2], position_ids=positions, use_cache=False).logits
        for model in ours_and_eager(model_type)
    )
    assert_same_logits(ours, eager)
    assert [call["q_lens"] for call in calls] == [[8, 13, 20, 1]] * 2
    assert all(map(is_structured, calls))


@pytest.mark.parametrize(
    ("ids", "bias", "lens"),
    [
        ([0, 0, 1, 1, 1], None, [2, 3] * 3),
        ([0, 0, 1, 1, 0], None, None),
        ([0, 0, 1, 1, 1], torch.arange(25.0).sin().view(5, 5), None),
    ],
    ids=["runs", "a document in two parts", "a position bias"],
)
def test_documents_that_lengths_cannot_describe_take_a_dense_mask(ids, bias, lens, calls):
    pattern = masking_utils.and_masks(
        masking_utils.bidirectional_mask_function,
        masking_utils.packed_sequence_mask_function(torch.tensor([ids] * 3)),
    )
    mask = our_mask(batch_size=3, q_length=5, kv_length=5, mask_function=pattern)
    ours, eager = (
        attend(torch.nn.Module(), *random_operands(5, 5), mask, position_bias=bias)[0]
        for attend in (attention_forward, usual_attention)
    )
    assert_same_logits(ours, eager)
    assert [call.get("q_lens") for call in calls] == [lens]


def test_a_users_own_mask(calls):
    keep = torch.rand(3, 1, 21, 21, generator=torch.Generator().manual_seed(0)) < 0.5
    keep[1, :, 4] = False
    additive = torch.where(keep, 0, torch.finfo(torch.float32).min)
    ours, eager = ours_and_eager("llama")
    for mask in (keep, additive):
        assert_same_logits(
            *(m(TOKENS, attention_mask=x).logits for m, x in [(ours, mask), (eager, additive)])
        )
    assert len(calls) == 4


def test_a_model_with_attention_of_its_own_sees_the_additive_mask(calls):
    with pytest.warns(UserWarning, match="never call"):
        assert_same_logits(*map(generate, ours_and_eager("bloom")))
    assert not calls


def test_a_mask_that_the_model_changed_or_broadcasts_is_honoured():
    q, k, v = torch.randn(3, 3, 2, 21, 8, generator=torch.Generator().manual_seed(0))
    changed = our_mask(batch_size=3, q_length=21, kv_length=21)
    changed[..., 1] = -torch.inf
    one_row = our_mask(batch_size=1, q_length=1, kv_length=21, q_offset=4)
    for mask in (changed, one_row):
        ours, _ = attention_forward(torch.nn.Module(), q, k, v, mask)
        weights = (q.double() @ k.double().mT / 8**0.5 + mask).softmax(-1)
        assert_same_logits(ours.transpose(1, 2).double(), weights @ v.double())


def test_cross_attention_without_a_mask_is_not_causal(calls):
    """Mllama's cross-attention has no `is_causal`, and gets no mask unless the user gives one."""
    text = {**CONFIGS["llama"], "cross_attention_layers": [0]}
    hidden, image = torch.randn(2, 1, 5, 64, generator=torch.Generator().manual_seed(0))
    outs = []
    for name in ("splitcore", "eager"):
        torch.manual_seed(0)
        config = transformers.MllamaTextConfig(**text, attn_implementation=name)
        outs.append(MllamaTextCrossAttention(config, 0).eval()(hidden, image)[0])
    assert_same_logits(*outs)
    assert len(calls) == 1


@pytest.mark.parametrize("keywords", [{"is_causal": True}, {"sliding_window": 2}, {}], ids=str)
@pytest.mark.parametrize("queries", [1, 7])
def test_no_mask_hides_nothing(keywords, queries, calls):
    """Like eager attention, ours ignores `is_causal` and `sliding_window` if there is no mask."""
    module = make_model("mistral").model.layers[0].self_attn
    assert module.is_causal
    q, k, v = random_operands(queries, 7)
    ours, _ = attention_forward(module, q, k, v, None, scaling=0.25, **keywords)
    assert_same_logits(ours, eager_attention_forward(module, q, k, v, None, scaling=0.25)[0])
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_random_masks_in_every_row(dtype):
    """Some rows see no key. For those, eager attention gives the mean of all values."""
    module = make_model("mistral").model.layers[0].self_attn
    rng = random.Random(0)
    rows_without_keys = 0
    for _ in range(60):
        queries, keys, window = rng.randint(1, 9), rng.randint(1, 9), rng.randint(1, 4)
        used = torch.tensor(
            [[rng.random() < share for _ in range(keys)] for share in (1, 0.8, 0.3)]
        )
        patterns = [
            masking_utils.causal_mask_function,
            masking_utils.bidirectional_mask_function,
            masking_utils.sliding_window_causal_mask_function(window),
            masking_utils.sliding_window_bidirectional_mask_function(window),
            masking_utils.chunked_causal_mask_function(window, torch.tensor([0, 1, 2])),
        ]
        arguments = {
            "batch_size": 3,
            "q_length": queries,
            "kv_length": keys,
            "q_offset": rng.randint(0, 5),
            "mask_function": rng.choice(patterns),
            "attention_mask": rng.choice([None, used, used.sort().values, used.cummin(1).values]),
            "dtype": dtype,
        }
        dense = masking_utils.eager_mask(**arguments)
        rows_without_keys += (dense.amax(-1) < 0).sum()
        q, k, v = (x.to(dtype) for x in random_operands(queries, keys))
        expected, _ = eager_attention_forward(module, q, k, v, dense, scaling=0.25)
        for mask in (our_mask(**arguments), dense):
            ours, _ = attention_forward(module, q, k, v, mask, scaling=0.25)
            torch.testing.assert_close(ours, expected, atol=16 * torch.finfo(dtype).eps, rtol=0)
    assert rows_without_keys > 100


def test_a_row_without_keys_under_a_bias_that_hides_keys_too():
    module = make_model("t5", auto_class=transformers.AutoModel).encoder.block[0].layer[0]
    q, k, v = random_operands(21, 21, kv_heads=4)
    bias = torch.zeros(1, 4, 21, 21).index_fill(3, torch.tensor([2, 9]), -torch.inf)
    arguments = {"batch_size": 3, "q_length": 21, "kv_length": 21}
    mask = our_mask(**arguments, attention_mask=LEFT_PADDED.bool())
    ours, _ = attention_forward(module.SelfAttention, q, k, v, mask, position_bias=bias)
    assert_same_logits(
        ours,
        eager_attention_forward(
            SimpleNamespace(num_key_value_groups=1, training=False), q, k, v, mask + bias, 0.25
        )[0],
    )


@pytest.mark.parametrize(
    "overlay",
    [
        {},
        {"and_mask_function": masking_utils.sliding_window_overlay(3)},
        {"and_mask_function": lambda batch, head, query, key: key % 2 == 0},
        {"or_mask_function": lambda batch, head, query, key: key < 3},
    ],
    ids=["none", "band", "and", "or"],
)
@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask + 0,
        lambda mask: torch.tensor(mask.tolist()),
        lambda mask: torch.from_numpy(mask.numpy()),
        lambda mask: pickle.loads(pickle.dumps(mask)),
        copy.deepcopy,
        torch.from_dlpack,
    ],
    ids=["operator", "tolist", "numpy", "pickle", "deepcopy", "dlpack"],
)
def test_a_model_may_compute_on_its_mask(overlay, use):
    ours, eager = (
        masking_utils.create_causal_mask(
            transformers.LlamaConfig(attn_implementation=name),
            torch.zeros(3, 21, 1),
            LEFT_PADDED,
            None,
            **overlay,
        )
        for name in ("splitcore", "eager")
    )
    assert torch.equal(use(ours), eager)


def test_autocast(calls):
    with torch.autocast("cpu", torch.bfloat16):
        ours, stock = (make_model("llama", name)(TOKENS).logits for name in ("splitcore", "sdpa"))
    exact = make_model("llama", "eager")(TOKENS).logits
    assert (ours - exact).norm() < 2 * (stock - exact).norm()
    assert [call["k"].dtype for call in calls] == [torch.bfloat16] * 2


def test_the_benchmark_checks_its_contenders(monkeypatch, calls):
    monkeypatch.setitem(model_workloads._SMOLLM2_135M, "num_hidden_layers", 1)
    monkeypatch.setitem(model_workloads._SMOLLM2_135M, "vocab_size", 99)
    first_token, generation = (
        each for each in model_workloads.WORKLOADS if each.name.endswith("-64")
    )
    first_token.prepare()
    race = generation.prepare()
    assert race.measure_figures()["us a layer outside the kernel"] > 0
    run = race.runs["splitcore"]
    calls.clear()
    assert torch.equal(run(), run())
    assert [call["k"].shape[2] for call in calls] == [*range(65, 73)] * 2
    monkeypatch.setattr(tiny_models.operands, "attention", lambda q, *_, **__: q)
    with pytest.raises(RuntimeError, match="splitcore is wrong"):
        first_token.prepare()
