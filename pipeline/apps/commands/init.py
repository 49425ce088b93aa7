"""Writes a job file to start from."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import polars as pl
import polars.selectors as cs

from pipeline.config.document import list_sibling_locations
from pipeline.errors import InputError, format_truncated_list
from pipeline.readers.concepts import read_concepts
from pipeline.readers.metadata import open_metadata
from pipeline.readers.tables.table_io import write_table
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.urls.url_list import UrlList, is_url_list
from pipeline.readers.videos import hub_layout
from pipeline.readers.videos.discovery import VideoListing, list_videos
from pipeline.storage import files
from pipeline.storage.hub.client import convert_web_url, is_hub_uri
from pipeline.storage.hub.snapshots import expire_revisions

_TEMPLATE = """\
# Run with `webly run {name}`. Paths are relative to this file, and may be s3://, gs:// or hf:// URIs.
{source}
{concepts}  # one name per line, or a table with concept, synonyms and exclude
{metadata}
output: {output}

# limit: 1000            # try a stable random subset first; the full run reuses its features
# holdout: 0.2           # use the videos of this fraction of the uploaders for testing
# truth: truth.csv       # id, concept: only evaluation reads it
# features:
#   rgb: {{encoder: siglip2, every: 2}}  # or vgg16, or any transformers model
#   audio: false
# resources: {{cpus: 8, gpus: 1}}        # an upper limit; the default is all that are available
# train:
#   method: auto         # or mmco, which solves with online WELL
"""
_METADATA_HINT = "# metadata: metadata.csv  # id, title, description, tags; the default is sidecars or file names"
_URL_HINTS = """
# budget: 1000           # download only this many videos, selected by the titles in the list
# allow_private_urls: true  # also download from loopback and private networks"""
_URL_LIST_FORMAT = "a text file with one http(s) URL per line, or a table with a `url` column"
_STORAGE_SCHEMES = ("s3", "gs", "gcs", "hf", "file", "hdfs", "viewfs", "abfs", "abfss")  # as pyarrow names them
_WEB_ADDRESS = re.compile(r"(?i)https?://|(www\.[\w.-]+|youtu\.be|[\w.-]+\.(com|org|net|tv|co))/.")
_MAX_SPLIT_COUNT = 16  # subdirectories that are searched for a metadata table


def _choose_output_name(job_file: Path) -> str:
    """Return a directory name beside `job_file` that does not exist and that no other job file there uses."""
    base_name = "out" if job_file.stem == "job" else f"out-{job_file.stem}"
    used_paths = list_sibling_locations(job_file, "output")
    names = itertools.chain([base_name], (f"{base_name}-{number}" for number in itertools.count(2)))
    paths = (os.path.abspath(job_file.parent / name) for name in names)
    return os.path.basename(next(path for path in paths if path not in used_paths and not os.path.lexists(path)))


def _find_metadata_table(listing: VideoListing, job_file: Path) -> str | None:
    """Return the table beside the videos, as `export dataset` and Hugging Face name it.

    The Parquet tables of several split directories are joined into one beside `job_file`.
    """
    for name in hub_layout.TABLE_NAMES:
        if files.stat(path := files.join(listing.root, name)):
            return path
    split_names = sorted({path.partition("/")[0] for path, _ in listing.videos.values() if "/" in path})
    paths = {name: files.join(listing.root, name, "metadata.parquet") for name in split_names[:_MAX_SPLIT_COUNT]}
    tables = [
        pl.read_parquet(files.read(path)).with_columns(
            cs.by_name("file_name", require_all=False).str.replace("^", f"{name}/")
        )
        for name, path in paths.items()
        if files.stat(path)
    ]
    joined_path = job_file.absolute().with_name(f"{job_file.stem}-metadata.parquet")
    if not tables:
        return None
    if joined_path.exists():
        raise InputError(f"{joined_path} already exists. Move it, or pass it with --metadata.")
    write_table(str(joined_path), [pl.concat(tables, how="diagonal_relaxed")])
    return str(joined_path)


def _make_absolute(location: str | os.PathLike) -> str:
    text = os.fspath(location)
    if files.is_uri(text) and files.redact_credentials(text) != text:
        raise InputError("A URI holds credentials. Set them in the environment (AWS_ACCESS_KEY_ID...).")
    return text if files.is_uri(text) else os.path.abspath(text)


def _check_source_argument(text: str) -> None:
    """Raise InputError if `text` is a web address, or another URI that no storage serves."""
    if _WEB_ADDRESS.match(text) and not os.path.exists(text):
        if uri := convert_web_url(text):
            raise InputError(f"That is the web page of a Hugging Face data set. Use `webly init {uri}`.")
        raise InputError(
            f"{files.redact_credentials(text)} is a single URL, and a job needs many videos. "
            f"List their URLs in {_URL_LIST_FORMAT}, and pass that file."
        )
    if files.is_uri(text) and (scheme := text.partition("://")[0]) not in _STORAGE_SCHEMES:
        raise InputError(f"Unsupported scheme {scheme}://: expected a local path, or an s3://, gs:// or hf:// URI.")


def _explain_missing_videos(location: str) -> str:
    if files.stat(location):
        return (
            f"{location} is not a video, a tar shard or a list of URLs, which is {_URL_LIST_FORMAT}. "
            "A table of titles goes with --metadata, and a table of features in a job file's `table` key."
        )
    if not files.is_directory(location):
        problem = "no video matches that pattern" if re.search(r"[*?\[]", location) else "it does not exist"
        return f"There are no videos at {location}: {problem}."
    paths = sorted(path for path in files.list_files(location) if not path.startswith("."))
    contents = f"Its files are {format_truncated_list(paths)}" if paths else "It is empty"
    return f"There are no videos at {location}: expected video files or uncompressed tar shards. {contents}."


def _inspect_urls(location: str) -> dict[str, Any]:
    url_list = UrlList(TableSpec(location))
    return {"source": "urls", "videos": len(url_list.rows), "notes": url_list.format_notes()}


def _inspect_videos(location: str, job_file: Path, has_metadata: bool) -> dict[str, Any]:
    listing = list_videos(location)
    if listing.is_empty:
        raise InputError(_explain_missing_videos(location))
    summary: dict[str, Any] = {
        "source": "videos",
        "videos": len(listing.files),
        "archives": len(listing.archives),
        "sidecars": len(listing.sidecars),
    }
    if has_metadata:
        return summary
    if is_hub_uri(location):  # every run finds a data set's tables by itself
        tables = list(hub_layout.find_tables(location))
        specs = (hub_layout.map_file_column(TableSpec(table)) for table in tables[:_MAX_SPLIT_COUNT])
        notes = dict.fromkeys(note for spec in specs for note in open_metadata(spec).format_notes())
        return summary | {"tables": len(tables), "notes": list(notes)}
    return summary | {"metadata": None if listing.sidecars else _find_metadata_table(listing, job_file)}


def init(
    videos: str | os.PathLike,
    concepts: str | os.PathLike | None = None,
    metadata: str | os.PathLike | None = None,
    job: str | os.PathLike = "job.yaml",
) -> dict[str, object]:
    """Write a job file for `videos`: a directory, a glob, an `hf://datasets/` URI, or a file that lists URLs.

    Return `job`, `source` (the job key), `metadata`, `notes`, and the counts of videos, archives, sidecars, tables
    (of an `hf://` data set) and concepts.
    """
    job_file = Path(job)
    if job_file.exists():
        raise InputError(f"{job_file} already exists. Move it, or choose another file with --job.")

    def format_path(location: str | os.PathLike) -> str:
        path = _make_absolute(location)
        return json.dumps(path if files.is_uri(path) else os.path.relpath(path, job_file.parent), ensure_ascii=False)

    expire_revisions()
    _check_source_argument(os.fspath(videos))
    location = _make_absolute(videos)
    names = read_concepts(_make_absolute(concepts)) if concepts else []
    has_urls = is_url_list(location)
    summary: dict[str, Any] = {"archives": 0, "sidecars": 0, "tables": 0, "notes": []}
    summary |= _inspect_urls(location) if has_urls else _inspect_videos(location, job_file, bool(metadata))
    metadata = metadata or summary.get("metadata")
    summary["notes"] += open_metadata(_make_absolute(metadata)).format_notes() if metadata else []
    text = _TEMPLATE.format(
        name=job_file.name,
        output=json.dumps(_choose_output_name(job_file), ensure_ascii=False),
        source=f"{summary['source']}: {format_path(videos)}{_URL_HINTS if has_urls else ''}",
        concepts=f"concepts: {format_path(concepts)}" if concepts else "# concepts: concepts.csv",
        metadata=f"metadata: {format_path(metadata)}" if metadata else _METADATA_HINT,
    )
    files.write(str(job_file), text.encode())
    return summary | {"job": str(job_file), "metadata": metadata and os.fspath(metadata), "concepts": len(names)}
