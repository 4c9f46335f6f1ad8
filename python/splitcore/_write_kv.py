from splitcore import _native
from splitcore._arrays import Array, borrow, borrow_page_table
from splitcore._call import Lengths
from splitcore._graphs import outside_graphs
from splitcore._numbers import integers
from splitcore._quantized import Layout, Quantized, borrow_operand


@outside_graphs
def write_kv(
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    k: Array,
    v: Array,
    starts: Lengths,
    lens: Lengths | None = None,
    page_table: Array | None = None,
    layout: Layout = "bhsd",
) -> None:
    """Writes each sequence's new keys and values into a KV cache on the CPU.

    The tokens are converted to the cache's dtype or format. If the cache has scales for each token,
    they are computed and stored too. Scales per tensor, head or channel are used as they are. A
    refused call leaves the cache untouched.

    Args:
        k_cache, v_cache: arrays or `Quantized`, with four axes in the order of `layout`. With
            "thd" they are [batch or pages, slots, heads, head_dim].
        k, v: the new tokens, in `layout`, with the caches' heads and head dimensions.
        starts: for each sequence, the position in the cache of its first new token.
        lens: the number of new tokens in each sequence: by default, all of k's. "thd" needs it.
        page_table: [batch, pages], the ids of each sequence's pages. The caches are then pools of
            pages.
        layout: the axis order, as in `attention`.
    """
    write_tokens(k_cache, v_cache, k, v, starts, lens, page_table, layout, last_write_wins=False)


def write_tokens(
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    k: Array,
    v: Array,
    starts: Lengths,
    lens: Lengths | None,
    page_table: Array | None,
    layout: Layout,
    last_write_wins: bool,
) -> None:
    """Implements `write_kv`, with one more option for the flash-attn adapter.

    With `last_write_wins`, several tokens may go to one slot, and the last of them stays there.
    """
    _native.write_kv(
        k=borrow(k, "k"),
        v=borrow(v, "v"),
        starts=integers(starts, "starts"),
        lens=None if lens is None else integers(lens, "lens"),
        page_table=None if page_table is None else borrow_page_table(page_table, None),
        layout=layout,
        k_cache=borrow_operand(k_cache, "k_cache", written=True),
        v_cache=borrow_operand(v_cache, "v_cache", written=True),
        last_write_wins=last_write_wins,
    )
