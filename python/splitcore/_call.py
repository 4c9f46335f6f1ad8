"""What `attention` and `Plan.run` share: from the user's arguments to the user's result."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from splitcore import _native
from splitcore._arrays import Array, dtype_name, kind_of, lend, lend_output
from splitcore._numbers import integers, real

Layout = Literal["bhsd", "bshd", "thd"]
Lengths = Sequence[int] | Array


def evaluate(
    run: Callable[[_native.Call], None],
    q: Array,
    k: Array,
    v: Array,
    /,
    *,
    layout: Layout = "bhsd",
    scale: float | None = None,
    bias: Array | None = None,
    q_lens: Lengths | None = None,
    kv_lens: Lengths | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Any:
    kind = kind_of(q.__class__)
    borrow = kind.lend if q.__class__ is k.__class__ is v.__class__ else lend
    call = _native.Call(borrow(q, "q"), borrow(k, "k"), borrow(v, "v"), layout)
    shape = call.output_shape()
    if scale is not None:
        call.set_scale(real(scale, "scale"))
    if bias is not None:
        call.set_bias(lend(bias, "bias"))
    if q_lens is not None:
        call.q_lens = integers(q_lens, "q_lens")
    if kv_lens is not None:
        call.kv_lens = integers(kv_lens, "kv_lens")

    dtype = None if out_dtype is None else _checked_out_dtype(out_dtype, q, out)
    if out is None:
        memory, out_loan = kind.allocate(q, shape, dtype)
    else:
        out_loan = lend_output(out, "out")
    lse, lse_loan = kind.allocate(q, shape[:-1], "float32") if return_lse else (None, None)
    call.set_outputs(out_loan, lse_loan)
    run(call)
    if out is None:
        out = kind.publish(memory, q)
    return (out, kind.publish(lse, q)) if return_lse else out


def _checked_out_dtype(out_dtype: Any, q: Array, out: Array | None) -> str:
    wanted = dtype_name(out_dtype, "out_dtype")
    name, source = ("q", q) if out is None else ("out", out)
    present = _native.describe(lend(source, name), name)[1]
    if wanted != present and (out is not None or wanted != "float32"):
        alternative = " or float32" if out is None and present != "float32" else ""
        raise TypeError(f"out_dtype is {wanted}; expected {name}'s {present}{alternative}")
    return wanted
