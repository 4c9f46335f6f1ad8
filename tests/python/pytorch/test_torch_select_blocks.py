"""`select_blocks` on PyTorch's tensors."""

import torch

import splitcore as sc
from selection_reference import assert_right_choice


def test_tensors_that_require_gradients_give_a_boolean_tensor():
    torch.manual_seed(0)
    q, k = torch.randn(2, 1, 2, 90, 16, dtype=torch.bfloat16, requires_grad=True)
    blocks = sc.select_blocks(q, k, 8, 0.5, scale=torch.tensor(2.0, requires_grad=True))
    assert blocks.dtype == torch.bool
    arrays = (x.detach().float().numpy() for x in (q, k))
    assert_right_choice(blocks.numpy(), *arrays, 8, 0.5, scale=2.0)
