"""The one exception for bad input, and helpers that word it."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

__all__ = ["InputError", "SweepWarning"]


class InputError(ValueError):
    """Something that the user gave is wrong. The message names the cause."""


class SweepWarning(UserWarning):
    """The sweep runs, but there is something that its user should know."""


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


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turn a failure in code that the user wrote into one message, with the line that raised it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        libraries = (str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")))
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if not f.filename.startswith((*libraries, "<"))]
        place = f" at {Path(theirs[-1].filename).name}, line {theirs[-1].lineno}" if theirs else ""
        cause = (str(error).strip().splitlines() or [""])[0]
        raise InputError(f"{what} failed{place}: {type(error).__name__}: {cause}") from error
