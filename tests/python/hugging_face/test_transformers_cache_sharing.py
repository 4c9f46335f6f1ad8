"""`Cache` behaves as `DynamicCache` does when it is shared, copied, saved or rebuilt."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import splitcore as sc
import tiny_models
from repository import DATA
from splitcore.transformers import Cache
from tiny_models import TOKENS, assert_same_logits, make_model

calls = tiny_models.calls
formats = pytest.mark.parametrize("format", [None, "int8"])
MARKER = 12345.678


def tokens(count, seed=0):
    return torch.randn(2, 2, count, 8, generator=torch.Generator().manual_seed(seed))


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_model_resumes_from_tensors_that_were_kept_over_a_crop(model_type):
    model = make_model(model_type)
    cache = Cache()
    model(TOKENS[:, :16], cache=cache)
    kept = [(layer.keys, layer.values) for layer in cache.layers]
    cache.crop(-8)
    model(TOKENS[:, :8], cache=cache)
    expected = model(TOKENS).logits[:, 16:]
    for cache_class in (Cache, DynamicCache):
        assert_same_logits(model(TOKENS[:, 16:], cache=cache_class(kept)).logits, expected)


@formats
def test_keys_go_to_safetensors_and_to_shared_memory_and_take_new_data(format):
    cache = Cache(format=format)
    cache.update(tokens(5), tokens(5), 0)
    layer = cache.layers[0]
    expected = layer.keys.clone()
    assert torch.equal(load(save({"keys": layer.keys.contiguous()}))["keys"], expected)
    assert layer.keys.share_memory_().is_shared()
    layer.values.data = torch.zeros_like(expected)
    keys, values = cache.update(tokens(1), tokens(1), 0)
    assert torch.equal(keys[:, :, :5], expected)
    assert not values[:, :, :5].any()


def keys_of_a_copy(cache):
    layer = copy.copy(cache.layers[0])
    return lambda: layer.keys


def keys_of_a_rebuilt_cache(cache):
    rebuilt = DynamicCache(cache)
    return lambda: rebuilt.layers[0].keys


def holding(view):
    def share(cache):
        held = view(cache.layers[0].keys)
        return lambda: torch.as_tensor(held)

    return share


SHARES = {
    "tensor": holding(lambda keys: keys),
    "view": holding(lambda keys: keys[:, :, -3:].mT),
    "detached": holding(lambda keys: keys.detach()),
    "numpy": holding(lambda keys: keys.numpy()),
    "dlpack": holding(torch.from_dlpack),
    "copied layer": keys_of_a_copy,
    "rebuilt cache": keys_of_a_rebuilt_cache,
}
CHANGES = {
    "crop": lambda cache: cache.crop(-4),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
    "select": lambda cache: cache.batch_select_indices(torch.tensor([1, 1])),
    "reset": lambda cache: cache.reset(),
}


@formats
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("share", SHARES)
def test_what_was_shared_keeps_its_values(share, change, format):
    cache = Cache(format=format)
    cache.update(tokens(10), tokens(10), 0)
    read = SHARES[share](cache)
    twin = Cache(format=format)
    twin.update(tokens(10), tokens(10), 0)
    CHANGES[change](cache)
    cache.update(tokens(4, seed=1), tokens(4, seed=1), 0)
    assert torch.equal(read(), SHARES[share](twin)())


def test_the_result_of_an_update_keeps_its_values_as_a_window_moves_on():
    config = make_model("mistral").config
    ours, stock = (
        [cache.update(tokens(1, seed), tokens(1, seed), 0)[0] for seed in range(40)]
        for cache in (Cache(config), DynamicCache(config=config))
    )
    assert all(map(torch.equal, ours, stock))


@formats
def test_a_model_appends_in_place_while_nothing_is_shared(format, calls):
    model = make_model("gemma2")
    cache = Cache(model.config, format=format)
    addresses = set()
    for position in range(8, 14):
        model(TOKENS[:, 0 if position == 8 else position : position + 1], cache=cache)
        keys = cache.layers[1].keys
        addresses.add((keys.compact.codes if format else keys).data_ptr())
        del keys
        calls.clear()  # The recorded calls also hold the keys.
    assert len(addresses) == 1


@pytest.mark.parametrize("save", [saved, pickle.dumps])
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.layers[0], lambda x: x.layers[0].keys])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_nothing_is_saved_but_the_tokens(model_type, part, save):
    cache = Cache(make_model(model_type).config)
    cache.activate_past_recording()
    marked, zeros = torch.full((2, 2, 6, 8), MARKER), torch.zeros(2, 2, 5, 8)
    freed = [torch.full((2, 2, slots, 8), MARKER) for slots in range(16, 48)]
    del freed
    cache.update(zeros, zeros, 0)
    cache.update(marked, marked, 0)
    marker = marked[0, 0, 0, 0].numpy().tobytes()
    assert marker in save(part(cache))
    cache.crop(-6)
    assert marker not in save(part(cache))


def test_tokens_that_left_a_window_are_not_saved():
    cache = Cache(make_model("mistral").config)
    marked, zeros = torch.full((2, 2, 3, 8), MARKER), torch.zeros(2, 2, 4, 8)
    for new in (marked, zeros):
        cache.update(new, new, 0)
    assert marked[0, 0, 0, 0].numpy().tobytes() not in saved([cache, cache.layers[0].keys])


def test_cropped_codes_are_not_saved():
    cache = Cache(format="int8")
    for new in (tokens(5), tokens(3, seed=1)):
        cache.update(new, new, 0)
    codes = sc.quantize(tokens(3, seed=1), "int8").data[0, 0, 0].numpy().tobytes()
    assert codes in saved(cache)
    cache.crop(-3)
    assert codes not in saved([cache, cache.layers[0].keys])


@formats
@pytest.mark.parametrize(
    "copier", [copy.deepcopy, lambda x: loaded(saved(x)), lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_continues_on_its_own(copier, format):
    model = make_model("gemma2")
    cache = Cache(model.config, format=format)
    model(TOKENS[:, :9], cache=cache)
    copied = copier(cache)
    expected = model(TOKENS[:, 9:], cache=cache).logits
    assert torch.equal(model(TOKENS[:, 9:], cache=copied).logits, expected)


def test_a_cache_is_rebuilt_from_its_type_and_its_layers_pass_for_stock_ones():
    model = make_model("gemma2")
    cache = Cache(model.config)
    model(TOKENS[:, :3], cache=cache)
    rebuilt = type(cache)(ddp_cache_data=cache, config=model.config, offloading=False)
    assert [type(layer) for layer in rebuilt.layers] == [DynamicSlidingWindowLayer, DynamicLayer]
    assert_same_logits(model(TOKENS[:, 3:], cache=rebuilt).logits, model(TOKENS).logits[:, 3:])


@formats
@pytest.mark.parametrize("edit", ["assign", "in place"])
def test_a_user_may_edit_the_keys(edit, format):
    cache = Cache(format=format)
    cache.update(tokens(6), tokens(6), 0)
    layer, expected = cache.layers[0], tokens(6)
    if edit == "assign":  # As methods that evict tokens do.
        layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]
        expected = expected[:, :, ::2]
    else:
        layer.keys[:, :, 2] = expected[:, :, 2] = 0
    keys, _ = cache.update(tokens(1), tokens(1), 0)
    expected = torch.cat([expected, tokens(1)], dim=2)
    torch.testing.assert_close(keys + 0, expected, atol=0.03 if format else 0, rtol=0)
    assert cache.get_seq_length() == expected.shape[2]


def test_a_tensor_that_was_assigned_is_never_written():
    cache, mine = Cache(), tokens(6)
    cache.update(tokens(1), tokens(1), 0)
    cache.layers[0].keys = cache.layers[0].values = mine
    cache.crop(-2)
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.update(tokens(2, seed=1), tokens(2, seed=1), 0)
    assert torch.equal(mine, tokens(6))


@formats
def test_gradients_flow_through_the_cache(format):
    def gradient(cache):
        model = make_model("gemma2")
        with torch.enable_grad():
            model(TOKENS[:, :9], cache=cache)
            model(TOKENS[:, 9:], cache=cache).logits.square().mean().backward()
        return model.model.layers[1].self_attn.v_proj.weight.grad

    got, expected = gradient(Cache(format=format)), gradient(DynamicCache())
    assert (got - expected).norm() <= (0.05 if format else 1e-5) * expected.norm()


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_cache_that_splitcore_0_1_saved(format):
    """The file holds a window layer of 5 and a full one, after updates of 7 tokens and of 2."""
    path = DATA / f"cache-0.1-{format or 'plain'}.pt"
    old, new = loaded(path.read_bytes()), Cache(make_model("gemma2").config, format=format)
    history = torch.arange(2 * 2 * 12 * 8.0).reshape(2, 2, 12, 8).sin()
    for layer in range(2):
        new.update(history[:, :, :9], -history[:, :, :9], layer)
        step = history[:, :, 9:], -history[:, :, 9:], layer
        assert old.get_mask_sizes(3, layer) == new.get_mask_sizes(3, layer)
        assert all(map(torch.equal, old.update(*step), new.update(*step)))
