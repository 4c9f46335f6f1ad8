"""Calls from several threads, signals, exit, and the choice of instruction set."""

import os
import platform
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import splitcore as sc
from arrays import assert_same_bits, qkv
from processes import python
from reference import check
from splitcore.torch import scaled_dot_product_attention

RUN = """
import numpy as np, splitcore as sc
x = np.ones((1, 4, 200, 32), np.float32)
assert (sc.attention(x, x, 2 * x).round(4) == 2).all()
"""


def test_import_leaves_torch_and_the_command_line_alone():
    assert python(RUN + "import sys; print({'torch', 'rich'} & set(sys.modules))") == "set()"


def test_setting_the_thread_count():
    sc.set_num_threads(3)
    assert sc.get_num_threads() == sc.info()["threads"] == 3
    for count in (0, -1, 4097):
        with pytest.raises(ValueError, match=f"thread count is {count}; expected 1 to 4096"):
            sc.set_num_threads(count)


def test_forcing_an_instruction_set():
    report = RUN + "print(sc.info()['isa'])"
    for isa in sc.info()["isas"]:
        assert python(report, SPLITCORE_ISA=isa) == isa
    with pytest.raises(ChildProcessError, match="ValueError: SPLITCORE_ISA is 'avx9'"):
        python(report, SPLITCORE_ISA="avx9")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates other x86-64 CPUs")
@pytest.mark.parametrize(
    ("cpu", "isas"),
    [
        ("Nehalem", "portable"),
        ("SandyBridge", "portable"),
        ("Haswell", "avx2 portable"),
        ("Dhyana", "avx2 portable"),
        ("Haswell,vendor=CentaurHauls", "avx2 portable"),
        ("Haswell,-xsave", "portable"),
    ],
)
def test_another_cpu(cpu, isas):
    # An inherited OPENBLAS_CORETYPE would make NumPy run instructions that this CPU may lack.
    emulator = ("qemu-x86_64", "-cpu", cpu, "-U", "OPENBLAS_CORETYPE")
    assert python(RUN + "print(*sc.info()['isas'])", prefix=emulator) == isas


def test_calls_from_several_threads():
    cases = [qkv(queries, 700, 32, heads=4) for queries in (1, 5, 60, 200)]
    plan = sc.plan(q_lens=[1], kv_lens=[700], q_heads=4, kv_heads=4, head_dim=32, workers=7)
    calls = [lambda case=case: sc.attention(*case) for case in cases] + [
        lambda: plan.run(*cases[0])
    ]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        for index, result in enumerate(pool.map(lambda call: call(), calls * 20)):
            assert_same_bits(result, expected[index % len(calls)])


def test_the_gil_is_released():
    sc.set_num_threads(1)
    arrays = qkv(2048, 2048, 64, heads=8)
    out = np.full_like(arrays[0], np.nan)
    worker = threading.Thread(target=sc.attention, args=arrays, kwargs={"out": out})
    worker.start()
    saw_it_half_done = False
    while worker.is_alive():
        saw_it_half_done |= not np.isnan(out[0, 0, 0, 0]) and np.isnan(out[0, -1, -1, 0])
    assert saw_it_half_done


def test_the_callers_floating_point_mode_is_restored():
    sc.attention(*qkv(3, 5))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@pytest.mark.parametrize("threads", ["1", "2"])
def test_the_interpreter_exits_while_daemon_threads_are_in_calls(threads):
    code = f"""{RUN}
import threading, time
calls = [
    lambda: sc.attention(x, x, x),
    lambda: sc.split(x, pieces=2, axis=2),
    lambda: sc.quantize(x, "int8").dequantize(),
    lambda: sc.plan(q_lens=[9] * 999, kv_lens=[9] * 999, q_heads=1, kv_heads=1, head_dim=8),
]
def repeat(call):
    while True:
        call()
for call in calls:
    threading.Thread(target=repeat, args=[call], daemon=True).start()
time.sleep(0.1)
print("ended")
"""
    assert python(code, OMP_NUM_THREADS=threads) == "ended"


@pytest.fixture
def alarm():
    """A function that makes a SIGALRM handler run every 10 ms until the test ends."""

    def arrange(handler):
        signal.signal(signal.SIGALRM, lambda *_: handler())
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)

    before = signal.getsignal(signal.SIGALRM)
    yield arrange
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def endless(queries):
    """Arrays whose attention takes minutes at the least, and a result filled with NaN."""
    row = np.ones((1, 1, 1, 128), np.float32)
    q, k = (np.broadcast_to(row, (1, 8, tokens, 128)) for tokens in (queries, 2**31 - 1))
    return (q, k, k), np.full(q.shape, np.nan, np.float32)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("queries", [1, 600])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_ctrl_c_ends_a_long_call(threads, queries, batch_invariant):
    sc.set_num_threads(threads)
    arrays, out = endless(queries)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        sc.attention(*arrays, out=out, batch_invariant=batch_invariant)
    signal.signal(signal.SIGINT, before)
    assert np.isnan(out[0, -1]).all()
    check(*qkv(40, 300))


def test_ctrl_c_ends_a_backward_pass_of_many_short_rounds(monkeypatch):
    monkeypatch.setattr(np, "empty", np.zeros)  # So that a gradient is 0 until it is written.
    row = np.ones((1, 1, 1, 64), np.float32)
    q, k = (np.broadcast_to(row, (1, 1, tokens, 64)) for tokens in (3000, 2**20))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt) as caught:
        sc.attention_backward(q, k, k, q, q[..., 0], q)
    signal.signal(signal.SIGINT, before)
    (gradients,) = (e.locals["gradients"] for e in caught.traceback if "gradients" in e.locals)
    assert not gradients[2].publish()[0, 0, -1].any()  # The last value's was never written.


def test_ctrl_c_ends_a_call_whose_calling_thread_has_run_out_of_work():
    sc.set_num_threads(2)
    row, keys = np.ones((1, 1, 1, 128), np.float32), 2**31 - 1
    q, k = (np.broadcast_to(row, (2, 1, tokens, 128)) for tokens in (48, keys))
    plan = sc.plan(q_lens=[48] * 2, kv_lens=[keys] * 2, q_heads=1, kv_heads=1, head_dim=128)
    out = np.full(q.shape, np.nan, np.float32)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        plan.run(q, k, k, kv_lens=[100_000, keys], out=out)
    signal.signal(signal.SIGINT, before)
    assert np.isnan(out[1]).all()


@pytest.mark.parametrize("kind", [RuntimeError, ValueError])
def test_the_drop_in_does_not_take_a_signal_handlers_error_for_a_refusal(alarm, kind):
    def time_out():
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise kind("timed out")

    x = torch.ones(1, 1, 20_000, 128)
    alarm(time_out)
    with pytest.raises(kind, match="timed out"):
        scaled_dot_product_attention(x, x, x)


def test_a_signal_handler_that_returns_may_call_us_and_changes_no_result(alarm):
    small = qkv(50, 50)
    expected_small = sc.attention(*small)
    arrays = qkv(2048, 2048, 64, heads=4)
    expected = sc.attention(*arrays)
    # Longer and longer calls, until the handler has run in the middle of one.
    in_mid_call = []
    for batch in (2**power for power in range(2, 8)):
        batches = [np.broadcast_to(x, (batch, *x.shape[1:])) for x in arrays]
        out = np.full(batches[0].shape, np.nan, np.float32)

        def handle(out=out):
            if np.isnan(out[-1, -1, -1, 0]) and not np.isnan(out[0, 0, 0, 0]):
                in_mid_call.append((sc.attention(*small), np.float32(1e-30) * np.float32(1e-10)))

        alarm(handle)
        sc.attention(*batches, out=out)
        if in_mid_call:
            break
    result, subnormal = in_mid_call[0]
    assert_same_bits(result, expected_small)
    assert subnormal > 0
    np.testing.assert_allclose(out, np.broadcast_to(expected, out.shape), atol=1e-6)
