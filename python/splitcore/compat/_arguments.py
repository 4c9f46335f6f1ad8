"""Argument checks that the Ascend and flash-attn stand-ins have in common."""

from itertools import pairwise


def require_with(name: str, value: object, **needed: object) -> None:
    """Raises if the argument `name` was given and one of the `needed` arguments was not."""
    for other, given in needed.items():
        if value is not None and given is None:
            raise ValueError(f"{other} is missing; expected it with {name}")


def given_together(**arguments: object) -> bool:
    """Returns True if all the arguments were given and False if none was. Otherwise raises."""
    for name, value in arguments.items():
        require_with(name, value, **arguments)
    return any(value is not None for value in arguments.values())


def lengths_between(name: str, totals: list[int]) -> list[int]:
    """Returns the difference between each running total and the next. Raises if one is negative."""
    for start, end in pairwise(totals):
        if end < start:
            raise ValueError(f"{name} falls from {start} to {end}; expected running totals")
    return [end - start for start, end in pairwise(totals)]
