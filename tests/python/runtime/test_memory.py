"""How much memory a plan needs, and how much a thread keeps between calls."""

import splitcore as sc
from processes import python

MIB = 2**20


def test_an_invariant_workspace_does_not_grow_with_the_batch():
    def workspace(batch, **options):
        lens = {"q_lens": [1] * batch, "kv_lens": [4096] * batch}
        plan = sc.plan(**lens, q_heads=32, kv_heads=8, head_dim=128, workers=3, **options)
        return plan.workspace_bytes

    assert workspace(10_000, batch_invariant=True) < workspace(10_000) + MIB


def test_a_thread_keeps_at_most_64_mib_and_can_release_it():
    code = """
import mmap, numpy as np, splitcore as sc
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
def kept_after(requests):
    row = np.ones((1, 1, 1, 128), np.float32)
    q, k, prefix = (np.broadcast_to(row, (*shape, 128)) for shape in
                    [(requests, 32, 1), (requests, 8, 1), (1, 8, 4)])
    assert sc.attention(q, k, k, shared_prefix=(prefix, prefix))[-1, -1, 0, 0].round(4) == 1
    return resident() - start
start = 0
kept_after(2)
start = resident()
print(kept_after(20_000), kept_after(1500), kept_after(1400), end=" ")
sc.release_memory()
print(resident() - start, kept_after(2))
"""
    after_huge, _, after_large, released, _ = map(int, python(code).split())
    assert after_huge < 64 * MIB
    assert after_large > 20 * MIB
    assert released < 4 * MIB


def test_a_backward_pass_needs_one_float32_copy_of_the_gradients_and_4_mib_a_thread():
    code = """
import re, numpy as np, splitcore as sc
def kib(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
sc.set_num_threads(2)
q, k = (np.ones((1, heads, 8192, 128), np.float16) for heads in (8, 1))
mask = sc.Mask.window(64)
out, lse = sc.attention(q, k, k, mask=mask, return_lse=True)
sc.release_memory()
start = kib("VmRSS")
sc.attention_backward(q, k, k, out, lse, q, mask=mask)
print((kib("VmHWM") - start) * 1024, q.nbytes + 2 * k.nbytes)
"""
    peak, gradients = map(int, python(code).split())
    assert gradients < peak < gradients + 2 * gradients + 2 * 4 * MIB
