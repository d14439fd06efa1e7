"""The one exception for bad input, and helpers that word it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

__all__ = ["InputError"]


class InputError(ValueError):
    """Something that the user gave is wrong. The message names the cause."""


class Unavailable(InputError):
    """An exact answer, bound or prediction does not exist or is too large. The message says why."""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `choices`, or else all of them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(str(word), known, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"The choices are: {', '.join(known)}." if known else "It takes none."


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place`, a file or a section, in front of any input error raised inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__
