"""Expands brace patterns, such as `{000..999}.tar`, if the result fits in memory."""

import re

from braceexpand import braceexpand

from pipeline.base.limits import DOCUMENT_BYTES, PATTERN_URLS

_RANGE = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.-?\d+)?")


def expanded(pattern: str, what: str) -> list[str]:
    """Returns the pattern's expansions. Raises ValueError if its braces are unbalanced.

    `what` starts the error message if a limit is exceeded.
    """
    count = _count(pattern)
    PATTERN_URLS.check(count, what)
    DOCUMENT_BYTES.check(count * _longest(pattern), f"{what}, in bytes")
    try:
        return list(braceexpand(pattern, escape=False))
    except RecursionError:
        raise ValueError("braces nested too deeply") from None


def _longest(pattern: str) -> int:
    """Estimates the length of one expansion, taking the longest choice in each pair of braces."""
    return len(re.sub(r"\{([^{}]*)\}", lambda group: max(group[1].split(","), key=len), pattern))


def _count(pattern: str) -> int:
    """Counts the expansions without making them."""
    # For each open brace, the number of expansions of its finished choices and of its current one.
    finished, current = [0], [1]
    for part in re.findall(r"\{[^{},]*\}|[{},]", pattern):
        if part == "{":
            finished.append(0)
            current.append(1)
        elif part == "}":
            if len(current) == 1:
                raise ValueError("unbalanced braces")
            choices = finished.pop() + current.pop()
            current[-1] *= choices
        elif part != ",":
            current[-1] *= _length_of_range(part[1:-1])
        elif len(current) > 1:
            finished[-1] += current[-1]
            current[-1] = 1
        current[-1] = min(current[-1], 10**18)
    if len(current) > 1:
        raise ValueError("unbalanced braces")
    return current[0]


def _length_of_range(text: str) -> int:
    numbers = _RANGE.fullmatch(text)
    if numbers:
        first, last, step = map(int, numbers.groups("1"))
        return abs(last - first) // max(step, 1) + 1
    letters = _LETTERS.fullmatch(text)
    return abs(ord(letters[2]) - ord(letters[1])) + 1 if letters else 1
