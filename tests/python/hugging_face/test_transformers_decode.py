"""The quick paths of a decode step must give what the full paths give."""

import pytest
import torch
from transformers import DynamicCache
from transformers.masking_utils import eager_mask, sliding_window_causal_mask_function
from transformers.models.llama.modeling_llama import eager_attention_forward

import tiny_models
from splitcore._transformers.attention import attention_forward
from splitcore._transformers.masks import make_mask
from splitcore._transformers.pattern import additive_form
from splitcore.transformers import Cache, stats
from tiny_models import make_model, random_operands

calls = tiny_models.calls


@pytest.fixture
def module(calls):
    """An attention module that has the shortcut."""
    module = make_model("llama", num_hidden_layers=1).model.layers[0].self_attn
    for _ in range(2):
        attention_forward(module, *random_operands(1, 5), None, scaling=0.3)
    assert ["scale" in call for call in calls] == [True, False]
    stats(reset=True)
    return module


def expected(module, q, k, v, mask=None):
    return eager_attention_forward(module, q.double(), k.double(), v.double(), mask, 0.3)[0]


@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_result_has_eagers_values_and_order(module, queries, dtype):
    q, k, v = (x.to(dtype) for x in random_operands(queries, 9))
    out, _ = attention_forward(module, q, k.mT.contiguous().mT, v[..., :12], None, scaling=0.3)
    assert out.is_contiguous()
    torch.testing.assert_close(out, expected(module, q, k, v[..., :12]).to(dtype))
    assert stats().passed_on == ({} if dtype is torch.float32 else {"dtype": 1})


def test_padding_and_edits_of_the_mask_are_honoured(module):
    used = torch.arange(9).expand(3, -1) > 2
    padded, edited = make_mask(3, 1, 9, 8, attention_mask=used), make_mask(3, 1, 9, 8)
    edited[..., :3] = torch.finfo().min
    operands = random_operands(1, 9)
    right = expected(module, *operands, additive_form(used[:, None, None], torch.float64))
    for mask in padded, edited:
        out, _ = attention_forward(module, *operands, mask, scaling=0.3)
        torch.testing.assert_close(out, right.float())


@pytest.mark.parametrize(
    ("offset", "window", "is_short"), [(5, 9, True), (5, 8, False), (3, 9, False), (6, 9, False)]
)
def test_only_a_plain_causal_mask_takes_the_shortcut(module, offset, window, is_short, calls):
    arguments = 3, 4, 9, offset, 0, sliding_window_causal_mask_function(window)
    operands = random_operands(4, 9)
    out, _ = attention_forward(module, *operands, make_mask(*arguments), scaling=0.3)
    torch.testing.assert_close(out, expected(module, *operands, eager_mask(*arguments)).float())
    assert ("scale" not in calls[-1]) == is_short


def test_gradients_and_weights_are_still_given(module):
    q, k, v = random_operands(1, 9)
    _, weights = attention_forward(module, q, k, v, None, scaling=0.3, output_attentions=True)
    assert weights.shape == (3, 4, 1, 9)
    with torch.enable_grad():
        outs = (
            attention_forward(module, q, k, v.requires_grad_(), None, scaling=0.3)[0],
            expected(module, q, k, v),
        )
        torch.testing.assert_close(*[torch.autograd.grad(out.sum(), v) for out in outs])


def test_vmap_is_still_noticed(module):
    q, k, v = random_operands(1, 9)
    out = torch.vmap(lambda q: attention_forward(module, q, k, v, None, scaling=0.3)[0])(q[None])
    torch.testing.assert_close(out[0], expected(module, q, k, v).float())


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
        lambda x: x[:1].expand_as(x),
        torch._neg_view,
        lambda x: x.bfloat16(),
        lambda x: x.double(),
    ],
    ids=["slice", "transposed", "broadcast", "negated", "narrower dtype", "wider dtype"],
)
@pytest.mark.parametrize("changed", [0, 1], ids=["key", "value"])
def test_a_token_of_any_form_is_stored_as_the_stock_cache_stores_it(form, changed):
    _, k, v = random_operands(1, 9)
    ours, stock = Cache(), DynamicCache()
    for tokens in slice(0, 6), slice(6, 7), slice(7, 8), slice(8, 9):
        new = [k[:, :, tokens], v[:, :, tokens, :12]]
        if tokens.start == 7:
            new[changed] = form(new[changed])
        torch.testing.assert_close(ours.update(*new, 0), stock.update(*new, 0), atol=0, rtol=0)
