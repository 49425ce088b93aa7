"""Splitting a word of a title that joins several, as `ArcheryFastShooting` and `archery2019` do."""

import itertools
import re
from collections.abc import Callable, Iterator

# No boundary depends on the case of a token's first letter, which the tokenizer ignores.
_BOUNDARY = re.compile(
    r"(?<=[^\W\d_][^\W\d_A-Z])(?=[A-Z])"  # archery|Fast, but not i|Phone
    r"|(?<=[^\W_][A-Z0-9])(?=[A-Z](?:[a-rt-z]|s[a-z]))"  # BMX|Race, but not DV|Ds
    r"|(?<=[^\W\d_]{3})(?=[0-9])|(?<=[0-9])(?=[^\W\d_]{4})"  # archery|2019 and 2019|archery, but not mp|3 or 1080|p
)
_CAPITAL_OR_DIGIT = re.compile(r"[A-Z0-9]")
_RUN = re.compile(r"([^\W_]+[+#]*)")
_MIN_MEAN_PART_LENGTH = 2.5  # a random id has shorter parts
_MAX_NAME_PARTS = 3
_MAX_PARTS = 20
_NAME_PREFIXES = frozenset({"mc", "mac", "de", "di", "du", "la", "le", "fitz"})
# Names of brands and titles that are written in camel case, and are not about the words that they contain.
_NAMES = frozenset(
    """
    youtube youtuber whatsapp tiktok snapchat facebook facetime soundcloud dailymotion linkedin paypal wordpress github
    javascript typescript powerpoint powershell photoshop quicktime quickbooks dropbox onedrive onenote oneplus airpods
    airdrop airplay applecare carplay garageband homepod homekit thinkpad blackberry sandisk firefox firewire bluetooth
    playstation gameboy gamecube gamestop gamespot dualshock dualsense starcraft warcraft minecraft runescape bioshock
    littlebigplanet maplestory farmville simcity spongebob squarepants dreamworks buzzfeed wrestlemania smackdown
    summerslam sportscenter gopro spacex fedex mastercard doordash kitchenaid crossfit covergirl newsweek onerepublic
    """.split()  # noqa: SIM905
)


def may_join_words(token: str) -> bool:
    """Return whether `token` has a boundary between words. Most are ruled out without the slow search for one."""
    if token.isalpha() and (token[1:].islower() or token.isupper()):
        return False
    return bool(_CAPITAL_OR_DIGIT.search(token, 1) or token[0].isdigit()) and bool(_BOUNDARY.search(token))


def _split_parts(run: str) -> list[str]:
    parts = _BOUNDARY.split(run)
    return parts if len(parts) <= min(len(run) / _MIN_MEAN_PART_LENGTH, _MAX_PARTS) else [run]


def _merge_names(parts: list[str], is_known: Callable[[str], bool]) -> Iterator[str]:
    """Yield `parts`, with the longest sequences that form a name joined again."""
    start = 0
    while start < len(parts):
        count = 2 if parts[start].lower() in _NAME_PREFIXES else 1
        for length in range(2, min(_MAX_NAME_PARTS, len(parts) - start) + 1):
            name = "".join(parts[start : start + length])
            if name.lower() in _NAMES or name.lower().removesuffix("s") in _NAMES or is_known(name):
                count = length
        yield "".join(parts[start : start + count])
        start += count


def split_joined_words(token: str, is_known: Callable[[str], bool]) -> str:
    """Return `token` with spaces between the words that it joins. A word for which `is_known` holds stays whole."""

    def split_run(match: re.Match[str]) -> str:
        parts = _split_parts(match[0])
        return match[0] if len(parts) == 1 or is_known(match[0]) else " ".join(_merge_names(parts, is_known))

    return _RUN.sub(split_run, token)


def list_joined_words(token: str) -> Iterator[str]:
    """Yield every word that `split_joined_words` may separate from `token`."""
    for run in _RUN.findall(token):
        parts = _split_parts(run)
        for start, length in itertools.product(range(len(parts)), range(1, _MAX_NAME_PARTS + 1)):
            if start + length <= len(parts) and length < len(parts):
                yield "".join(parts[start : start + length])
