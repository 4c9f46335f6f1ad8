"""Workloads that time each Ascend operator against a direct `attention` call on its tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import splitcore as sc
from splitcore._arrays import Array
from splitcore._bench.attention_workloads import SHAPES, describe
from splitcore._bench.shapes import Shape, rotating
from splitcore._bench.workload import OURS, Race, Workload
from splitcore._extras import installed

Form = Callable[[Array, Array, Array], Array]

_SHAPES: dict[str, Shape] = {
    name: replace(shape, dtype="bfloat16") for name, shape in SHAPES.items() if name != "tiny"
}


def _mask(shape: Shape, pre_name: str, next_name: str) -> dict[str, Any]:
    """Returns Ascend's mask arguments for a shape. The two names are those of the window's sides.

    As servers do, it passes the 2048 x 2048 causal template for decode too, except with MLA.
    """
    import torch

    if not shape.causal and (max(shape.q_lens) > 1 or shape.latent_width):
        return {}
    triangle = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    if shape.left is None:
        return {"atten_mask": triangle, "sparse_mode": 3}
    return {"atten_mask": triangle, "sparse_mode": 4, pre_name: shape.left, next_name: 0}


def _inference(shape: Shape) -> Form:
    from splitcore.compat.torch_npu import npu_fused_infer_attention_score

    infer = partial(
        npu_fused_infer_attention_score,
        input_layout="BNSD",
        num_heads=shape.q_heads,
        num_key_value_heads=shape.kv_heads,
        scale=shape.width**-0.5,
        actual_seq_lengths=shape.q_lens,
        actual_seq_lengths_kv=shape.kv_lens,
        **_mask(shape, "pre_tokens", "next_tokens"),
    )
    if (latent := shape.latent_width) is None:
        return lambda q, k, v: infer(q, k, v)[0]

    # Cuts a tensor into its latent and rope parts. The result is cached so that slicing is not
    # timed: an Ascend caller keeps the two parts in separate tensors.
    @cache
    def parts(joined: Array) -> tuple[Array, Array]:
        return joined[..., :latent], joined[..., latent:]

    return lambda q, k, v: infer(parts(q)[0], v, v, query_rope=parts(q)[1], key_rope=parts(k)[1])[0]


def _training(shape: Shape) -> Form:
    from splitcore.compat.torch_npu import npu_fusion_attention

    options = {"scale": shape.width**-0.5, **_mask(shape, "pre_tockens", "next_tockens")}
    return lambda q, k, v: npu_fusion_attention(q, k, v, shape.q_heads, "BNSD", **options)[0]


def _mindiesd(_shape: Shape) -> Form:
    from splitcore.compat.mindiesd import attention_forward

    return partial(attention_forward, head_first=True)


def _against_direct(shape: Shape, translate: Callable[[Shape], Form]) -> Race:
    from splitcore._bench.torch_peer import to_arrays, to_tensor

    data = shape.make_data()
    tensors = [[to_tensor(array) for array in arrays] for arrays in data]
    forms: dict[str, Form] = {
        OURS: translate(shape),
        "direct": partial(sc.attention, **shape.options()),
    }
    runs = {name: rotating(form, tensors) for name, form in forms.items()}
    for name, run in runs.items():
        shape.check(name, data[0], to_arrays(run()))
    return Race(runs, ("direct",), 1, shape.operations(), shape.cold_bytes(), dtype=shape.dtype)


def _workloads(prefix: str, translate: Callable[[Shape], Form], *names: str) -> list[Workload]:
    return [
        Workload(
            f"{prefix}-{name}",
            describe(_SHAPES[name]),
            partial(_against_direct, _SHAPES[name], translate),
        )
        for name in names
        if installed("torch")
    ]


WORKLOADS = [
    *_workloads("npu", _inference, *_SHAPES),
    *_workloads("npu-training", _training, "encoder", "prefill"),
    *_workloads("mindiesd", _mindiesd, "dit64"),
]
