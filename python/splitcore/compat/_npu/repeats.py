"""A model's layers make the same call on other tensors, so its translation is kept for them."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from splitcore import _native
from splitcore.compat._npu.checks import HALF_DTYPES
from splitcore.compat._npu.kernel_call import TENSORS, BoundCall, KernelCall
from splitcore.compat._npu.masks import TRIANGLE_MODES
from splitcore.compat._npu.templates import check_triangle_contents
from splitcore.compat._npu.translation import Results

# These reach the kernels as views, in this order ...
_VIEWED = ("query", "key", "value", "query_rope", "key_rope")
# ... and these as they are, by these names. With any other tensor, a translation may depend on
# its contents.
_PASSED = {"block_table": "page_table", "learnable_sink": "sinks"}
_PLAIN_TYPES = (int, float, bool, str, type(None))
_MOST_KEPT = 16


class _Repeat:
    """A translation without its tensors, which it must not keep alive."""

    def __init__(self, call: KernelCall, bound: BoundCall, results: Results) -> None:
        views: list[Any] = [call.q, call.k, call.v, *(call.options["qk_extra"] or ())]
        self._views = [
            (name, tuple(view.shape), view.stride())
            for name, view in zip(_VIEWED, views, strict=False)
        ]
        self._passed = [
            (theirs, ours) for theirs, ours in _PASSED.items() if call.options[ours] is not None
        ]
        self._fixed = [(name, call.options[name]) for name in ("scale", "q_lens", "kv_lens")]
        if call.extras:
            self._fixed.append(("_extras", call.extras))
        self._layout, self._mask, self._results = bound.layout, bound.mask, results

    def on(self, given: dict[str, Any]) -> tuple[BoundCall, Results]:
        """It makes no views in PyTorch, whose code a decode step has pushed out of the caches."""
        if (mask := given.get("atten_mask")) is not None:
            check_triangle_contents(mask, ignored=self._mask is None)
        lend = TENSORS.lend
        q, k, v, *rope = [
            (lend(given[name], name), shape, strides) for name, shape, strides in self._views
        ]
        call = _native.Call(q, k, v, self._layout)
        for name, value in self._fixed + ([("qk_extra", rope)] if rope else []):
            setattr(call, name, value)
        for theirs, ours in self._passed:
            setattr(call, ours, lend(given[theirs], theirs))
        return BoundCall(call, self._layout, self._mask), self._results


def _key(given: dict[str, Any]) -> Hashable:
    """All that the translation depends on, or None if that includes a tensor's contents."""
    parts: list[object] = [*given]
    for name, value in given.items():
        if type(value) in _PLAIN_TYPES:
            parts += type(value), value
        elif type(value) in (list, tuple) and set(map(type, value)) == {int}:
            parts.append(tuple(value))
        elif isinstance(value, Tensor) and (
            (name in _VIEWED and value.dtype in HALF_DTYPES)
            or name in _PASSED
            or (name == "atten_mask" and given.get("sparse_mode") in TRIANGLE_MODES)
        ):
            if value.is_neg():  # It is lent as a copy, which may have other strides.
                return None
            parts += value.dtype, value.shape, value.stride()
        else:
            return None
    return tuple(parts)


class RecentCalls:
    def __init__(self) -> None:
        self._repeats: dict[Hashable, _Repeat] = {}

    def translate(
        self,
        tensors: tuple[Tensor, ...],
        keywords: dict[str, Any],
        anew: Callable[[], tuple[KernelCall, Results]],
    ) -> tuple[BoundCall, Results]:
        given = dict(zip(_VIEWED[:3], tensors, strict=False), **keywords)
        key = _key(given) if len(given) == len(tensors) + len(keywords) else None
        if (repeat := self._repeats.get(key)) is not None:
            return repeat.on(given)
        call, results = anew()
        bound = call.bind()
        if key is not None:
            if len(self._repeats) >= _MOST_KEPT:
                self._repeats.clear()
            self._repeats[key] = _Repeat(call, bound, results)
        return bound, results
