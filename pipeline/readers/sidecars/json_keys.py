"""Selecting the keys of a JSON sidecar for webly's fields, by the rules for a table's headers."""

import functools
import itertools
import re
from collections import deque
from typing import Any

from pipeline.readers.metadata import MAX_TEXT_LENGTH, TEXT_FIELDS
from pipeline.readers.tables import headers
from pipeline.readers.tables.headers import ColumnMap
from pipeline.readers.tables.text_files import remove_surrogates

_FIELDS = (*TEXT_FIELDS, "uploader", "source_video", "language", "url", "split", "start", "end", "youtube_id")
_VIDEO2DATASET_PREFIX = re.compile(r"^yt_meta_dict\.(info\.)?")
_MAX_DEPTH = 6
_MAX_KEY_COUNT = 2000
_MAX_TEXT_KEY_COUNT = 100  # of one field
_MAX_KEY_LENGTH = 80
_MAX_LIST_LENGTH = 10_000
_MAX_REPORTED_KEY_COUNT = 100
_TIME_KEY = re.compile(r"(?i)start|begin|onset|(?<![a-z])(end|stop)|offset")
_URL = re.compile(r"https?://\S+")
_WORD = re.compile(r"[^\W\d_]+")


def _flatten_object(document: dict[str, Any]) -> dict[str, Any]:
    """Return the non-empty values by dotted key, outermost first. Lists are values."""
    values: dict[str, Any] = {}
    pending = deque([("", document, 1)])
    while pending and len(values) < _MAX_KEY_COUNT:
        prefix, node, depth = pending.popleft()
        for name, value in itertools.islice(node.items(), _MAX_KEY_COUNT):
            key = prefix + remove_surrogates(name[:_MAX_KEY_LENGTH])
            if isinstance(value, dict) and depth < _MAX_DEPTH and len(pending) < _MAX_KEY_COUNT:
                pending.append((_VIDEO2DATASET_PREFIX.sub("", f"{key}."), value, depth + 1))
            elif value or value == 0:
                values[key] = value
    return values


def _unwrap_document(document: Any) -> dict[str, Any]:
    """Return the object that describes the video. Raises ValueError if there is none."""
    if isinstance(document, list) and document and isinstance(document[0], dict):
        if "start" in document[0]:
            return {"transcript": document}
        document = document[0] if len(document) == 1 else None
    if not isinstance(document, dict):
        raise ValueError("not a JSON object")
    if isinstance(youtube := document.get("yt_meta_dict"), dict) and isinstance(youtube.get("info"), dict):
        return document | youtube["info"] | {"yt_meta_dict": youtube | {"info": None}}
    return document


def _format_scalar(value: Any) -> str:
    if isinstance(value, dict):  # a list item such as {"id": 7, "name": "surfing"}
        value = value.get("name") or value.get("text") or value.get("title")
    is_scalar = isinstance(value, str | int | float) and not isinstance(value, bool)
    return remove_surrogates(str(value)[:MAX_TEXT_LENGTH]) if is_scalar else ""


def _format_value(value: Any) -> str:
    """Return a scalar as text, and a list's scalars joined by `|`. Deeper values give no text."""
    if isinstance(value, list):
        return "|".join(filter(None, map(_format_scalar, value[:_MAX_LIST_LENGTH])))[:MAX_TEXT_LENGTH]
    return "" if isinstance(value, dict) else _format_scalar(value)


@functools.lru_cache(1 << 14)
def _match_field(key: str) -> str | None:
    return next((field for field in _FIELDS if headers.find_named_columns([key], field)), None)


def _is_prose(text: str) -> bool:
    text = text[:200]
    words = _WORD.findall(text)
    has_several_words = (len(words) > 1 and bool(re.search(r"[ |]", text))) or not text.isascii()
    return has_several_words and sum(map(len, words)) > 0.6 * len(text)


class SidecarKeys:
    """The values of a JSON sidecar. `used` records the field for which each key was read."""

    def __init__(self, document: Any, column_map: ColumnMap) -> None:
        self.values = _flatten_object(_unwrap_document(document))
        self.used: dict[str, str] = {}
        self._mapped_keys: dict[str, list[str]] = {}
        for field, names in column_map.items():
            keys = list(self.values)
            key_map = {field: [_VIDEO2DATASET_PREFIX.sub("", name) for name in names]}
            if (indices := headers.find_mapped_columns(keys, field, key_map)) is not None:
                self._mapped_keys[field] = [keys[index] for index in indices]
        reserved_keys = {key for keys in self._mapped_keys.values() for key in keys}
        self._named_keys: dict[str | None, list[str]] = {}
        for key in self.values:
            if key not in reserved_keys:
                self._named_keys.setdefault(self._get_named_field(key), []).append(key)

    def _get_named_field(self, key: str) -> str | None:
        """Return the field that `key` is named like. A number, such as yt-dlp's `asr`, or a URL is not text."""
        field = _match_field(key)
        value = self.values[key]
        is_text = isinstance(value, list) or (isinstance(value, str) and not _URL.fullmatch(value))
        return field if is_text or field not in TEXT_FIELDS or key == field else None

    def is_mapped(self, field: str) -> bool:
        return field in self._mapped_keys

    def list_named_keys(self, field: str) -> list[str]:
        """Return the keys whose names suggest `field`, in order of precedence."""
        keys = self._named_keys.get(field, [])
        return [keys[index] for index in headers.find_named_columns(keys, field)]

    def select_keys(self, field: str, default_keys: list[str] | None = None) -> list[str]:
        """Return the keys that `columns` maps to `field`; else `default_keys`; else those that are named like it."""
        if field in self._mapped_keys:
            return self._mapped_keys[field]
        keys = self.list_named_keys(field) if default_keys is None else default_keys
        return [key for key in keys if key in self.values]

    def get_text(self, key: str) -> str:
        return _format_value(self.values.get(key))

    def read_texts(self, field: str, keys: list[str]) -> list[str]:
        """Return the distinct texts of `keys`, and record their use for `field`."""
        texts: dict[str, str] = {}
        for key in keys[:_MAX_TEXT_KEY_COUNT]:
            if key not in self.used and (text := self.get_text(key)).strip():
                self.used[key] = field
                texts.setdefault(text.strip(), text)
        return list(texts.values())

    def read_first_text(self, field: str, keys: list[str]) -> str | None:
        """Return the text of the first of `keys` that has any, and record its use for `field`."""
        for key in keys:
            if (text := self.get_text(key)).strip():
                self.used.setdefault(key, field)
                return text
        return None

    def _guess_content(self, key: str) -> str | None:
        """Return what an unused key holds, if that could change the result."""
        if key.startswith("_"):  # the writer's internal state
            return None
        field = self._get_named_field(key)
        value = self.values[key]
        if field in ("uploader", "source_video", "split"):
            superseding_fields = {field, "url"} if field == "source_video" else {field}
            return field if superseding_fields.isdisjoint(self.used.values()) else None
        item_keys = list(value[0])[:50] if isinstance(value, list) and isinstance(value[0], dict) else []
        if any(map(_TIME_KEY.search, [key, *item_keys])) or field in ("start", "end"):
            return "times"
        if field in TEXT_FIELDS or _is_prose(_format_value(value[:20] if isinstance(value, list) else value)):
            return "text"
        is_person = any(_match_field(name) == "uploader" for name in re.split(r"[._]", key)[-2:])
        return "uploader" if is_person and "uploader" not in self.used.values() else None

    def list_ignored_keys(self) -> dict[str, str]:
        """Return the unused keys, each with what it holds if that could change the result, or else with ""."""
        significant = {}
        others = {}
        used_roots = {key.partition(".")[0] for key in self.used}
        for key in self.values:
            if key in self.used:
                continue
            root = key.partition(".")[0]
            if content := self._guess_content(key):
                significant[key] = content
            else:
                others[key if root in used_roots else root] = ""
        return dict(itertools.islice((significant | others | significant).items(), _MAX_REPORTED_KEY_COUNT))
