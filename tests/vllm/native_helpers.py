"""PyTorch versions of the few native CPU operators that vLLM's engine needs and its wheel lacks.

The wheel is built for GPUs. It has no CPU attention and no CPU cache writes either, and nothing
here supplies them: an engine that runs has used splitcore's.
"""

import itertools

import torch

_library = torch.library.Library("_C", "FRAGMENT")


def _operator(signature):
    def define(function):
        _library.define(function.__name__ + signature)
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")

    return define


@_operator("(int[] nodes) -> ()")
def init_cpu_memory_env(nodes):
    """The real one binds memory to NUMA nodes."""


@_operator("(Tensor starts, Tensor positions, Tensor table, Tensor(a!) slots, int size) -> ()")
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, size):
    requests = torch.repeat_interleave(starts.diff())
    positions = positions[: len(requests)]
    slots[: len(requests)] = table[requests, positions // size] * size + positions % size


@_operator("(Tensor logits) -> Tensor")
def greedy_argmax(logits):
    return logits.argmax(-1)


@_operator("(Tensor logits, Tensor seeds) -> Tensor")
def fused_gumbel_argmax(logits, seeds):
    """Samples a token, ignoring the seeds. Only the warm-up of a compiled model uses it here."""
    return logits.softmax(-1).multinomial(1)[:, 0]


@_operator(
    "(Tensor(a!) out, Tensor ends, Tensor drafts, Tensor best, Tensor bonus, Tensor? is_greedy, "
    "int longest) -> ()"
)
def rejection_greedy_sample_kernel_impl(out, ends, drafts, best, bonus, is_greedy, longest):
    """Keeps each request's draft up to its first wrong token, and adds the right one."""
    for row, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        kept = int((drafts[start:end] == best[start:end]).cumprod(0).sum()) + 1
        out[row, :kept] = torch.cat([best[start:end], bonus[row].view(1)])[:kept]


class WorkerExtension:
    """Naming this as `worker_extension_cls` makes each worker import this module."""
