"""Finding the videos, sidecars and audio files in a directory or glob."""

import dataclasses
import fnmatch
import functools
import re
from collections import Counter
from dataclasses import dataclass, field

import polars as pl
import xxhash

from pipeline.errors import InputError, format_truncated_list
from pipeline.media.file_types import AUDIO_EXTENSIONS, VIDEO_EXTENSIONS
from pipeline.readers.source import Listing
from pipeline.readers.videos.clip_names import VIDEO2DATASET_CLIP
from pipeline.readers.videos.skipped_files import is_dotfile, is_hidden, is_in_system_directory, is_partial_download
from pipeline.storage import files, tar_members

VIDEO_EXTENSION_PATTERN = rf"(?i)\.({'|'.join(VIDEO_EXTENSIONS)})$"
SUBTITLE_SUFFIXES = (".srt", ".vtt")
_SIDECAR_SUFFIXES = ((".info.json", ".json"), (".txt",), (".description",))  # the first match of each group is used
_TEXT_SUFFIXES = (
    *(*SUBTITLE_SUFFIXES, ".ass", ".ssa", ".sub", ".sbv", ".smi", ".lrc", ".ttml", ".dfxp", ".srv3", ".json3"),
    *(".txt", ".description", ".json", ".json.xz", ".json.gz", ".yaml", ".yml", ".xml", ".xmp", ".nfo"),
)
_POST_ITEM = re.compile(r"(.*[^/])[_-][1-9]\d?")
_MAX_POST_ITEM_COUNT = 20  # Instagram's limit
_SUBTITLE_TAG = re.compile(r"\.([a-z]{2,3}([-_][\w-]+)?|forced|default|auto|[a-z]+(ish|ese|an)|french)$", re.IGNORECASE)

FileEntry = tuple[str, files.Stat]  # a path relative to the root, with its size and mtime
FilesById = dict[str, FileEntry]
StatsByPath = dict[str, files.Stat]


@dataclass(frozen=True)
class VideoListing(Listing):
    extra_sidecars: dict[str, list[FileEntry]] = field(default_factory=dict)  # by id, after each video's first
    audio_files: dict[str, str] = field(default_factory=dict)  # from `find_audio_files`
    archives: StatsByPath = field(default_factory=dict)  # tar files
    checksums: dict[str, str] = field(default_factory=dict)  # by path, if the object store lists them

    @property
    def videos(self) -> FilesById:
        return dict(zip(self.ids, self.files.items(), strict=True))

    @property
    def is_empty(self) -> bool:
        return not self.files and not self.archives

    @property
    def digest(self) -> str:
        if not self.audio_files and not self.archives:
            return super().digest
        return xxhash.xxh3_64_hexdigest(repr((super().digest, self.audio_files, self.archives)).encode())

    def restore_ids(self, known: pl.DataFrame) -> VideoListing:
        """Return the listing in which files that differ only in their extension keep their ids from `known` rows."""
        extension = pl.col("path").str.extract(r"(\.[^./?]+)(?:\?[^/]*)?$")

        def add_file_names(rows: pl.DataFrame) -> pl.DataFrame:
            base_name = pl.col("id").str.extract(r"([^/]*)$")
            has_extension = pl.col("path").str.extract(r"([^/]*?)(?:\?[^/]*)?$") == base_name
            stem = pl.when(has_extension).then(pl.col("id").str.strip_suffix(extension)).otherwise("id")
            return rows.select("id", stem=stem, extension=extension)

        current = add_file_names(pl.DataFrame([self.ids, list(self.files)], {"id": pl.String, "path": pl.String}))
        previous = add_file_names(known.sort("present", descending=True, maintain_order=True))
        colliding_stems = pl.concat([current, previous]).filter(pl.col("id") != pl.col("stem"))["stem"]
        if colliding_stems.is_empty():
            return self
        previous = previous.unique(["stem", "extension"], keep="first").rename({"id": "known_id"})
        rows = current.filter(pl.col("stem").is_in(colliding_stems.implode()))
        rows = rows.join(previous, on=["stem", "extension"], how="left")
        is_id_taken = pl.col("id").is_in(previous["known_id"].drop_nulls().implode())
        new_id = pl.when(is_id_taken).then(pl.col("stem") + pl.col("extension")).otherwise("id")
        new_ids = dict(rows.select("id", new_id=pl.coalesce("known_id", new_id)).iter_rows())
        ids = [new_ids.get(video_id, video_id) for video_id in self.ids]
        if len(set(ids)) < len(ids):
            return self

        def rename_keys[Value](values: dict[str, Value]) -> dict[str, Value]:
            return {new_ids.get(video_id, video_id): value for video_id, value in values.items()}

        return dataclasses.replace(
            self,
            ids=ids,
            sidecars=rename_keys(self.sidecars),
            extra_sidecars=rename_keys(self.extra_sidecars),
            audio_files=rename_keys(self.audio_files),
        )


def _list_location(location: str, with_sidecars: bool) -> VideoListing:
    scan_tree = functools.cache(files.scan_location)
    root, matches = files.find_files(location, lambda root, recursive: scan_tree(root, recursive).files)
    tree = scan_tree(root, root == location or any("/" in path for path in matches))
    broken_links = tree.dangling_links
    if root != location:
        broken_links = fnmatch.filter(broken_links, location[len(root) :].lstrip("/").replace("**/", "*"))
    videos, notes = select_videos(matches, tree.files)
    if broken_links := sorted(path for path in broken_links if not _is_skipped(path)):
        notes.append(f"Skipped links that lead nowhere: {format_truncated_list(broken_links)}.")
    archives = sorted(path for path in matches if path[-4:].lower() == ".tar" and not _is_skipped(path))
    if videos and archives and root == location:  # they may be a backup of the same videos
        names = format_truncated_list(archives)
        notes.append(f"Skipped the archives beside the videos: {names}. A glob such as *.tar reads them.")
        archives = []
    if not videos and not archives and (packed := [path for path in matches if re.search(r"\.(tar\.\w+|tgz)$", path)]):
        raise InputError(f"Cannot read a compressed archive: {format_truncated_list(packed)}. Decompress it to .tar.")
    sidecars = {}
    if with_sidecars:
        sidecars = find_sidecars(videos, tree.files, with_posts=True)
        notes += _format_unread_file_notes(videos, sidecars, tree.files)
    return VideoListing(
        root,
        files=dict(videos.values()),
        ids=list(videos),
        sidecars={video_id: entries[0] for video_id, entries in sidecars.items()},
        notes=notes,
        extra_sidecars={video_id: entries[1:] for video_id, entries in sidecars.items() if len(entries) > 1},
        audio_files=find_audio_files(videos, tree.files),
        archives={path: matches[path] for path in archives},
        checksums=tree.checksums,
    )


def _extend_listing(merged: VideoListing, listing: VideoListing) -> None:
    """Add the files of `listing` to `merged`, with absolute paths."""

    def make_absolute(entry: FileEntry) -> FileEntry:
        return files.join(listing.root, entry[0]), entry[1]

    merged_videos = merged.videos
    for video_id, video in listing.videos.items():
        location, stat = make_absolute(video)
        if video_id in merged_videos:
            check_same_video(video_id, merged_videos[video_id], (location, stat))
            continue
        if location in merged.files:
            raise InputError(f"videos: {location} is in two of the listed locations. Remove one of them.")
        merged.ids.append(video_id)
        merged.files[location] = stat
        merged.checksums[location] = listing.checksums.get(video[0], "")
        if video_id in listing.sidecars:
            merged.sidecars[video_id] = make_absolute(listing.sidecars[video_id])
        if video_id in listing.extra_sidecars:
            merged.extra_sidecars[video_id] = list(map(make_absolute, listing.extra_sidecars[video_id]))
        if video_id in listing.audio_files:
            merged.audio_files[video_id] = listing.audio_files[video_id]
    merged.archives.update(map(make_absolute, listing.archives.items()))
    merged.notes.extend(listing.notes)


def check_same_video(video_id: str, first: FileEntry, second: FileEntry) -> None:
    """Raise InputError unless two files with one id have the same size, in which case they count as one video."""
    if first[1].size != second[1].size:
        paths = " and ".join(tar_members.format_display_path(path) for path, _ in (first, second))
        raise InputError(f"Two videos have the id '{video_id}': {paths}. Rename one, or list a directory with both.")


def list_videos(location: str | list[str], with_sidecars: bool = True) -> VideoListing:
    """List the videos. With several locations, the root is empty, and each id is relative to its video's location."""
    if isinstance(location, str):
        return _list_location(location, with_sidecars)
    merged = VideoListing("", {})
    for item in location:
        listing = _list_location(item, with_sidecars)
        if listing.is_empty:
            raise InputError(f"videos: there are none at {item}. Nothing was changed.")
        _extend_listing(merged, listing)
    return merged


def _is_skipped(path: str) -> bool:
    return is_hidden(path) or is_in_system_directory(path)


def get_stem(path: str) -> str:
    return path.rpartition(".")[0]


def select_videos(candidates: StatsByPath, all_files: StatsByPath) -> tuple[FilesById, list[str]]:
    """Return the videos among `candidates`, and notes on the files that are skipped.

    An id is the path without its extension. Of the files that share one, all but the largest keep their extension.
    """
    extensions = frozenset(VIDEO_EXTENSIONS)
    videos: FilesById = {}
    gifs: FilesById = {}
    colliding_paths = []
    skipped_paths = []
    for path in sorted(candidates):
        stem, _, extension = path.rpartition(".")
        extension = extension.lower()
        if extension not in extensions or is_hidden(path):
            continue
        if is_in_system_directory(path) or is_dotfile(path, all_files):
            skipped_paths.append(path)
            continue
        entries = gifs if extension == "gif" else videos
        if stem in entries:
            is_largest = candidates[path].size > entries[stem][1].size
            colliding_paths.append(entries[stem][0] if is_largest else path)
            if not is_largest:
                continue
        entries[stem] = path, candidates[path]
    partial_stems = [stem for stem in videos if is_partial_download(stem, videos, all_files)]
    partial_paths = [videos.pop(stem)[0] for stem in partial_stems]
    if gifs:  # beside NAME.mp4, NAME.gif and NAME.mp4.gif are its thumbnails
        video_names = videos.keys() | {path for path, _ in videos.values()} | set(colliding_paths)
        videos |= {stem: gif for stem, gif in gifs.items() if stem not in video_names}
    colliding_paths = [path for path in colliding_paths if get_stem(path) in videos]
    for path in colliding_paths:
        video_id = path
        while video_id in videos:  # NAME.mp4 is also the id of NAME.mp4.mkv
            video_id += path[len(get_stem(path)) :]
        videos[video_id] = path, candidates[path]

    notes = []
    if skipped_paths:
        notes.append(f"Skipped hidden files and those in system directories: {format_truncated_list(skipped_paths)}.")
    if partial_paths:
        notes.append(f"Skipped yt-dlp's leftover files: {format_truncated_list(partial_paths)}.")
    if colliding_paths:
        stems = format_truncated_list(dict.fromkeys(map(get_stem, colliding_paths)))
        notes.append(f"Video files differ only in their extension, so all but one keep it in their id: {stems}.")
    return videos, notes


def _find_subtitles(videos: FilesById, all_files: StatsByPath) -> dict[str, list[str]]:
    """Return subtitle files by their video's path or stem. Up to two tags may follow it, as in NAME.en.forced.srt."""
    paths = sorted(path for path in all_files if path[-4:].lower() in SUBTITLE_SUFFIXES)
    if not paths:
        return {}
    names = {name for path, _ in videos.values() for name in (path, get_stem(path))}
    subtitles: dict[str, list[str]] = {}
    for path in paths:
        name = get_stem(path)
        for _ in range(2):
            if name not in names:
                name = _SUBTITLE_TAG.sub("", name)
        if name in names:
            subtitles.setdefault(name, []).append(path)
    return subtitles


def _find_post_names(videos: FilesById) -> dict[str, str]:
    """Return POST for each stem POST_1, POST_2 and so on, if there are few enough for one post and no video POST."""
    stems = {get_stem(path) for path, _ in videos.values()}
    posts = {stem: match[1] for stem in stems if (match := _POST_ITEM.fullmatch(stem)) and match[1] not in stems}
    item_counts = Counter(posts.values())
    return {stem: post for stem, post in posts.items() if item_counts[post] <= _MAX_POST_ITEM_COUNT}


def find_sidecars(videos: FilesById, all_files: StatsByPath, with_posts: bool = False) -> dict[str, list[FileEntry]]:
    """Return each video's sidecars, which are named after it, with or without its extension.

    With `with_posts`, the numbered videos of one post inherit its sidecars, for each type that they lack.
    """
    subtitles = _find_subtitles(videos, all_files)
    post_names = _find_post_names(videos) if with_posts else {}
    sidecars = {}
    for video_id, (video, _) in videos.items():
        stem = get_stem(video)
        paths = []
        for suffixes in _SIDECAR_SUFFIXES:
            candidates = [name + suffix for suffix in suffixes for name in (video, stem)]
            if stem in post_names:
                candidates += [post_names[stem] + suffix for suffix in suffixes]
            paths += [path for path in candidates if path in all_files][:1]
        paths += sorted([*subtitles.get(stem, ()), *subtitles.get(video, ())])
        if paths:
            sidecars[video_id] = [(path, all_files[path]) for path in paths]
    return sidecars


def _format_unread_file_notes(
    videos: FilesById, sidecars: dict[str, list[FileEntry]], all_files: StatsByPath
) -> list[str]:
    """Return a note on the text files that are named after a video and are not among its `sidecars`."""
    read_paths = {path for entries in sidecars.values() for path, _ in entries}
    paths = [path for path in all_files if path not in read_paths and path.lower().endswith(_TEXT_SUFFIXES)]
    if not paths:
        return []
    stems = {get_stem(path) for path, _ in videos.values()}

    def is_named_after_video(path: str) -> bool:
        return any(path.rsplit(".", count)[0] in stems for count in (1, 2, 3))

    names = format_truncated_list(
        sorted(path for path in paths if is_named_after_video(path) and not _is_skipped(path))
    )
    return [f"Ignored files beside the videos, by their names or formats: {names}."] if names else []


def find_audio_files(videos: FilesById, all_files: StatsByPath) -> dict[str, str]:
    """Return "EXTENSION SIZE MTIME" of the audio file that shares a video's stem, by video id."""
    entries: dict[str, str] = {}
    for path in sorted(path for path in all_files if path.endswith(AUDIO_EXTENSIONS)):
        stem, _, extension = path.rpartition(".")
        if extension in AUDIO_EXTENSIONS:
            entries.setdefault(stem, f"{extension} {all_files[path].size} {all_files[path].mtime}")
    if not entries:
        return {}
    return {video_id: entry for video_id, (path, _) in videos.items() if (entry := entries.get(get_stem(path)))}


def pair_with_audio(location: str, audio_entry: str | None) -> tuple[str, str | None]:
    """Return a video's `location` and that of its audio file, given any entry from `find_audio_files`."""
    return location, audio_entry and files.replace_extension(location, audio_entry.partition(" ")[0])


def add_first_clip_sidecars(sidecars: dict[str, list[FileEntry]]) -> dict[str, list[FileEntry]]:
    """Return `sidecars` with the JSON of each video2dataset video's first clip appended to those of its other clips.

    video2dataset writes a video's metadata only for its first clip.
    """
    ids = pl.Series(list(sidecars), dtype=pl.String)
    clip_ids = ids.filter(ids.str.contains(VIDEO2DATASET_CLIP)).sort()
    first_json_files: dict[str, list[FileEntry]] = {}
    extended = {}
    for clip_id, source in zip(clip_ids, clip_ids.str.extract(VIDEO2DATASET_CLIP), strict=True):
        json_files = [entry for entry in sidecars[clip_id] if files.get_name(entry[0]).endswith(".json")]
        if json_files and first_json_files.setdefault(source, json_files) != json_files:
            extended[clip_id] = sidecars[clip_id] + first_json_files[source]
    return sidecars | extended
