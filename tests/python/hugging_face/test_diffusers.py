"""Small diffusers models with random weights, under `splitcore.torch.patch()`."""

import diffusers
import pytest
import torch
from torch.testing import assert_close

from splitcore.torch import Stats, patch, stats


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    return model, {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": 10,
        "encoder_hidden_states": torch.randn(2, 7, 12),
        "encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [3]]),
    }


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    return model, {
        "hidden_states": torch.randn(2, 36, 4),
        "encoder_hidden_states": torch.randn(2, 7, 12),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.tensor([0.3, 0.6]),
        "img_ids": torch.randn(36, 3),
        "txt_ids": torch.randn(7, 3),
    }


@pytest.mark.parametrize(("make", "calls"), [(unet, 8), (flux, 2)])
@torch.no_grad()
def test_same_output_under_the_patch(make, calls):
    torch.manual_seed(0)
    model, inputs = make()
    expected = model.eval()(**inputs).sample
    stats(reset=True)
    with patch():
        assert_close(model(**inputs).sample, expected, rtol=1e-5, atol=1e-5)
    assert stats() == Stats(calls, {})


@pytest.mark.parametrize(("make", "calls"), [(unet, 8), (flux, 2)])
def test_same_gradients_under_the_patch(make, calls):
    torch.manual_seed(0)
    model, inputs = make()

    def gradients():
        return torch.autograd.grad(model(**inputs).sample.square().mean(), [*model.parameters()])

    expected = gradients()
    stats(reset=True)
    with patch():
        assert_close(gradients(), expected, rtol=1e-4, atol=1e-5)
    assert stats() == Stats(calls, {})
