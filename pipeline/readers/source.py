"""The interface of a source, which holds either videos or precomputed features."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import polars as pl
import xxhash

from pipeline.errors import InputError
from pipeline.runtime.executor import Executor
from pipeline.storage.directory_scan import Stat
from pipeline.storage.journal import Journal
from pipeline.storage.timings import Timings

STAT_COLUMNS = ["path", "size", "mtime"]  # a file is read again only if one of these changes
SOURCE_SCHEMA: Any = {
    "id": pl.String,
    "path": pl.String,  # relative to the source's root
    "size": pl.Int64,
    "mtime": pl.Int64,
    "offset": pl.Int64,  # the row index within a file of features
    "input": pl.UInt64,  # a hash of the id and the content's fingerprint; null if the file was not read
    "probe": pl.UInt64,  # a hash of more of the content, for local files
    "sound": pl.String,  # "EXTENSION SIZE MTIME" of a separate audio file
    "truth": pl.List(pl.Int32),  # the source's ground truth, as indices into a vocabulary
}
# The other columns of shards and exports, which a modality's name would collide with.
_RESERVED_NAMES = {"text", "concat", "id", "weight", "concept", "kept", "score", "input", "status", "reason", "digest"}


@dataclass(frozen=True)
class Listing:
    """A source's files, listed without reading them."""

    root: str
    files: dict[str, Stat]  # by path relative to `root`
    ids: list[str] = field(default_factory=list)  # of `files`, if each file is one video
    sidecars: dict[str, tuple[str, Stat]] = field(default_factory=dict)  # each video's first, by id
    notes: list[str] = field(default_factory=list)  # part of `digest`, so rewording one makes catalogs stale

    @property
    def is_empty(self) -> bool:
        return not self.files

    @property
    def digest(self) -> str:
        """A hash that changes whenever a file is added, removed or modified."""
        return xxhash.xxh3_64_hexdigest(repr((self.files, self.sidecars, self.notes)).encode())

    def to_frame(self) -> pl.DataFrame:
        rows = [(path, *stat) for path, stat in self.files.items()]
        return pl.DataFrame(rows, schema={name: SOURCE_SCHEMA[name] for name in STAT_COLUMNS}, orient="row")


@dataclass(frozen=True)
class SourceContents:
    """A source's videos, identified by their content."""

    rows: pl.DataFrame  # columns of SOURCE_SCHEMA
    feature_dims: dict[str, int] = field(default_factory=dict)  # of precomputed features, by modality
    notes: list[str] = field(default_factory=list)
    has_storage_error: bool = False  # a read failed, so the next run must retry it
    sidecars: dict[str, list[tuple[str, Stat]]] = field(default_factory=dict)  # inside archives, by id


@dataclass(frozen=True)
class ReadContext:
    """The parallelism, progress reporting and checkpointing for reading many files."""

    executor: Executor
    timings: Timings
    journal: Journal


class Source(Protocol):
    has_videos: ClassVar[bool]  # if False, it is a `FeatureSource`
    has_ground_truth: ClassVar[bool]
    file_description: ClassVar[str]  # for messages, such as "Parquet files"

    @property
    def location(self) -> str | list[str]:
        """A path or URI. Only a source of videos may have several."""

    def list_files(self) -> Listing: ...

    def identify_videos(
        self, listing: Listing, known: SourceContents, limit: int | None, context: ReadContext
    ) -> SourceContents:
        """Read the files that are new or modified since `known`. Those beyond `limit` may be left unread."""

    def read_metadata(self, listing: Listing) -> Iterator[pl.DataFrame]:
        """Yield any titles, uploaders and splits that the source's files hold."""


def check_modality_name(name: str) -> None:
    if name in _RESERVED_NAMES:
        raise InputError(f"Invalid modality name '{name}': it is reserved for another column. Rename it.")
    if not re.fullmatch(r"\w[\w .()+-]*", name):
        raise InputError(
            f"Invalid modality name '{name}': expected a letter, digit or underscore, "
            "followed by any of those, spaces and .()+-"
        )
