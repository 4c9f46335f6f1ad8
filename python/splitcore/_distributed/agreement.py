"""The check that opens every collective call: all ranks go on, or all of them raise."""

import hashlib

import torch
import torch.distributed as dist

from splitcore._distributed.ranks import Ranks
from splitcore._tensor_checks import refuse_tracing

Lengths = tuple[int, ...]
# A rank's error, if it has one, and its facts.
_Report = tuple[tuple[type[Exception], str] | None, dict[str, str]]


class Agreement:
    """Each rank checks its own arguments inside the `with` block, and states its facts there.

    Leaving the block sends a message whose size no argument changes, since gloo aborts the process
    when sizes differ. The facts themselves travel only to word an error.
    """

    def __init__(self, ranks: Ranks, function: str) -> None:
        # This rank raises alone, because a message to the others would be traced too.
        refuse_tracing(function)
        self._ranks = ranks
        self._facts: dict[str, str] = {"the function called": function}
        self._lengths = (0, 0)
        self._error: Exception | None = None

    def state(self, facts: dict[str, object], queries: int = 0, keys: int = 0) -> None:
        """The facts must be the same on every rank; the lengths of the shares need not."""
        self._facts.update({name: str(value) for name, value in facts.items()})
        self._lengths = (queries, keys)

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if not isinstance(error, Exception | None):
            return
        self._error = error
        digest = hashlib.blake2b(repr(self._facts).encode(), digest_size=7).digest()
        message = [-1 if error else int.from_bytes(digest, "little"), *self._lengths]
        self._messages, self._work = self._ranks.start_all_gather(
            torch.tensor(message, device=self._ranks.control_device())
        )
        if error:
            self.wait()

    def wait(self) -> tuple[Lengths, Lengths]:
        """Every rank's count of queries, and of keys."""
        self._work.wait()
        digests, queries, keys = self._messages.T.tolist()
        if -1 in digests or len(set(digests)) > 1:
            raise self._explain()
        return tuple(queries), tuple(keys)

    def _explain(self) -> Exception:
        ranks, error = self._ranks, self._error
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
