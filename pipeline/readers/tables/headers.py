"""The rules that map a table's headers to webly's fields by name."""

import functools
import re
from collections.abc import Mapping, Sequence

from pipeline.errors import InputError

type ColumnMap = Mapping[str, Sequence[str]]  # from a field to its headers; an empty list disables the field

WILDCARD = "*"  # as a field, requests all remaining columns, whose names then have it as a prefix

# Names that identify a field regardless of the column's cells, in order of precedence.
_ALIASES = {
    "id": ("videoid", "video", "displayid", "filename", "file"),
    "concept": ("conceptname", "name", "labelname", "label", "class", "category", "concepts"),
    "title": ("videotitle",),
    "tags": ("keywords",),
    "uploader": ("channelid", "uploaderid", "channel"),
    "language": ("lang",),
    "url": ("webpageurl", "videourl", "link"),
    "confidence": ("score",),
    "index": ("labelid",),
    "synonyms": ("synonym", "aliases"),
    "exclude": ("exclusions", "exclusion", "excludes"),
}

# Any other header is a sequence of qualifiers, a noun and suffixes, in lower case and without separators.
_VIDEO = "(?:video|vid|clip|segment|movie|media|file|youtube|yt|item|post|sample)"
_QUALIFIER = f"(?:{_VIDEO}|snippet|metadata|meta|info|data|default)*"
_IDENTIFIER = "(?:id|uid|uuid|key|name|path|file)"
_PERSON = "(?:uploader|channel|author|creator|owner|user|account|publisher|(?:uploaded|posted|created|published)by)"
_PERSON_DETAIL = "(?:meta|user|unique|screen|nick|display|sec|ns)*"
_ORIGIN = "(?:source|src|original|orig|origin|parent|full|raw)"
_TIME_PREFIX = f"(?:{_VIDEO}|t|ts|time|timestamp|seg|event|action|moment)*"
_TIME_SUFFIX = "(?:time|timestamp|ts|t|at)?(?:in)?(?:s|secs?|seconds?|ms|msecs?|millis|milliseconds)?"
_NUMBER = r"s?\d*"
_CAPTION = f"{_QUALIFIER}(?:caption|text|sentence|content){_NUMBER}"
_PATTERNS = {
    "id": (f"{_VIDEO}+{_IDENTIFIER}*", "(?:rel|relative|local|full)?(?:file)?path|fname|key|uid|uuid|identifier"),
    "concept": ("(?:concept|label|class|classe|category|categorie|display)s?(?:name|title|text)s?|labels|classes",),
    "title": (f"{_QUALIFIER}(?:full)?(?:title|headline)(?:text)?", _CAPTION),
    "description": (f"{_QUALIFIER}(?:description|desc|summary)(?:text)?{_NUMBER}",),
    "tags": (f"{_QUALIFIER}(?:tag|keyword|hashtag)(?:list)?{_NUMBER}",),
    "transcript": (f"{_QUALIFIER}(?:transcript|transcription|subtitle|speech|asr)s?(?:text)?",),
    "ocr": (f"{_QUALIFIER}ocr(?:text)?",),
    "uploader": (
        f"{_QUALIFIER}{_PERSON}+{_PERSON_DETAIL}u?id",
        f"{_QUALIFIER}{_PERSON}+{_PERSON_DETAIL}(?:name|title|handle|url|link|slug|key)?",
        "(?:screen|nick)name|handle",
    ),
    "source_video": (f"{_VIDEO}*{_ORIGIN}(?:{_VIDEO}|{_IDENTIFIER}|url)*",),
    "language": (f"{_QUALIFIER}(?:audio)?lang(?:uage)?(?:code)?",),
    "url": (f"(?:{_VIDEO}|web|page|content|watch)*(?:url|uri|link|permalink)",),
    "split": ("(?:data|dataset)?(?:split|subset|partition|set)(?:name)?",),
    "start": (f"{_TIME_PREFIX}(?:start|begin|onset|from){_TIME_SUFFIX}",),
    "end": (f"{_TIME_PREFIX}(?:end|stop|finish|to){_TIME_SUFFIX}", f"{_TIME_PREFIX}offset{_TIME_SUFFIX}"),
    "duration": (f"(?:seg|segment|event|action|moment)?duration{_TIME_SUFFIX}",),
    "confidence": ("(?:label)?(?:conf|confidence|prob|probability)(?:score)?",),
    "youtube_id": ("(?:youtube|yt)(?:video)?id",),
}
_MAX_NAME_CHARACTERS = 40  # of a header that is matched against the patterns


def normalize_header(header: str) -> str:
    """Return `header` in lower case and without separators: `videoID` and `Video-Id` both give `videoid`."""
    return re.sub(r"[\W_]+", "", header.casefold())


def to_snake_case(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip("\ufeff #").strip().casefold())


def is_exact_name(header: str, field: str) -> bool:
    """Return whether `header` is the name of `field` or one of its aliases."""
    return normalize_header(header) in (normalize_header(field), *_ALIASES.get(field, ()))


def is_caption(header: str) -> bool:
    """Return whether `header` names free text, which may be a title or a description."""
    return bool(re.fullmatch(_CAPTION, normalize_header(header)[:_MAX_NAME_CHARACTERS]))


def is_in_milliseconds(header: str) -> bool:
    return normalize_header(header).endswith(("ms", "msec", "msecs", "millis", "milliseconds"))


@functools.lru_cache(1 << 14)
def _rank_header(header: str, field: str) -> int | None:
    """Return the precedence of `header` as a name for `field`, where 0 is the highest, or None if it is not one."""
    name = normalize_header(header)
    exact_names = (normalize_header(field), *_ALIASES.get(field, ()))
    if name in exact_names:
        return exact_names.index(name)
    patterns = _PATTERNS.get(field, ()) if len(name) <= _MAX_NAME_CHARACTERS else ()
    return next((rank for rank, pattern in enumerate(patterns, len(exact_names)) if re.fullmatch(pattern, name)), None)


def find_named_columns(header: Sequence[str], field: str) -> list[int]:
    """Return the indices of the columns whose names suggest `field`, in order of precedence."""
    ranks = {index: rank for index, name in enumerate(header) if (rank := _rank_header(name, field)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def find_mapped_columns(header: Sequence[str], field: str, column_map: ColumnMap) -> list[int] | None:
    """Return the indices of the columns that `column_map` gives `field`, or None if it names none of this table's."""
    if field not in column_map:
        return None
    indices = []
    for name in column_map[field]:
        exact = [index for index, cell in enumerate(header) if cell.strip() == name.strip()]
        normalized = normalize_header(name)
        similar = [index for index, cell in enumerate(header) if normalized and normalize_header(cell) == normalized]
        indices += (exact or similar)[:1]
    return indices if indices or not column_map[field] else None


def check_unique_name(header: Sequence[str], index: int) -> None:
    name = to_snake_case(header[index])
    if sum(to_snake_case(cell) == name for cell in header) > 1:
        raise InputError(f"the header has two columns named '{name}'.")


def locate_columns(header: Sequence[str], fields: Sequence[str], column_map: ColumnMap | None = None) -> dict[str, int]:
    """Return the index of each field's column, by `column_map` and then by name. No cell is read."""
    mapped = {field: find_mapped_columns(header, field, column_map or {}) for field in fields if field != WILDCARD}
    indices = {field: columns[0] for field, columns in mapped.items() if columns}
    for field in (field for field, columns in mapped.items() if columns is None):
        if candidates := [index for index in find_named_columns(header, field) if index not in indices.values()]:
            indices[field] = candidates[0]
    return indices
