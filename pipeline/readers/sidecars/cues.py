"""Parsing timed text: subtitles and chapters.

The maintained parsers do not read the same files. pysubs2 1.9 returns WebVTT's NOTE blocks and cue identifiers as
speech. webvtt-py 1.0 rejects SubRip without cue numbers, and reads `0:00:01,5` as 1.005 s. Neither reads `00:00:01`.
"""

import html
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from pipeline.readers.metadata import MAX_TEXT_LENGTH
from pipeline.readers.tables.text_files import remove_surrogates
from pipeline.readers.timestamps import parse_seconds

_TIME = r"(?:\d+:)?\d+:\d+(?:[.,]\d+)?"
# A cue's times, with the line above them that numbers or names it.
_CUE_HEADER = re.compile(rf"(?:\n\n.+|\n[ \t]*\n\d+)?\n[ \t]*({_TIME})[ \t]*-->[ \t]*({_TIME}).*")
_MARKUP = re.compile(r"</?[a-zA-Z\d][^<>]*>|\{\\[^{}]*\}")
_TOLERANCE_SECONDS = 0.05
_MAX_LINE_SECONDS = 10.0
_SUBTITLE_KEYS = ("lines", "text")
_MAX_LINE_COUNT = 500_000
_MAX_CUE_COUNT = 100_000


class Cue(NamedTuple):
    start: float  # seconds
    end: float
    text: str


def _remove_markup(line: str) -> str:
    return " ".join(html.unescape(_MARKUP.sub("", line)).split())


def _remove_repeats(displayed: Iterable[Cue]) -> list[Cue]:
    """Return the cues with each line only in the first. Rolling captions repeat a line in up to three cues."""
    cues = []
    previous: list[str] = []
    previous_end = 0.0
    for start, end, text in displayed:
        lines = [line for line in map(_remove_markup, text[:MAX_TEXT_LENGTH].split("\n")) if line]
        if start > previous_end + _TOLERANCE_SECONDS:
            previous = []
        overlap = max(count for count in range(len(previous) + 1) if previous[len(previous) - count :] == lines[:count])
        if end - start < _TOLERANCE_SECONDS:  # video2dataset keeps only the instant at which a line is complete
            start = max(min(previous_end, start), start - _MAX_LINE_SECONDS)
        if lines[overlap:]:
            cues.append(Cue(start, end, " ".join(lines[overlap:])))
        previous = lines[-4:]
        previous_end = end
    return cues


def parse_subtitles(text: str) -> list[Cue]:
    """Return the cues of a SubRip or WebVTT file. Raises ValueError if `text` is neither, or exceeds a limit."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > _MAX_LINE_COUNT:
        raise ValueError(f"above the limit of {_MAX_LINE_COUNT:,} lines")
    if text.count("-->") > _MAX_CUE_COUNT:
        raise ValueError(f"above the limit of {_MAX_CUE_COUNT:,} cues")
    parts = _CUE_HEADER.split("\n\n" + text)
    if len(parts) == 1 and text.strip() and not text.startswith("WEBVTT"):
        raise ValueError("no SubRip or WebVTT cues")
    displayed = []
    for start, end, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        spoken = re.split(r"\n\n(?:NOTE|STYLE|REGION)\b", body, maxsplit=1)[0]
        displayed.append(Cue(parse_seconds(start), parse_seconds(end), spoken))
    return _remove_repeats(displayed)


def _join_lines(lines: Any) -> str:
    """Return the text of a string, of a list of strings, or of a mapping from a language to either."""
    translations = lines.values() if isinstance(lines, dict) else [lines]
    text = "\n".join("\n".join(value) if isinstance(value, list) else value for value in translations)
    return remove_surrogates(text[:MAX_TEXT_LENGTH])


def _parse_objects(items: Any, text_keys: tuple[str, ...]) -> list[Cue]:
    """Return a cue for each JSON object that has a start, an end or a duration, and one of `text_keys`."""
    cues = []
    line_count = 0
    for item in items[:_MAX_CUE_COUNT] if isinstance(items, list) else ():
        try:
            start = parse_seconds(item.get("start", item.get("start_time")))
            end = item.get("end", item.get("end_time"))
            end = start + parse_seconds(item["duration"]) if end is None else parse_seconds(end)
            text = _join_lines(next(item[key] for key in text_keys if key in item))
        except AttributeError, KeyError, StopIteration, TypeError, ValueError:
            continue
        line_count += text.count("\n")
        if line_count > _MAX_LINE_COUNT:
            break
        cues.append(Cue(start, end, text))
    return cues


def has_json_subtitles(items: Any) -> bool:
    """Return whether `items` is a list that starts with subtitle cues."""
    return isinstance(items, list) and bool(_parse_objects(items[:10], _SUBTITLE_KEYS))


def parse_json_subtitles(items: Any) -> list[Cue]:
    """Return the cues in a list such as video2dataset's subtitles or Whisper's segments."""
    return _remove_repeats(_parse_objects(items, _SUBTITLE_KEYS))


def parse_json_chapters(items: Any) -> list[Cue]:
    """Return the chapters in a list such as yt-dlp's, without those that it inserts to fill a gap."""
    chapters = _parse_objects(items, ("title",))
    return [chapter for chapter in chapters if chapter.text and not chapter.text.startswith("<Untitled Chapter")]


def crop_cues(cues: list[Cue], start: float, end: float) -> list[Cue]:
    """Return the cues that overlap the interval, with times relative to `start`."""
    overlapping = [cue for cue in cues if cue.end > start and cue.start < end]
    return [Cue(max(cue.start, start) - start, min(cue.end, end) - start, cue.text) for cue in overlapping]


def format_cues(cues: list[Cue]) -> str | None:
    """Return JSON [[start, end, text], ...] in order of time, for as many of the first cues as fit in a text field."""
    rows = []
    remaining_length = MAX_TEXT_LENGTH
    for start, end, text in cues:
        remaining_length -= len(text)
        if remaining_length < 0:
            break
        rows.append((round(start, 3), round(end, 3), text))
    return json.dumps(sorted(rows), ensure_ascii=False) if rows else None
