"""Reading one sidecar file in bounded memory. A file that is invalid or exceeds a limit raises ValueError."""

import json
from typing import Any, NamedTuple

import charset_normalizer

from pipeline.storage import files

_MAX_TEXT_BYTES = 16 << 20
_MAX_JSON_BYTES = 64 << 20
_MAX_JSON_VALUE_COUNT = 4_000_000  # a parsed value takes up to 200 bytes
# Without this restriction, the detector often prefers a rare encoding, such as johab for Spanish.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ENCODINGS += ["cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "cp950"]


class DecodedText(NamedTuple):
    text: str
    detected_encoding: str | None = None  # None for UTF-8, UTF-16 and UTF-32


def _read_bytes(location: str, max_size: int) -> bytes:
    with files.translate_storage_errors(location), files.open_file(location) as file:
        if (size := file.size()) > max_size:
            raise ValueError(f"{size:,} bytes, above the limit of {max_size >> 20} MiB")
        return file.read()


def decode_text(content: bytes) -> DecodedText:
    match = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise ValueError("not text in any known encoding")
    return DecodedText(str(match), None if match.encoding.startswith(("utf", "ascii")) else match.encoding)


def read_text(location: str) -> DecodedText:
    return decode_text(_read_bytes(location, _MAX_TEXT_BYTES))


def read_json(location: str) -> Any:
    content = _read_bytes(location, _MAX_JSON_BYTES)
    if sum(map(content.count, (b",", b"[", b"{", b":"))) > _MAX_JSON_VALUE_COUNT:
        raise ValueError(f"above the limit of {_MAX_JSON_VALUE_COUNT:,} JSON values")
    try:
        return json.loads(content)
    except RecursionError:
        raise ValueError("JSON nested too deeply") from None
    except UnicodeDecodeError:
        raise ValueError("not UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON at line {error.lineno}") from None
