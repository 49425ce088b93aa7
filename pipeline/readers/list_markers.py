"""The class indices and bullets in a plain list of names."""

import re

_BULLET = re.compile(r"[-*•]\s+(?P<name>.+)")
_LEADING_INDEX = re.compile(
    r"[a-z]?(?P<index>\d{1,9})(?:(?P<punctuation>\s*[):,;|\t]|\.(?!\d)|\s+-\s)\s*|\s+)(?P<name>.+)"
)
_TRAILING_INDEX = re.compile(r"(?P<name>.+?)(?:(?P<punctuation>[:,;|\t])\s*|\s+)(?P<index>\d{1,9})")
_MIN_UNORDERED_COUNT = 5  # of lines, from which distinct leading numbers are indices even if they have gaps


def _are_indices(matches: list[re.Match[str]], line_count: int) -> bool:
    """Return whether the numbers index the list, and are not part of names such as `4 wheeler` and `8 ball`."""
    indices = sorted(int(match["index"]) for match in matches)
    if (
        len(set(indices)) < max(len(indices), 2)
        or len({match["name"].casefold() for match in matches}) <= len(matches) / 2
    ):
        return False
    if indices[0] <= 1 and indices[-1] - indices[0] == len(indices) - 1:
        return True
    is_long_list = len(matches) >= _MIN_UNORDERED_COUNT and matches[0].re is _LEADING_INDEX
    return len(matches) == line_count and (is_long_list or all(match["punctuation"] for match in matches))


def strip_list_markers(lines: list[str]) -> list[str]:
    """Return `lines` without the index or the bullet that most of them have."""
    for pattern in (_BULLET, _LEADING_INDEX, _TRAILING_INDEX):
        matches = list(map(pattern.fullmatch, lines))
        marked = [match for match in matches if match]
        if len(marked) > len(lines) / 2 and (pattern is _BULLET or _are_indices(marked, len(lines))):
            return [match["name"] if match else line for match, line in zip(matches, lines, strict=True)]
    return lines
