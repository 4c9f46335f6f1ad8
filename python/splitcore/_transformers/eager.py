"""Works out what an attention module computes under "eager", so that we can compute the same."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from splitcore._transformers import source

# The keywords that the kernel can honour.
SERVED_KEYWORDS = ("dropout", "scaling", "softcap", "s_aux", "position_bias")
# Those, and the five arguments that every call has.
_KNOWN_KEYWORDS = frozenset(("query", "key", "value", "attention_mask", "module", *SERVED_KEYWORDS))
# The attributes of a module that the usual formula depends on.
_KNOWN_ATTRIBUTES = ("training", "num_key_value_groups", "head_dim", "scaling", "sinks")
# Keywords that change the result in the models that pass them, and that neither the kernel nor
# `usual_attention` implements.
_SPECIAL_KEYWORDS = ("indices", "block_indices", "head_mask", "sinks")
# The most KV heads in the trial of an eager function. Some modules put their tokens on the head
# axis, so a real call's count can be huge.
_MOST_TRIAL_HEADS = 256


@dataclass(slots=True)
class Eager:
    """One module's eager attention function, and which keywords affect its result."""

    function: Callable[..., tuple[Tensor, Tensor | None]]
    applies_softcap: bool
    applies_sinks: bool
    applies_position_bias: bool
    # Keywords that the function reads and the kernel lacks. A call that sets one is passed on.
    other_keywords: tuple[str, ...]
    # True for a sparse model that puts its selected keys in the mask only under "eager" and "sdpa",
    # and otherwise passes their indices as a keyword. See selection.py.
    gives_indices_in_place_of_mask: bool
    # Whether the function gives the results of `usual_attention`, for each pair of (training mode,
    # has dropout) in which it has been tried.
    is_usual: dict[tuple[bool, bool], bool] = field(default_factory=dict)


_by_module: WeakKeyDictionary[torch.nn.Module, Eager] = WeakKeyDictionary()


def eager_of(module: torch.nn.Module) -> Eager:
    eager = _by_module.get(module)
    if eager is None:
        eager = _by_module[module] = describe(type(module))
    return eager


def describe(module_class: type) -> Eager:
    function = source.find_eager_function(module_class) or usual_attention
    keywords = source.keywords_read_by(function)
    is_ours = function is usual_attention
    return Eager(
        function,
        applies_softcap="softcap" in keywords,
        # Models pass their sinks as `s_aux`, and their eager functions read `module.sinks`.
        applies_sinks="s_aux" in keywords or "sinks" in source.attributes_read_by(function),
        applies_position_bias="position_bias" in keywords,
        other_keywords=_SPECIAL_KEYWORDS if is_ours else tuple(sorted(keywords - _KNOWN_KEYWORDS)),
        gives_indices_in_place_of_mask=source.has_branch_for_eager_and_sdpa(module_class),
    )


def usual_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The kernel's formula in plain PyTorch.

    Each module's eager function is compared with this function. A module that has no eager function
    uses this one in its place.
    """
    for name in _SPECIAL_KEYWORDS:
        if options.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name}, which splitcore cannot honour, and has "
                "no eager attention function to do so; use 'eager'"
            )
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    for bias in (position_bias, attention_mask):
        if bias is not None:
            scores = scores + bias
    if s_aux is not None:
        scores = torch.cat([scores, s_aux.view(-1, 1, 1).expand_as(scores[..., :1])], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    weights = torch.nn.functional.dropout(weights, dropout, module.training)
    return (weights @ value).transpose(1, 2).contiguous(), weights


def computes_usual_attention(
    eager: Eager,
    module: torch.nn.Module,
    operands: tuple[Tensor, Tensor, Tensor],
    has_mask: bool,
    options: dict[str, Any],
) -> bool:
    """Tests whether the eager function agrees with `usual_attention` on a few random tokens.

    The trial uses the head counts, widths and options of a real call. It is needed because a model
    may do anything in its eager function, whatever that function is named.

    With dropout, both functions draw the same random numbers, and so must drop the same weights.
    PyTorch's generator is left as it was.
    """
    if eager.function is usual_attention:
        return True
    query, key, value = operands
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        numbers = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return numbers.to(query.device)

    kv_heads = min(key.shape[1], _MOST_TRIAL_HEADS)
    heads = kv_heads * (query.shape[1] // key.shape[1])
    queries, keys = 3, 8
    q = random(1, heads, queries, query.shape[3])
    q[:, :, -1] *= 8  # Large scores reveal a soft cap or a clamp.
    k, v = (random(1, kv_heads, keys, x.shape[3]) for x in (key, value))
    mask = random(1, 1, queries, keys) if has_mask else None

    given = dict(options)
    if given.get("position_bias") is not None:
        given["position_bias"] = random(1, heads, queries, keys)
    if module.training and given.get("dropout"):
        given["dropout"] = 0.5  # A small probability might drop none of so few weights.
    applied: dict[str, Any] = {
        "dropout": given.get("dropout") or 0.0,
        "scaling": given.get("scaling"),
        "softcap": given.get("softcap") if eager.applies_softcap else None,
        "s_aux": given.get("s_aux") if eager.applies_sinks else None,
        "position_bias": given.get("position_bias") if eager.applies_position_bias else None,
    }
    try:
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            with torch.random.fork_rng(devices=[]):
                out = eager.function(_KnownAttributes(module), q, k, v, mask, **given)[0]
            with torch.random.fork_rng(devices=[]):
                expected = usual_attention(module, q, k, v, mask, **applied)[0]
    except Exception:  # The function needs more than the usual inputs, such as the real shapes.
        return False
    # The margin allows for PyTorch's settings that multiply float32 matrices in fewer bits.
    margin = 1e-3 if torch.get_float32_matmul_precision() == "highest" else 0.1
    return out.shape == expected.shape and torch.allclose(out.float(), expected, 0, margin)


class _KnownAttributes:
    """A proxy for a module, which raises if an attribute that we do not know is read.

    Such an attribute may change the result in a way that one small trial would miss. Attributes
    whose value is None are allowed.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._module, name)
        if name not in _KNOWN_ATTRIBUTES and attribute is not None:
            raise LookupError(name)  # `getattr` with a default would swallow an AttributeError.
        return attribute
