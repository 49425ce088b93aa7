"""The errors that are reported without a traceback, and helpers that format their messages."""

import difflib
import errno
import itertools
import os
import re
from collections.abc import Iterable, Sized
from typing import Any

VERBOSE_ENV_VAR = "WEBLY_VERBOSE"  # if set, tracebacks and Ray's logs are shown
_NO_PERMISSION = "Permission to access {path} is denied. Change its permissions, or those of its directory."
_NO_SPACE = "There is no space to write {path}. Free some on its disk, or raise the quota."
_MESSAGES_BY_ERRNO = {
    errno.ENOENT: "{path} does not exist. Restore it, or correct its path.",
    errno.EISDIR: "{path} is a directory. Replace it with the file, or correct its path.",
    errno.EROFS: "{path} is on a read-only file system. Choose a writable location.",
    **dict.fromkeys((errno.EACCES, errno.EPERM), _NO_PERMISSION),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _NO_SPACE),
}


class WeblyError(Exception):
    """The run could not finish. The exit status is 1."""


class InputError(WeblyError):
    """The user's input is invalid. The exit status is 2."""


class FailureRateError(WeblyError):
    """More videos failed than `max_failure_rate` allows. `result` is what `run` would have returned."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result or {}


def format_error(error: BaseException) -> str:
    """Return the message of `error`. For a failed system call, it is a sentence without the error number."""
    if not isinstance(error, OSError) or not error.errno or not error.strerror:
        return str(error)
    quoted_path = re.search(r"'(.+)'\. Detail: \[errno", error.strerror)  # as pyarrow names the file
    path = error.filename2 or error.filename or (quoted_path and quoted_path[1])
    if not path:
        return f"{error.strerror.rstrip('.')}."
    template = _MESSAGES_BY_ERRNO.get(error.errno, "{path} cannot be accessed: {reason}.")
    return template.format(path=path, reason=os.strerror(error.errno))


def format_suggestion(word: str, known_words: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest of `known_words`, or "" if none is close to `word`."""
    spellings = {name.casefold(): name for name in known_words}
    matches = difflib.get_close_matches(word.casefold(), spellings, n=1)
    return f" Did you mean '{spellings[matches[0]]}'?" if matches else ""


def format_truncated_list(items: Iterable[object], max_count: int = 5, quote: str = "'") -> str:
    """Return the first `max_count` items and the number of others, as in `'a', 'b' and 3 more`."""
    sized_items = items if isinstance(items, Sized) else list(items)
    text = ", ".join(f"{quote}{item}{quote}" for item in itertools.islice(sized_items, max_count))
    return f"{text} and {len(sized_items) - max_count:,} more" if len(sized_items) > max_count else text


def format_count(count: int, text: str) -> str:
    """Return `count` followed by `text`, with the singular or plural of forms such as `video[s]` and `[is|are]`."""
    inflected = re.sub(r"\[(?:([\w ']*)\|)?([\w ']*)\]", lambda forms: forms[1 if count == 1 else 2] or "", text)
    return f"{count:,} {inflected}"
