"""A mask over whole sequences, and its restriction to a range of queries and a range of keys."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from splitcore import _native
from splitcore._mask import Mask, borrow_mask


def hull(spans: Iterable[range]) -> range:
    """Returns the shortest range that covers all of the ranges that are not empty."""
    filled = [span for span in spans if span]
    if not filled:
        return range(0)
    return range(min(span.start for span in filled), max(span.stop for span in filled))


@dataclass(frozen=True)
class Band:
    """The keys that a mask's window and prefix leave visible, in a batch of equal-length sequences.

    Bands made from equal arguments compare and hash as equal, so a band can be a cache key.
    """

    _key: tuple[object, ...]
    _bands: _native.Bands = field(compare=False)

    @classmethod
    def of(cls, mask: Mask, batch: int, queries: int, keys: int) -> "Band":
        key = mask.left, mask.right, mask.align, mask.offset, mask.prefix, batch, queries, keys
        return cls(key, _native.Bands(borrow_mask(mask), batch, queries, keys))

    def seen(self, queries: range, keys: range) -> range:
        """Returns the shortest range within `keys` that holds every key visible to `queries`.

        A key is visible if any of the queries sees it, in any sequence of the batch.
        """
        return range(*self._bands.visible((queries.start, queries.stop), (keys.start, keys.stop)))

    def block_mask(self, queries: range, keys: range) -> Mask:
        """Returns the equivalent mask for a call on only these queries and keys."""
        left, right, prefix = self._bands.block_mask(queries.start, keys.start)
        return Mask(left, right, align="top_left", prefix=prefix)
