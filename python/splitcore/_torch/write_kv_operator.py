"""`torch.ops.splitcore.write_kv`, which changes its caches in place.

A compiler first "functionalises" such an operator, to one that returns changed copies, and later
removes the copies. PyTorch does that well for tensors that have their storage to themselves. Caches
are often views of one allocation, which it may copy, or misplace with no error. `_functionalize`
therefore puts the call in a form that PyTorch gets right.
"""

from collections.abc import Sequence
from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from splitcore._torch.cache_arguments import as_caches, cache_parameters
from splitcore._torch.define import define
from splitcore._torch.ops import split_operator
from splitcore._write_kv import write_kv

# The parameters after the caches that the function has too, in its order.
_SHARED = (
    "Tensor k",
    "Tensor v",
    "Tensor? starts=None",
    "Tensor? lens=None",
    "Tensor? page_table=None",
    "str layout='bhsd'",
    "Tensor? slots=None",
)

# An operator's arguments by name, in the order of its schema.
Call = dict[str, Any]


def _write(k_cache: Tensor, v_cache: Tensor, *rest: Any) -> None:
    write_kv(*as_caches(k_cache, v_cache, rest[len(_SHARED) :]), *rest[: len(_SHARED)])


def _write_to_views(bases: list[Tensor], views: list[int], *arguments: Any) -> None:
    """Runs `write_kv` with views of `bases` in the places of the written tensors.

    For each view, `views` has its index in `_WRITTEN`, its base's index, its offset from the start
    of that base, its number of axes, its sizes and its strides.
    """
    call, numbers = _by_name(arguments), iter(views)
    for written in numbers:
        index, offset, rank = islice(numbers, 3)
        base, sizes, strides = bases[index], [*islice(numbers, rank)], [*islice(numbers, rank)]
        call[_WRITTEN[written]] = base.as_strided(sizes, strides, base.storage_offset() + offset)
    _write(*call.values())


def _functionalize(
    mode: FunctionalTensorMode, operator: Any, types: Any, arguments: Any, keywords: Any
) -> Any:
    """Takes a call's place while a compiler functionalises it. `mode` is suspended meanwhile."""
    call = _by_name(arguments)
    if all(_is_whole(call[name]) for name in _WRITTEN if call[name] is not None):
        return mode.__torch_dispatch__(operator, types, arguments, keywords)
    _teach_inductor_storage_offsets()
    bases = _bases_of(call)
    _refuse_interleaved(bases)
    with mode:
        # Inductor lets an operator change only one tensor of each storage in place.
        if len({_storage_of(base)._cdata for base in bases}) < len(bases):
            _write_through_bases(_for_one_cache(call, "k"))
            _write_through_bases(_for_one_cache(call, "v"))
        else:
            _write_through_bases(call)
    return None


def _refuse_interleaved(bases: list[Tensor]) -> None:
    """Raises if two inputs of the graph lie within each other in one storage.

    PyTorch would replace them with views at this call's offsets, and keep those offsets for every
    later call. A function that is called for each layer would then write only the first layer.
    """
    for a, b in combinations(bases, 2):
        is_shared = _storage_of(a)._cdata == _storage_of(b)._cdata
        if is_shared and _begins_before_end(a, b) and _begins_before_end(b, a):
            raise ValueError(
                "write_kv's caches are separate inputs of the compiled function, and interleave in "
                "one allocation; expected that allocation as one input, with the views taken inside"
            )


def _begins_before_end(a: Tensor, b: Tensor) -> bool:
    """Whether a's first byte lies before the end of b's last element."""
    last = b.storage_offset() + sum(
        (n - 1) * step for n, step in zip(b.shape, b.stride(), strict=True)
    )
    return bool(a.storage_offset() * a.itemsize < (last + 1) * b.itemsize)


def _write_through_bases(call: Call) -> None:
    """Records a write to views, such as `cache[layer]`, as a write to their bases."""
    bases = _bases_of(call)
    views: list[Any] = []
    for written, name in enumerate(_WRITTEN):
        if (x := call[name]) is not None:
            index = [base is _base_of(x) for base in bases].index(True)
            offset = x.storage_offset() - bases[index].storage_offset()
            views += [written, index, offset, x.ndim, *x.shape, *x.stride()]
    others = [None if name in _WRITTEN else value for name, value in call.items()]
    if any(_may_be_miscopied(base) for base in bases):
        copies = [_lasting_copy(base) for base in bases]
        _to_views(copies, views, *others)
        for base, copy in zip(bases, copies, strict=True):
            base.copy_(copy)
    else:
        _to_views(bases, views, *others)


def _may_be_miscopied(base: Any) -> bool:
    """Whether Inductor could read from the wrong place if it had to copy this base.

    In version 2.6 that goes for any base that does not begin its storage. In 2.16 it goes only for
    one that is a view with another dtype. The versions between them are treated as 2.6.
    """
    if base.storage_offset() == 0:
        return False
    return torch.__version__ < "2.16" or not torch._is_functional_tensor_base(base.elem)


def _lasting_copy(x: Tensor) -> Tensor:
    """Copies x with its strides, through our `split`. Inductor would remove a plain copy."""
    (values,) = split_operator(x[None], [1])
    return x.new_empty_strided(x.shape, x.stride()).copy_(values[0])


def _for_one_cache(call: Call, cache: str) -> Call:
    """Returns the call that writes only the cache "k" or "v", by giving it in both places."""
    per_cache = [name for name in call if name.partition("_")[0] in ("k", "v")]
    return call | {name: call[cache + name[1:]] for name in per_cache}


def _bases_of(call: Call) -> list[Tensor]:
    """Returns the distinct bases of the tensors that a call writes."""
    bases = [_base_of(call[name]) for name in _WRITTEN if call[name] is not None]
    return list({id(base): base for base in bases}.values())


def _base_of(x: Tensor) -> Tensor:
    """Returns the tensor of the graph, with x's dtype, of which x is a view, or else x."""
    from torch._higher_order_ops.auto_functionalize import get_base  # A compiler has loaded it.

    base: Tensor | None = get_base(x)
    return x if base is None or base.dtype is not x.dtype else base


def _storage_of(x: Any) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = x.from_functional().untyped_storage()
    return storage


def _is_whole(x: Tensor) -> bool:
    """Whether x is no view of another tensor of the graph, and begins its storage."""
    offset = x.storage_offset()
    return _base_of(x) is x and isinstance(offset, int) and offset == 0


def _teach_inductor_storage_offsets() -> None:
    """Gives Inductor the rule for a dynamic storage offset, if it has none.

    Inductor 2.16 takes such an offset for 0, and then copies a view from the wrong place.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def traced_offset(_: object) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowering.lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, traced_offset)


def _by_name(arguments: Sequence[Any]) -> Call:
    """Names the arguments, and adds the trailing defaults that the dispatcher omits."""
    return _DEFAULTS | dict(zip(_DEFAULTS, arguments, strict=False))


_operator = define(
    "write_kv(Tensor(k_cache!) k_cache, Tensor(v_cache!) v_cache, "
    f"{', '.join([*_SHARED, *cache_parameters(is_written=True)])}) -> ()",
    _write,
    lambda *arguments: None,
)
_to_views = define(
    "_write_kv_to_views(Tensor(a!)[] bases, SymInt[] views, Tensor? k_cache, Tensor? v_cache, "
    f"{', '.join([*_SHARED, *cache_parameters()])}) -> ()",
    _write_to_views,
    lambda *arguments: None,
)
_DEFAULTS = {each.name: each.default_value for each in _operator._schema.arguments}
_WRITTEN = [each.name for each in _operator._schema.arguments if each.alias_info]
torch.library.register_torch_dispatch(_operator, FunctionalTensorMode, _functionalize)
