"""Each Ascend stand-in that calls splitcore's own functions gives right gradients, or refuses."""

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close

from splitcore.compat import ascend, mindiesd, torch_npu


def attend_laser(x):
    return mindiesd.laser_attention(*[x.half()] * 3, scale_value=8**-0.5)[1]


def attend_packed(x):
    tokens = x[0].transpose(0, 1)
    return mindiesd.attention_forward_varlen(*[tokens] * 3, [0, 5], [0, 5]).transpose(0, 1)[None]


def attend_ada(x):
    return mindiesd.sparse_attention(*[x.half()] * 3, head_num=2, sparse_type="ada_bsa").float()


def attend_video(x):
    video = {"sparse_type": "rf_v2", "txt_len": 1, "latent_shape_q": [1, 2, 2]}
    return mindiesd.sparse_attention(*[x.half()] * 3, head_num=2, **video).float()


IN_FLOAT16 = [attend_laser, attend_ada, attend_video]


@pytest.mark.parametrize(
    "attend",
    [lambda x: mindiesd.attention_forward(x, x, x, head_first=True), attend_packed, *IN_FLOAT16],
)
def test_mindiesd_has_gradients(attend):
    torch.manual_seed(0)
    x, d_out = torch.randn(2, 1, 2, 5, 8).half().float()
    exact = x.requires_grad_().double()
    expected = (exact @ exact.mT / 8**0.5).softmax(-1) @ exact
    tolerance = 5e-3 if attend in IN_FLOAT16 else 1e-5
    assert_close(grad(attend(x), x, d_out), grad(expected, x, d_out), rtol=0, atol=tolerance)


def test_split_has_gradients():
    x = torch.ones(2, 3, requires_grad=True)
    _, last = ascend.split_v(x, [1, 2], 1)
    assert grad(last.sum(), x)[0].tolist() == [[0, 1, 1]] * 2


def test_attention_update_refuses_gradients():
    with pytest.raises(ValueError, match=r"local_out\[0\] requires gradients"):
        torch_npu.npu_attention_update([torch.ones(2)], [torch.ones(2, 8, requires_grad=True)], 1)
