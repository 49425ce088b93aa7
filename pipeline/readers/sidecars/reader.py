"""One video's metadata, from the files that downloaders, transcribers and subtitle editors write beside it."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from pipeline.readers.metadata import MAX_TEXT_LENGTH
from pipeline.readers.sidecars import cues, sidecar_files
from pipeline.readers.sidecars.cues import Cue
from pipeline.readers.sidecars.json_keys import SidecarKeys
from pipeline.readers.tables import headers
from pipeline.readers.tables.headers import ColumnMap
from pipeline.readers.timestamps import parse_seconds
from pipeline.readers.videos.discovery import SUBTITLE_SUFFIXES, VIDEO_EXTENSION_PATTERN, VIDEO_EXTENSIONS
from pipeline.readers.videos.file_titles import extract_title
from pipeline.storage import files

Columns = dict[str, str | None]

YT_DLP_UPLOADER_KEYS = ("channel_id", "uploader_id", "uploader")  # reordering them would change existing splits
_TIMED_TEXT_KEY = re.compile(r"(?i)(?:subtitle|caption|segment|transcript|transcription|cue)s?(?:\.([\w-]+))?$")
_NON_LANGUAGE_TAGS = {"forced", "default", "auto", "sdh", "cc", "orig", *VIDEO_EXTENSIONS}
_IDENTIFIER = re.compile(r"\d|\.\w{2,4}$|://.+/.|^[\w-]{11}$")  # unlike the name of a site or a data set
_TIMESTAMP = re.compile(r"\d:\d\d")
_MAX_CAPTION_LENGTH = 500  # a longer .txt file is a description
_MIN_WORD_OVERLAP = 0.8


class SidecarResult(NamedTuple):
    # The stored metadata columns, `source_video`, and `sidecar_usage`, which is JSON with the keys `used` (to the
    # field), `ignored` (to the kind of content) and `encodings` (from a file's name). Empty if nothing was read.
    columns: Columns
    errors: dict[str, str]  # from the location of a file that is skipped to the reason


def _select_languages[Track](tracks: dict[str, Track], language: str) -> list[Track]:
    """Return the tracks in the video's `language` and in English, or else the first. "" keys an untagged track."""
    language = language[:2].lower()
    native = language if language in tracks else ""
    selected = [native] if native in tracks else []
    if "en" in tracks and "en" not in selected:
        selected.append("en")
    return [tracks[key] for key in selected or list(tracks)[:1]]


def _parse_language_tag(file_name: str, video_name: str) -> str:
    """Return the first two letters of the language in a name such as NAME.en.forced.srt, or "" if it has none."""
    stem = file_name.rpartition(".")[0]
    suffix = stem.removeprefix(video_name) if stem.startswith(video_name) else ""
    tags = [tag for tag in suffix.lower().split(".")[1:] if tag not in _NON_LANGUAGE_TAGS]
    return tags[0][:2] if tags else ""


def _repeats_speech(text: str, tracks: list[list[Cue]]) -> bool:
    """Return whether `text` has about the same words as one of the subtitle `tracks`."""
    words = set(re.findall(r"\w+", text[: MAX_TEXT_LENGTH // 2].casefold()))
    for track in tracks:
        spoken_words = set(re.findall(r"\w+", " ".join(cue.text for cue in track)[: MAX_TEXT_LENGTH // 2].casefold()))
        if words and len(words & spoken_words) >= _MIN_WORD_OVERLAP * max(len(words), len(spoken_words)):
            return True
    return False


def _remove_chapter_lines(description: str, chapters: set[str]) -> str:
    """Return `description` without the timestamped lines that end or start with the title of one of `chapters`."""

    def names_chapter(line: str) -> bool:
        title = re.sub(r"[(\[]?[\d:]+:\d\d[)\]]?", "", line[:1000]).strip(" \t\r-–—:|•")
        return bool(_TIMESTAMP.search(line)) and title in chapters

    return "\n".join(line for line in description.split("\n") if not names_chapter(line))


@dataclass
class _VideoSidecars:
    """The content of one video's sidecars."""

    keys: SidecarKeys
    caption: str = ""  # from NAME.txt
    description: str = ""  # from NAME.description
    speech_tracks: list[list[Cue]] = field(default_factory=list)
    has_subtitle_files: bool = False
    used_files: dict[str, str] = field(default_factory=dict)  # from a kind of file to the field
    ignored_files: dict[str, str] = field(default_factory=dict)
    encodings: dict[str, str] = field(default_factory=dict)

    def read_text(self, location: str) -> str:
        text, encoding = sidecar_files.read_text(location)
        if encoding:
            self.encodings[files.get_name(location)] = encoding
        return text

    def read_language(self) -> str | None:
        return self.keys.read_first_text("language", self.keys.select_keys("language"))

    def add_json_subtitles(self) -> None:
        """Add the first list of timed text, or those of one key that holds a list for each language."""
        keys = self.keys
        timed_keys = [
            key for key, value in keys.values.items() if isinstance(value, list) and _TIMED_TEXT_KEY.search(key)
        ]
        keys_by_language: dict[str, str] = {}
        for key in keys.select_keys("transcript", sorted(timed_keys, key=lambda key: key != "clip_subtitles")):
            match = _TIMED_TEXT_KEY.search(key)
            language = (match and match[1] or "")[:2].lower()
            if "" not in keys_by_language and cues.has_json_subtitles(keys.values[key]):
                keys_by_language.setdefault(language, key)
        for key in _select_languages(keys_by_language, self.read_language() or ""):
            keys.used[key] = "transcript"
            self.speech_tracks.append(cues.parse_json_subtitles(keys.values[key]))

    def read_interval(self) -> tuple[float, float] | None:
        """Return the seconds of its source that the video holds, if it is a clip."""
        keys = self.keys
        bounds = {"start": 0.0, "end": math.inf}
        match keys.values.get("clips"):
            case [[start, end]]:
                with contextlib.suppress(ValueError):
                    bounds = {"start": parse_seconds(start), "end": parse_seconds(end)}
                    keys.used["clips"] = "start and end"
        for name in bounds:
            for key in keys.select_keys(name, [f"section_{name}"]):
                with contextlib.suppress(ValueError):
                    bounds[name] = parse_seconds(keys.values[key]) / (1000 if headers.is_in_milliseconds(key) else 1)
                    keys.used[key] = name
        return None if bounds == {"start": 0, "end": math.inf} else (bounds["start"], bounds["end"])

    def _crop_speech(self, interval: tuple[float, float] | None) -> list[Cue]:
        speech = [cue for track in self.speech_tracks for cue in track]
        if not interval or not speech:
            return speech
        start, end = interval
        # Downloaders save the whole source's subtitles. A file that ends with the clip was made from the clip.
        is_clip_relative = self.has_subtitle_files and max(cue.end for cue in speech) <= end - start + 1 < math.inf
        return speech if is_clip_relative else cues.crop_cues(speech, start, end)

    def _read_titles(self) -> tuple[list[str], list[str]]:
        """Return the title followed by any captions, and the text that is too long for a title."""
        keys = self.keys
        title_keys = keys.select_keys("title")
        if not keys.is_mapped("title"):
            for key in title_keys:
                is_free_text = headers.is_caption(key) and key != "caption"
                if is_free_text and _repeats_speech(keys.get_text(key), self.speech_tracks):
                    keys.used[key] = "transcript"
        titles = keys.read_texts("title", title_keys)
        for key in title_keys:
            if keys.used.get(key) == "title" and keys.get_text(key).strip() != titles[0].strip():
                keys.used[key] = "description"
        caption = self.caption
        if not caption.strip() or caption.strip() in map(str.strip, titles):
            return titles, []
        if _repeats_speech(caption, self.speech_tracks):
            self.used_files["*.txt"] = "transcript"
            return titles, []
        is_title = not titles and len(caption) <= _MAX_CAPTION_LENGTH
        self.used_files["*.txt"] = "title" if is_title else "description"
        return ([caption], []) if is_title else (titles, [caption])

    def _read_url(self) -> str | None:
        # Outside video2dataset, `url` is usually the stream's, which is signed for the address that fetched it.
        default_keys = ["webpage_url", "permalink", *(["url"] if "key" in self.keys.values else [])]
        return self.keys.read_first_text("url", self.keys.select_keys("url", default_keys))

    def _read_source_video(self, is_clip: bool) -> str | None:
        """Return a hash that the clips of one source video share. The value itself may be a signed URL."""
        keys = self.keys
        candidates = [*keys.list_named_keys("source_video"), *keys.list_named_keys("youtube_id"), "video_id", "videoId"]
        candidates += ["id", "url"] if is_clip else ["url"]
        default_keys = [key for key in candidates if _IDENTIFIER.search(keys.get_text(key)[:1000])]
        has_page = "webpage_url" in keys.values  # videos with one `url` column are grouped already
        source = keys.read_first_text(
            "source_video", keys.select_keys("source_video", [] if has_page else default_keys)
        )
        return source and xxhash.xxh3_64_hexdigest(source.encode())

    def build_columns(self, video_id: str | None) -> Columns:
        keys = self.keys
        interval = self.read_interval()
        titles, long_texts = self._read_titles()
        title, *captions = titles or [extract_title(video_id or "") or ""]
        description = "|".join(keys.read_texts("description", keys.select_keys("description")))
        if self.description and not description:
            description = self.description
            self.used_files["*.description"] = "description"
        if chapters := cues.parse_json_chapters(keys.values.get("chapters")):
            keys.used["chapters"] = "description"
        if interval and chapters:
            all_titles = {chapter.text for chapter in chapters}
            chapters = cues.crop_cues(chapters, *interval)
            description = _remove_chapter_lines(description, all_titles - {chapter.text for chapter in chapters})
        # YouTube derives most chapters from the description, which then already contains their titles.
        chapter_titles = [chapter.text for chapter in chapters[:1000] if chapter.text not in description]
        speech = self._crop_speech(interval)
        texts = {
            name: keys.read_texts(name, keys.select_keys(name))
            for name in ("tags", "transcript", "ocr", "image_labels")
        }
        uploader_keys = [*YT_DLP_UPLOADER_KEYS, *keys.list_named_keys("uploader")]
        columns = {
            "id": video_id or keys.read_first_text("id", keys.select_keys("id", ["id", "video_id", "videoId"])),
            "title": title,
            "description": "|".join(filter(None, [description, *captions, *long_texts, *chapter_titles])),
            **{name: "|".join(values) for name, values in texts.items()},
            "transcript": "\n".join([cue.text for cue in speech] or texts["transcript"]),
            "language": self.read_language(),
            "uploader": keys.read_first_text("uploader", keys.select_keys("uploader", uploader_keys)),
            "split": keys.read_first_text("split", keys.select_keys("split", ["split"])),
            "url": self._read_url(),
            "source_video": self._read_source_video(is_clip=interval is not None),
        }
        usage = {
            "used": keys.used | self.used_files,
            "ignored": self.ignored_files | keys.list_ignored_keys(),
            "encodings": self.encodings,
        }
        truncated: Columns = {name: value[:MAX_TEXT_LENGTH] if value else None for name, value in columns.items()}
        return truncated | {"cues": cues.format_cues(chapters + speech), "sidecar_usage": json.dumps(usage)}


def _merge_first_clip(document: Any, first_clip: Any) -> Any:
    """Return a video2dataset clip's `document` with the metadata that only the first clip of its video has."""
    if not isinstance(document, dict) or not isinstance(first_clip, dict):
        return document
    if document.get("yt_meta_dict") or first_clip.get("url") != document.get("url"):
        return document
    return document | {"yt_meta_dict": first_clip.get("yt_meta_dict")}


@contextlib.contextmanager
def _record_error(errors: dict[str, str], location: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        errors[location] = str(error)[:100]


def _read_keys(locations: list[str], column_map: ColumnMap, errors: dict[str, str]) -> SidecarKeys:
    """Read the video's JSON file. Any second location is that of the first clip of the same source."""
    documents = []
    for location in locations:
        with _record_error(errors, location):
            documents.append(sidecar_files.read_json(location))
    if documents and locations[0] not in errors:
        with _record_error(errors, locations[0]):
            return SidecarKeys(_merge_first_clip(documents[0], documents[-1]), column_map)
    return SidecarKeys({}, column_map)


def _add_subtitle_files(sidecars: _VideoSidecars, locations: list[str], name: str, errors: dict[str, str]) -> None:
    by_language: dict[str, str] = {}
    for location in sorted(locations, key=lambda location: (len(location), location)):
        by_language.setdefault(_parse_language_tag(files.get_name(location), name), location)
    selected = _select_languages(dict(sorted(by_language.items())), sidecars.read_language() or "")
    for location in selected:
        with _record_error(errors, location):
            text = sidecars.read_text(location)
            sidecars.speech_tracks.append(cues.parse_subtitles(text))
            sidecars.has_subtitle_files = True
            sidecars.used_files[f"*{files.get_name(location)[-4:].lower()}"] = "transcript"
    for language, location in by_language.items():
        if location not in selected:
            sidecars.ignored_files[f"*.{language}{files.get_name(location)[-4:].lower()}"] = "text"


def read_sidecars(
    locations: Sequence[str], video_id: str | None = None, column_map: ColumnMap | None = None
) -> SidecarResult:
    """Return the metadata in one video's sidecars. Raises OSError if the storage fails.

    Without `video_id`, the id comes from the JSON. A playlist's file gives no columns.
    """

    def select_locations(*suffixes: str) -> list[str]:
        return [location for location in locations if files.get_name(location).lower().endswith(suffixes)]

    errors: dict[str, str] = {}
    sidecars = _VideoSidecars(_read_keys(select_locations(".json"), column_map or {}, errors))
    for location in select_locations(".txt"):
        with _record_error(errors, location):
            sidecars.caption = sidecars.read_text(location)[:MAX_TEXT_LENGTH]
    for location in select_locations(".description"):
        with _record_error(errors, location):
            sidecars.description = sidecars.read_text(location).strip()[:MAX_TEXT_LENGTH]
    sidecars.add_json_subtitles()
    is_transcript_disabled = sidecars.keys.is_mapped("transcript") and not sidecars.keys.select_keys("transcript")
    if not sidecars.speech_tracks and not is_transcript_disabled:
        video_name = re.sub(VIDEO_EXTENSION_PATTERN, "", (video_id or "").rpartition("/")[2])
        _add_subtitle_files(sidecars, select_locations(*SUBTITLE_SUFFIXES), video_name, errors)
    if len(errors) == len(locations) or sidecars.keys.values.get("_type") == "playlist":
        return SidecarResult({}, errors)
    return SidecarResult(sidecars.build_columns(video_id), errors)
