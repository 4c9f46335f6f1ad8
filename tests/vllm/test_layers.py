"""vLLM's own attention layers and metadata, with no engine, against the float64 reference."""

import gc

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.utils import clear_layer_kv_caches

import splitcore as sc
from arrays import normal
from layers import HEADS, KV_HEADS, PAGE, make_layer, model_context
from reference import assert_accurate, reference

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# A decode, a whole prompt, a later chunk, a speculative draft, and a request that is only padding.
Q_LENS, KV_LENS = np.array([1, 40, 21, 4, 0]), np.array([75, 40, 70, 33, 0])
TABLE = np.random.default_rng(0).permutation(25).reshape(5, 5).astype(np.int32)
SLOPES, SINKS = np.float32([0.5, 0.1, 0.02, 0.3]), np.float32([1, -2, 4, 0.5])
PADDING = 3  # Rows after the last request's, which hold NaN.


def as_tensor(x):
    return torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))


def packed_rows(first, end):
    """Returns each sequence's positions from `first` to `end`, as rows of the packed sequences."""
    starts = np.cumsum(KV_LENS) - KV_LENS
    return np.concatenate(
        [np.arange(*span) for span in zip(starts + first, starts + end, strict=True)]
    )


def run_step(config, layer, q, k, v, first, end, causal=True):
    """Runs the layer on each sequence's positions from `first` to `end`, as the engine would."""
    slots = [
        TABLE[b, p // PAGE] * PAGE + p % PAGE for b in range(5) for p in range(first[b], end[b])
    ]
    starts, lens = (
        torch.tensor(x, dtype=torch.int32) for x in (np.r_[0, np.cumsum(end - first)], end)
    )
    batch = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lens,
        seq_lens_cpu_upper_bound=lens,
        num_reqs=5,
        num_actual_tokens=len(slots) + PADDING,
        max_query_len=max(end - first),
        max_seq_len=max(end),
        block_table_tensor=torch.from_numpy(TABLE),
        slot_mapping=torch.tensor([*slots, -1]),  # vLLM may pad it less than the tokens.
        causal=causal,
    )
    name, spec = layer.layer_name, layer.get_kv_cache_spec(config)
    builder = layer.get_attn_backend().get_builder_cls()(spec, [name], config, torch.device("cpu"))
    inputs = [as_tensor(x[packed_rows(first, end)]).flatten(1) for x in (q, k, v)]
    padded = [torch.cat([x, x.new_full((PADDING, x.shape[1]), torch.nan)]) for x in inputs]
    slot_mapping = {name: batch.slot_mapping}
    with (
        set_forward_context({name: builder.build(0, batch)}, config, slot_mapping=slot_mapping),
        torch.inference_mode(),
    ):
        out = layer(*padded)
    return out[: len(slots)].float().unflatten(1, (HEADS, -1)).numpy().astype(q.dtype)


def inputs_for(layer, dtype):
    """Gives the layer a cache full of NaN. Returns q, k and v for every token of every sequence."""
    shape = (TABLE.size, KV_HEADS, PAGE, layer.head_size + layer.head_size_v)
    cache_dtype = layer.kv_cache_torch_dtype
    # vLLM may leave gaps between pages.
    memory = torch.full((shape[0], 2, *shape[1:]), -1, dtype=torch.int8).repeat(
        1, 1, 1, 1, cache_dtype.itemsize
    )
    layer.kv_cache = memory.view(cache_dtype)[:, 0]
    shapes = (HEADS, layer.head_size), (KV_HEADS, layer.head_size), (KV_HEADS, layer.head_size_v)
    return [normal(sum(KV_LENS), *s, dtype=DTYPES[dtype], seed=n) for n, s in enumerate(shapes)]


def fill_and_attend(config, layer, q, k, v, causal=True):
    run_step(config, layer, q, k, v, 0 * KV_LENS, KV_LENS - Q_LENS)
    return run_step(config, layer, q, k, v, KV_LENS - Q_LENS, KV_LENS, causal)


def assert_right(out, q, k, v, q_lens=Q_LENS, **options):
    q = q[packed_rows(KV_LENS - q_lens, KV_LENS)]
    options = {"layout": "thd", "q_lens": q_lens, "kv_lens": KV_LENS, "scale": 0.3, **options}
    _, lse = reference(q, k, v, **options)  # vLLM asks for none.
    assert_accurate((out, lse), q, k, v, **options)


CAUSAL = {"mask": sc.Mask.causal()}
FEATURES = {
    "plain": ({}, CAUSAL),
    "window": ({"per_layer_sliding_window": 19}, {"mask": sc.Mask.window(18)}),
    "soft-cap": ({"logits_soft_cap": 1.5}, {**CAUSAL, "softcap": 1.5}),
    "zero-cap": ({"logits_soft_cap": 0}, CAUSAL),
    "alibi": ({"alibi_slopes": SLOPES.tolist()}, {**CAUSAL, "alibi_slopes": SLOPES}),
    "sinks": ({"sinks": torch.tensor(SINKS).bfloat16()}, {**CAUSAL, "sinks": SINKS}),
    "odd-widths": ({"head_size": 24, "head_size_v": 7}, CAUSAL),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_mixed_step(feature, dtype):
    settings, options = FEATURES[feature]
    with model_context(dtype=dtype) as config:
        layer = make_layer(Attention, config, **settings)
        q, k, v = inputs_for(layer, dtype)
        assert_right(fill_and_attend(config, layer, q, k, v), q, k, v, **options)


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("causal", [False, [False, True, False, True, False]])
def test_queries_that_are_not_causal(causal, window):
    reach = 100 if window is None else window - 1
    mask = sc.Mask.window(reach, np.where(causal, 0, reach))
    with model_context() as config:
        layer = make_layer(Attention, config, per_layer_sliding_window=window)
        q, k, v = inputs_for(layer, "float32")
        out = fill_and_attend(config, layer, q, k, v, causal and torch.tensor(causal))
        assert_right(out, q, k, v, mask=mask)


@pytest.mark.parametrize("feature", ["plain", "window", "soft-cap", "alibi"])
def test_an_encoder_needs_no_cache(feature):
    settings, options = FEATURES[feature]
    reach = options["mask"].left
    with model_context(kv_cache_dtype="fp8") as config:
        layer = make_layer(EncoderOnlyAttention, config, **settings)
        q, k, v = inputs_for(layer, "float32")
        layer.kv_cache = torch.tensor([])
        out = run_step(config, layer, q, k, v, 0 * KV_LENS, KV_LENS)
        assert_right(out, q, k, v, KV_LENS, **{**options, "mask": sc.Mask.window(reach, reach)})


def test_chunked_local_attention():
    key_chunks = np.arange(max(KV_LENS)) // 32
    query_chunks = ((KV_LENS - Q_LENS)[:, None] + np.arange(max(Q_LENS))) // 32
    mask = sc.Mask(right=0, keep=query_chunks[:, None, :, None] == key_chunks)
    with model_context() as config:
        layer = make_layer(ChunkedLocalAttention, config, attention_chunk_size=32)
        q, k, v = inputs_for(layer, "float32")
        assert_right(fill_and_attend(config, layer, q, k, v), q, k, v, mask=mask)


def stored_in_fp8(x, scale, cache_dtype):
    fp8 = ml_dtypes.float8_e5m2 if cache_dtype == "fp8_e5m2" else ml_dtypes.float8_e4m3fn
    scale, largest = scale.float().numpy().reshape(-1, 1), float(ml_dtypes.finfo(fp8).max)
    return (x.astype(np.float32) / scale).clip(-largest, largest).astype(fp8).astype(float) * scale


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("cache_dtype", ["fp8", "fp8_e4m3", "fp8_e5m2"])
def test_an_fp8_cache_uses_the_scales_of_the_moment(cache_dtype, dtype):
    with model_context(dtype=dtype, kv_cache_dtype=cache_dtype) as config:
        layer = make_layer(Attention, config)
        q, k, v = inputs_for(layer, dtype)
        for load_scales in (
            lambda: None,
            lambda: (layer._k_scale.fill_(0.25), layer._v_scale.fill_(2**-8)),
            lambda: layer.register_buffer("_k_scale", torch.tensor([2**-8, 4])),  # For each head.
        ):
            load_scales()
            out = fill_and_attend(config, layer, q, k, v)
            stored_k = stored_in_fp8(k, layer._k_scale, cache_dtype)
            assert_right(out, q, stored_k, stored_in_fp8(v, layer._v_scale, cache_dtype), **CAUSAL)


def test_a_layer_that_shares_a_cache_uses_its_writers_scales():
    with model_context(kv_cache_dtype="fp8") as config:
        writer = make_layer(Attention, config)
        reader = make_layer(Attention, config, 1, kv_sharing_target_layer_name=writer.layer_name)
        q, k, v = inputs_for(writer, "float32")
        reader.kv_cache = writer.kv_cache
        writer._k_scale.fill_(0.125)
        writer._v_scale.fill_(0.125)
        fill_and_attend(config, writer, q, k, v)
        out = run_step(config, reader, q, 0 * k, 0 * v, KV_LENS - Q_LENS, KV_LENS)
        assert_right(out, q, *(stored_in_fp8(x, writer._k_scale, "fp8") for x in (k, v)), **CAUSAL)


def test_a_cache_is_freed_when_vllm_lets_go_of_it():
    with model_context() as config:
        layer = make_layer(Attention, config)
        fill_and_attend(config, layer, *inputs_for(layer, "float32"))
        memory = StorageWeakRef(layer.kv_cache.untyped_storage())
        clear_layer_kv_caches([layer])
        gc.collect()
        assert memory.expired()
