"""What `attention` and `Plan.run` share: from the user's arguments to the user's result."""

from collections.abc import Callable, Sequence
from typing import Any

from splitcore import _native
from splitcore._arrays import (
    Array,
    Lender,
    as_floats,
    dtype_name,
    is_on_gpu,
    kind_of,
    lend,
    lend_output,
    lend_page_table,
)
from splitcore._numbers import integers, real
from splitcore._quantized import Layout, Quantized, lend_operand

Lengths = Sequence[int] | Array


def _lend_pair(pair: Any, name: str) -> list[object]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} is a {type(pair).__name__}; expected a pair of arrays")
    return [lend_operand(part, f"{name}[{index}]") for index, part in enumerate(pair)]


_LENGTHS = ("q_lens", "kv_lens", "q_starts", "kv_starts")

# How each optional keyword reaches the attribute of its name on a `_native.Call`. Those that may
# make an array of a list also take q's data, whose device it goes to.
_ADAPTERS: dict[str, Callable[[Any, str, Array], object]] = {
    **dict.fromkeys(("scale", "softcap"), lambda value, name, _: real(value, name)),
    **dict.fromkeys(_LENGTHS, lambda values, name, _: integers(values, name)),
    **dict.fromkeys(
        ("alibi_slopes", "sinks"),
        lambda values, name, like: lend(as_floats(values, name, like), name),
    ),
    **dict.fromkeys(("shared_prefix", "qk_extra"), lambda pair, name, _: _lend_pair(pair, name)),
    "bias": lambda bias, name, _: lend(bias, name),
    "page_table": lambda table, _, like: lend_page_table(table, like),
    "compute": lambda compute, _name, _: compute,
}


def new_call(
    borrow: Lender,
    q: Array | Quantized,
    k: Array | Quantized,
    v: Array | Quantized,
    layout: str,
    options: dict[str, Any],
    borrow_next: Lender | None = None,
) -> _native.Call:
    borrow_next = borrow_next or borrow
    call = _native.Call(borrow(q, "q"), borrow_next(k, "k"), borrow_next(v, "v"), layout)
    on_gpu = call.is_on_gpu()
    if not (options or on_gpu):  # Returning early keeps a small call fast.
        return call
    like = q.data if isinstance(q, Quantized) else q
    if on_gpu:
        call.stream = kind_of(like.__class__).stream(like)
    for name, value in options.items():
        if value is None:
            continue
        if on_gpu and name in _LENGTHS and is_on_gpu(value):
            setattr(call, f"gpu_{name}", lend(value, name))  # Reading them would wait for the GPU.
        else:
            setattr(call, name, _ADAPTERS[name](value, name, like))
    return call


def evaluate(
    run: Callable[[_native.Call], None],
    q: Array | Quantized,
    k: Array | Quantized,
    v: Array | Quantized,
    options: dict[str, Any],
    layout: Layout,
    return_lse: bool,
    out: Array | None,
    out_dtype: Any,
) -> Any:
    is_quantized = isinstance(q, Quantized)
    like: Array = q.data if is_quantized else q
    kind = kind_of(like.__class__)
    if q.__class__ is k.__class__ is v.__class__ and not is_quantized:
        call = new_call(kind.lend, q, k, v, layout, options, kind.lend_next)
    else:
        call = new_call(lend_operand, q, k, v, layout, options)
    shape = call.output_shape()

    dtype = None
    if out_dtype is not None or is_quantized:
        dtype = _result_dtype(call.float_dtype(), out_dtype, out)
    if out is None:
        memory, out_loan = kind.allocate(like, shape, dtype)
    else:
        out_loan = lend_output(out, "out")
    lse, lse_loan = kind.allocate(like, shape[:-1], "float32") if return_lse else (None, None)
    call.set_outputs(out_loan, lse_loan)
    run(call)
    if out is None:
        out = kind.publish(memory, like)
    return (out, kind.publish(lse, like)) if return_lse else out


def check_option_names(options: dict[str, Any]) -> None:
    for name in options.keys() - _ADAPTERS.keys():
        raise TypeError(
            f"{name} was given to run; expected only keywords of attention that a plan does not fix"
        )


def _result_dtype(input_dtype: str | None, out_dtype: Any, out: Array | None) -> str:
    """`input_dtype` is None if q, k and v are all quantised."""
    if out_dtype is None:
        return input_dtype or "float32"
    wanted = dtype_name(out_dtype, "out_dtype")
    if out is not None:
        allowed = {_native.describe(lend(out, "out"), "out")[1]}
    else:
        allowed = {"float32", *([input_dtype] if input_dtype else ["float16", "bfloat16"])}
    if wanted not in allowed:
        raise TypeError(f"out_dtype is {wanted}; expected {' or '.join(sorted(allowed))}")
    return wanted
