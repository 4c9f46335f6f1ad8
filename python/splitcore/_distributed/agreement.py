"""The check that opens every collective call, so that either all ranks go on or all raise."""

import hashlib
import itertools

import torch
import torch.distributed as dist

from splitcore._distributed.ranks import Ranks
from splitcore._tensor_checks import refuse_tracing

Lengths = tuple[int, ...]
# What a rank sends to explain a failure: its error's type and text, if it has one, and its facts.
_Report = tuple[tuple[type[Exception], str] | None, dict[str, str]]

_call_numbers = itertools.count(1)


class Agreement:
    """Checks that no rank's arguments are bad, and that all ranks agree on the call.

    Inside the `with` block, each rank checks its own arguments and calls `state` with its "facts":
    the shapes, dtypes and options that must match. Leaving the block starts an all-gather, and
    `wait` finishes it. A rank whose block raised takes part too, so that the others do not hang.

    The message is always four integers: a digest of the facts (or -1 after an error), the query
    count, the key count and how many collective calls the rank has made. Its size is fixed because
    gloo aborts the process when the ranks' sizes differ. The facts themselves are sent only after a
    failure, to word the error.
    """

    def __init__(self, ranks: Ranks, function: str) -> None:
        # Under a tracer this rank raises alone, because a message to the others would be traced.
        refuse_tracing(function)
        self.ranks, self.function = ranks, function
        # After `wait`, this is rank 0's number on every rank, and so identifies the call.
        self.number = next(_call_numbers)
        self._facts: dict[str, str] = {"the function called": function}
        self._lengths = (0, 0)
        self._error: Exception | None = None

    def state(self, facts: dict[str, object], queries: int = 0, keys: int = 0) -> None:
        """Records facts that must match on every rank, and this rank's lengths, which need not."""
        self._facts.update({name: str(value) for name, value in facts.items()})
        self._lengths = (queries, keys)

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if not isinstance(error, Exception | None):
            return
        self._error = error
        digest = hashlib.blake2b(repr(self._facts).encode(), digest_size=7).digest()
        message = [-1 if error else int.from_bytes(digest, "little"), *self._lengths, self.number]
        self._messages, self._work = self.ranks.start_all_gather(
            torch.tensor(message, device=self.ranks.control_device())
        )
        if error:
            self.wait()

    def wait(self) -> tuple[Lengths, Lengths]:
        """Returns every rank's query count and every rank's key count, or raises on a failure."""
        self._work.wait()
        digests, queries, keys, numbers = self._messages.T.tolist()
        self.number = numbers[0]
        if -1 in digests or len(set(digests)) > 1:
            raise self._explain()
        return tuple(queries), tuple(keys)

    def _explain(self) -> Exception:
        """Gathers all ranks' errors and facts, and returns the error for this rank to raise."""
        ranks, error = self.ranks, self._error
        kind = next((k for k in (ValueError, TypeError) if isinstance(error, k)), RuntimeError)
        own = ((kind, str(error)) if error else None, self._facts)
        reports: list[_Report] = [(None, {})] * ranks.count
        dist.all_gather_object(reports, own, ranks.group)
        if error:
            return error
        for rank, (failure, _) in enumerate(reports):
            if failure:
                their_kind, text = failure
                return their_kind(f"on {ranks.name(rank)}, {text}")
        first = reports[0][1]
        name, rank, other = next(
            (name, rank, facts[name])
            for name in first
            for rank, (_, facts) in enumerate(reports)
            if facts[name] != first[name]
        )
        return ValueError(
            f"{name} is {first[name]} on {ranks.name(0)} and {other} on {ranks.name(rank)}; "
            "expected the same on every rank"
        )
