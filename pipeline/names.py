"""Concept names: their normalization, and how they differ from overrides among a command's arguments."""

import functools
import re
import unicodedata


@functools.lru_cache(2**16)  # a request of the review app indexes all concepts by name several times
def normalize_name(name: str) -> str:
    """Return the form in which names are compared, which ignores case, spacing and Unicode variants."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("’", "'").split())


def is_override(argument: str) -> bool:
    """Return whether an argument has the form KEY=VALUE, and so is not a name."""
    return re.match(r"[a-z_0-9.]+=", argument) is not None
