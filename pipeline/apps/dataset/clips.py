"""Writes the dataset with its clips: as a directory for Hugging Face's `videofolder`, or as WebDataset shards.

A clip's name is a hash of its inputs and its file is written atomically, so an interrupted export can resume.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import logging
import math
import re
import tarfile
from concurrent.futures import ThreadPoolExecutor

import polars as pl

from pipeline.apps.dataset.card import write_directory_card, write_shard_card
from pipeline.apps.review.run_results import RunResults
from pipeline.errors import InputError, format_count, format_truncated_list
from pipeline.media.decoder_process import DecoderProcess
from pipeline.media.hub_excerpts import download_excerpt_files
from pipeline.media.sampling import Excerpt, InvalidVideoError
from pipeline.readers.tables.table_io import write_table
from pipeline.storage import files
from pipeline.storage.artifact import MAX_CONCURRENT_REQUESTS
from pipeline.storage.hashing import hash_to_key

COLUMNS = ("id", "path", "title", "url", "split", "concept", "score", "evidence", "start", "end")
_EXPORT_MARKER = ".webly-dataset.json"  # identifies an earlier export, which may be overwritten
# Loaders treat a directory named `test` as ground truth, but these videos' concepts are predictions.
_SPLIT_DIRECTORIES = {"train": "train", "test": "pseudo_labeled"}
_DIRECTORIES = (*_SPLIT_DIRECTORIES.values(), "test")  # earlier releases wrote the last
_EXPORTED_FILE = re.compile(
    rf"({'|'.join(_DIRECTORIES)})/([0-9a-f]{{16}}\.mp4|metadata\.parquet|{files.TEMP_FILE_PREFIX}.*)"
)
_CLIP_REVISION = 2  # part of every clip's name, so that raising it replaces the clips of earlier exports
_CLIPS_PER_TASK = 16
_CLIPS_PER_SHARD = 1000
_MAX_IN_PROCESS_CLIPS = 200
_STREAM_COPY_COST = 0.05  # relative to transcoding a clip
_UNSCALED_PIXELS = 1 << 14  # a size limit that no frame reaches
_MAX_BOX_COUNT = 8  # at the top level of a clip
_CLIP_PATH = pl.format("{}/{}", pl.col("split").replace_strict(_SPLIT_DIRECTORIES), "file_name")

_log = logging.getLogger(__name__)


def _encode_clip(decoder: DecoderProcess, excerpt: Excerpt) -> bytes:
    excerpt = download_excerpt_files(excerpt)
    if excerpt.stream_copy:
        with contextlib.suppress(InvalidVideoError):  # MP4 cannot hold every codec or timestamp
            return decoder.render_excerpt(excerpt)
    return decoder.render_excerpt(dataclasses.replace(excerpt, stream_copy=False))


def _write_clips(timeout: float, clips: list[tuple[str, Excerpt]]) -> list[str | None]:
    """Write each excerpt to its location. Return each one's decoding error or None; a write error is raised."""
    errors: list[str | None] = []
    with contextlib.closing(DecoderProcess("pyav", timeout)) as decoder:
        for location, excerpt in clips:
            try:
                content = _encode_clip(decoder, excerpt)
            except (InvalidVideoError, OSError) as error:
                errors.append(str(error))
            else:
                files.write(location, content)
                errors.append(None)
    return errors


def _is_complete_mp4(location: str) -> bool:
    """Return whether the file's top-level boxes include `moov` and end where the file does."""
    box_types: list[bytes] = []
    offset = 0
    with files.translate_storage_errors(location), files.open_file(location) as file:
        file_size = file.size()
        while offset + 8 <= file_size and len(box_types) < _MAX_BOX_COUNT:
            header = file.read_at(min(16, file_size - offset), offset)
            box_size = int.from_bytes(header[:4])
            offset += int.from_bytes(header[8:]) if box_size == 1 else box_size
            box_types.append(header[4:8])
    return offset == file_size and b"moov" in box_types


def _delete_incomplete_clips(directory: str, paths: set[str]) -> None:
    locations = [files.join(directory, path) for path in paths & files.list_files(directory).keys()]
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        for location, is_complete in zip(locations, pool.map(_is_complete_mp4, locations), strict=True):
            if not is_complete:
                files.delete_file(location)


def _write_missing_clips(run: RunResults, rows: pl.DataFrame, directory: str) -> pl.DataFrame:
    """Return the rows that have a clip afterwards, with its `file_name` in their split's directory, and `label`."""
    names = [f"{hash_to_key(_CLIP_REVISION, *row)}.mp4" for row in rows["input", "concept", "start", "end"].iter_rows()]
    rows = rows.with_columns(file_name=pl.Series(names, dtype=pl.String)).with_columns(clip_path=_CLIP_PATH)
    _delete_incomplete_clips(directory, set(rows["clip_path"]))
    has_clip = pl.col("clip_path").is_in(list(files.list_files(directory)))
    clips = []
    for row in rows.drop_nulls("stored_path").filter(~has_clip).iter_rows(named=True):
        location, audio = run.catalog.get_media_locations(row["stored_path"], row["sound"])
        can_copy = row["is_full_video"] and not audio and files.get_name(location).lower().endswith(".mp4")
        excerpt = Excerpt(location, row["start"], row["end"], _UNSCALED_PIXELS, audio_location=audio, is_preview=False)
        clips.append((files.join(directory, row["clip_path"]), dataclasses.replace(excerpt, stream_copy=can_copy)))
    # Tasks have equal cost, because each starts a decoder process, which takes longer than a stream copy.
    costs = [_STREAM_COPY_COST if excerpt.stream_copy else 1 for _, excerpt in clips]
    task_indices = (int(cost // _CLIPS_PER_TASK) for cost in itertools.accumulate(costs))
    tasks = [list(task) for _, task in itertools.groupby(clips, lambda _: next(task_indices))]
    errors: list[str] = []
    with run.scanner.timings.track_task("clips", len(clips), "clips") as advance:
        write_clips = functools.partial(_write_clips, run.job.decode_timeout)
        for task_errors in run.scanner.executor.map_items(write_clips, tasks, sum(costs) > _MAX_IN_PROCESS_CLIPS):
            errors += filter(None, task_errors)
            advance(len(task_errors))
    written_rows = rows.filter(pl.col("clip_path").is_in(list(files.list_files(directory))))
    if missing_count := len(rows) - len(written_rows):
        reasons = format_truncated_list(dict.fromkeys(errors or ["the video is no longer in the source"]), 3)
        _log.warning("Omitted %s without a clip: %s.", format_count(missing_count, "row[s]"), reasons)
    label = pl.col("concept").cast(pl.Enum(run.model_concepts)).to_physical().cast(pl.Int64)
    return written_rows.select("file_name", *COLUMNS, label=label)


def _delete_obsolete_files(directory: str, current_paths: set[str]) -> None:
    for path in files.list_files(directory).keys() - current_paths:
        if _EXPORTED_FILE.fullmatch(path):
            files.delete_file(files.join(directory, path))
    for name in _DIRECTORIES:
        files.delete_if_empty(files.join(directory, name))


def _write_metadata(location: str, rows: pl.DataFrame, concept_names: list[str]) -> None:
    """Write a split's table. `datasets` reads the type of `label` from the `huggingface` key of its schema."""
    features = {"label": {"_type": "ClassLabel", "names": concept_names}}
    write_table(location, [rows], {"huggingface": json.dumps({"info": {"features": features}})})


def write_directory(run: RunResults, rows: pl.DataFrame, directory: str) -> int:
    """Write each split's clips and its metadata.parquet into a subdirectory, and return the number of clips."""
    existing_paths = files.list_files(directory)
    if (existing_paths and _EXPORT_MARKER not in existing_paths) or files.stat(directory):
        raise InputError(f"{directory} is not empty, and is not an earlier export. Choose a new directory.")
    files.write_json(files.join(directory, _EXPORT_MARKER), {})
    rows = _write_missing_clips(run, rows, directory)
    current_paths = set(rows.select(_CLIP_PATH).to_series())
    split_names = []
    for split, name in _SPLIT_DIRECTORIES.items():
        if len(split_rows := rows.filter(split=split)):
            _write_metadata(files.join(directory, name, "metadata.parquet"), split_rows, run.model_concepts)
            current_paths.add(f"{name}/metadata.parquet")
            split_names.append(name)
    write_directory_card(run, rows, directory, split_names)
    _delete_obsolete_files(directory, current_paths)
    return len(rows)


def _write_shard(clip_directory: str, shard: tuple[str, pl.DataFrame]) -> None:
    location, rows = shard
    with files.open_atomic(location) as file, tarfile.open(fileobj=file, mode="w") as archive:
        # Loaders infer a column's type from the first few samples, so no string may be null.
        for row in rows.with_columns(pl.col(pl.String).fill_null("")).iter_rows(named=True):
            name = row.pop("file_name")
            contents = {name: files.read(files.join(clip_directory, _SPLIT_DIRECTORIES[row["split"]], name))}
            contents[name.removesuffix("mp4") + "json"] = json.dumps(row, ensure_ascii=False).encode()
            contents[name.removesuffix("mp4") + "cls"] = str(row["label"]).encode()
            for member, content in contents.items():
                header = tarfile.TarInfo(member)
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))


def write_shards(run: RunResults, rows: pl.DataFrame, location: str) -> int:
    """Write NAME.tar, or for many clips NAME-00000.tar and so on, and return the number of clips."""
    directory = files.get_parent(location)
    tar_name = files.get_name(location)
    marker = files.join(directory, f".{tar_name}{_EXPORT_MARKER}")  # lists the shards
    clip_directory = files.join(directory, f".{tar_name}.clips")
    earlier_names = set(files.read_json(marker) or ())
    shard_count = math.ceil(len(rows) / _CLIPS_PER_SHARD)
    names = [tar_name] if shard_count <= 1 else [f"{tar_name[:-4]}-{index:05d}.tar" for index in range(shard_count)]
    if conflicts := [name for name in names if name not in earlier_names and files.stat(files.join(directory, name))]:
        raise InputError(f"{format_truncated_list(conflicts)} exists and is not an earlier export. Use a new name.")
    files.write_json(marker, sorted(earlier_names | set(names)))
    rows = _write_missing_clips(run, rows, clip_directory).sort("file_name")  # the names are hashes, so this shuffles
    size = math.ceil(len(rows) / len(names))
    shards = [(files.join(directory, name), rows.slice(index * size, size)) for index, name in enumerate(names)]
    list(run.scanner.executor.map_items(functools.partial(_write_shard, clip_directory), shards, len(shards) > 8))
    for name in earlier_names - set(names):
        files.delete_file(files.join(directory, files.get_name(name)))
    files.write_json(marker, names)
    write_shard_card(run, rows, location, names)
    _delete_obsolete_files(clip_directory, set())
    files.delete_if_empty(clip_directory)
    if len(names) > 1:
        _log.warning("The clips are in %d shards, from %s to %s.", len(names), names[0], names[-1])
    return len(rows)
