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
    """Puts each sequence's new tokens in the cache, at the positions from its entry in `starts`.

    Tokens are converted to the cache's dtype or format. Scales that belong to one token are chosen
    and stored too; others are used as they are. A refused call leaves the cache untouched.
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
    """`write_kv`. With `last_write_wins`, several tokens may go to one slot, and the last stays."""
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
