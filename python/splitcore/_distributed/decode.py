"""Sharded decode: each rank attends to its own keys, and the ranks merge their partial results."""

import zlib
from typing import Any

import numpy as np
import torch

from splitcore._arrays import Array
from splitcore._attention import attention, merge
from splitcore._call import Lengths
from splitcore._distributed.agreement import Agreement
from splitcore._distributed.autograd import needing_gradients
from splitcore._distributed.call import Layout, check_call, publish
from splitcore._distributed.ranks import Group, Ranks
from splitcore._distributed.tensors import as_bytes, as_tensor
from splitcore._graphs import outside_graphs
from splitcore._quantized import Quantized

_PRIME = 2**24 - 3  # The largest prime whose remainders are all exact in float32.


@outside_graphs
def sharded_decode(
    q: Array,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    group: Group = None,
    layout: Layout = "bhsd",
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    kv_lens: Lengths | None = None,
    page_table: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """Computes `attention` of q over the keys of all ranks. Every rank gets the same bits.

    Every rank gives the same q, bit for bit, and its own k and v. The keys may be divided between
    the ranks in any way. `kv_lens` and `page_table` describe this rank's cache. The other keywords
    are those of `attention`, and there is no mask. There are no gradients.

    If q differs between the ranks, they all raise. On a GPU they do not raise, because that would
    mean waiting for the GPU at every step. Instead, the output is NaN in the rows where q differs.
    """
    ranks = Ranks(group)
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks}
    options.update(kv_lens=kv_lens, page_table=page_table)
    with Agreement(ranks, "sharded_decode") as agreement:
        if wanted := needing_gradients({"q": q, "k": k, "v": v, "sinks": sinks}):
            raise ValueError(
                f"{wanted[0]} requires gradients, which sharded_decode does not compute; expected "
                "a detached tensor, or a call under torch.no_grad()"
            )
        queries = as_tensor(q, "q")
        facts = check_call(queries, k, v, layout, options)
        facts["q's token count"] = queries.shape[layout.index("s")]
        facts["the checksum of q's values"] = checksum = _host_checksum(queries)
        agreement.state(facts)
    if ranks.own != 0:  # Only rank 0 adds the sinks, so that they count once.
        options["sinks"] = None
    out, lse = attention(
        queries, k, v, layout=layout, return_lse=True, out_dtype=torch.float32, **options
    )
    agreement.wait()  # The agreement's all-gather ran during the call above.
    # One all-gather carries each row's result, its lse and, on a GPU, the checksum of its query.
    columns = [out, lse[..., None]]
    if checksum is None:
        columns.append(_row_checksums(queries))
    parts, work = ranks.start_all_gather(torch.cat(columns, -1))
    work.wait()
    width = out.shape[-1]
    lses = parts[..., width]
    if checksum is None:  # A NaN in any lse of a row makes the whole merged row NaN.
        lses = lses.where(parts[..., -1] == parts[0, ..., -1], torch.nan)
    out, lse = merge(parts[..., :width], lses)
    out = out.to(queries.dtype)
    return publish(q, (out, lse) if return_lse else (out,))


def _host_checksum(q: torch.Tensor) -> int | None:
    """Returns a checksum of q's bytes, or None if reading them would wait for a GPU."""
    return zlib.crc32(np.from_dlpack(as_bytes(q.contiguous())).data) if q.is_cpu else None


def _row_checksums(q: torch.Tensor) -> torch.Tensor:
    """Returns a float32 checksum of each row's bits, shaped [..., 1] and computed on q's device."""
    words = q.clone(memory_format=torch.contiguous_format).view(torch.int16)
    weights = torch.arange(1, words.shape[-1] + 1, device=q.device)
    return ((words * weights).sum(-1, keepdim=True) % _PRIME).float()
