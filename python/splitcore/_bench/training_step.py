"""One forward and backward pass through autograd, with a float64 check of its gradients."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from splitcore._arrays import Array
from splitcore._bench.reference import Floats, reference_gradients, relative_error
from splitcore._bench.shapes import Shape
from splitcore._bench.timing import Run
from splitcore._bench.torch_peer import Form, to_tensor

# The reference takes this many queries at a time, so that its score matrices stay small.
_REFERENCE_QUERIES = 256


class TrainingStep:
    """Random inputs and a random gradient of the result, for a shape that is not ragged.

    The check covers all of the gradients of the first sequence's last KV head and its query heads.
    """

    def __init__(self, shape: Shape, dropout: float) -> None:
        self._shape, self._dropout = shape, dropout
        self._inputs = [to_tensor(array).requires_grad_() for array in shape.make_data()[0]]
        q = self._inputs[0]
        self._d_out = torch.randn(q.shape, generator=torch.Generator().manual_seed(0)).to(q.dtype)
        # With dropout, each contender drops other weights and so needs its own reference.
        self._expected = None if dropout else self._reference(None)

    def checked_runs(self, forms: dict[str, Form]) -> dict[str, Run]:
        """Returns a run of each form's forward and backward pass, after checking its gradients."""
        for name, form in forms.items():
            self._check(name, form)
        return {name: partial(self._gradients, form) for name, form in forms.items()}

    def _gradients(self, form: Form) -> tuple[Tensor, ...]:
        return torch.autograd.grad(form(*self._inputs), self._inputs, self._d_out)

    def _check(self, contender: str, form: Form) -> None:
        expected = self._expected or self._reference(self._kept_weights(contender, form))
        torch.manual_seed(0)
        for name, gradient, right in zip("qkv", self._gradients(form), expected, strict=True):
            error = relative_error(self._sample(gradient), right)
            if not error <= self._shape.tolerance:
                raise RuntimeError(
                    f"{contender} is wrong: the error of its gradient of {name} against float64 is "
                    f"{error:.2g}"
                )

    def _sample(self, tensor: Tensor) -> Floats:
        """Returns the heads that are checked, as [heads, tokens, width]."""
        return tensor.detach()[0, -tensor.shape[1] // self._shape.kv_heads :].double().numpy()

    def _kept_weights(self, contender: str, form: Form) -> Array:
        """Returns which weights a form keeps after `manual_seed(0)`, as [heads, queries, keys].

        One forward pass shows them all. With q = 0, a row's weights are equal. Key j's value is
        2 ** (j // width) in channel j % width, so the binary digits of a row's result are its kept
        keys. float32 is exact enough for 16 digits, which is 16 * width keys.
        """
        shape, (q, k, v) = self._shape, self._inputs
        keys = torch.arange(shape.kv_lens[0])
        digit, channel = keys // shape.width, keys % shape.width
        powers = torch.zeros_like(v)
        powers[:, :, keys, channel] = 2.0**digit
        torch.manual_seed(0)
        out = self._sample(form(torch.zeros_like(q), k.detach(), powers))
        seen = shape.visible(0, np.arange(shape.q_lens[0])).sum(-1, keepdims=True)
        sums = np.rint(out * seen * (1 - self._dropout)).astype(np.int32)
        kept = ((sums[..., channel.numpy()] >> digit.int().numpy()) & 1).astype(bool)
        dropped = 1 - kept.sum() / (len(kept) * seen.sum())
        if not abs(dropped - self._dropout) < 0.1 * self._dropout:
            raise RuntimeError(f"{contender} is wrong: it drops {dropped:.2g} of the weights")
        return kept

    def _reference(self, kept: Array | None) -> tuple[Floats, Floats, Floats]:
        """Returns the float64 gradients of the checked heads of q, k and v."""
        q, k, v, d_out = map(self._sample, (*self._inputs, self._d_out))
        d_q, d_k, d_v = map(np.zeros_like, (q, k, v))
        for first in range(0, q.shape[1], _REFERENCE_QUERIES):
            rows = slice(first, first + _REFERENCE_QUERIES)
            visible = self._shape.visible(0, np.arange(q.shape[1])[rows])
            seen = np.flatnonzero(visible.any(axis=0))
            keys = slice(seen[0], seen[-1] + 1)
            factors = 1.0 if kept is None else kept[:, rows, keys] / (1 - self._dropout)
            d_q[:, rows], some_d_k, some_d_v = reference_gradients(
                q[:, rows], k[0, keys], v[0, keys], visible[:, keys], d_out[:, rows], factors
            )
            d_k[0, keys] += some_d_k
            d_v[0, keys] += some_d_v
        return d_q, d_k, d_v
