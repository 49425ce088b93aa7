"""The base class of sources of precomputed features. A subclass scans and reads the files of one format."""

import abc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import polars as pl

from pipeline.errors import InputError, format_truncated_list
from pipeline.models.timeline import Samples
from pipeline.readers.source import SOURCE_SCHEMA, STAT_COLUMNS, Listing, ReadContext, SourceContents
from pipeline.storage import files
from pipeline.storage.hashing import combine_hashes, hash_strings

MAX_IN_PROCESS_BYTES = 1 << 26  # reading this much takes less time than starting workers
SHARDS_PER_TASK = 4  # of a large import, so that their writes overlap
FeatureArrays = dict[str, np.ndarray]  # by modality, (row_count, feature_dim) float32; zeros where a row lacks it


def map_overlapped[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return the results in order, from two threads: one computes while the other waits for a sync or an upload."""
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, items))


def allocate_features(row_count: int, feature_dims: dict[str, int]) -> FeatureArrays:
    return {name: np.zeros((row_count, feature_dim), np.float32) for name, feature_dim in feature_dims.items()}


@dataclass(frozen=True)
class FileScan:
    """A file's videos, without their features."""

    ids: pl.Series
    fingerprints: np.ndarray  # (video_count,) uint64
    feature_dims: list[tuple[str, int]]  # every (modality, feature_dim) that occurs; 0 where a row lacks the modality
    ground_truth: pl.Series | None = None  # each video's indices into a vocabulary
    notes: list[str] = field(default_factory=list)  # for the user, on ignored columns
    offsets: np.ndarray | None = None  # of each video's first row, if a video may have several

    @property
    def first_offsets(self) -> np.ndarray:
        return np.arange(len(self.ids)) if self.offsets is None else self.offsets


def _build_rows(path: str, stat: files.Stat, scan: FileScan) -> pl.DataFrame:
    inputs = combine_hashes(hash_strings(scan.ids.to_list()), scan.fingerprints)
    rows = pl.DataFrame({"id": scan.ids, "input": inputs, "offset": scan.first_offsets})
    rows = rows.with_columns(
        path=pl.lit(path), size=stat.size, mtime=stat.mtime, probe=None, sound=None, truth=scan.ground_truth
    )
    return rows.select(*SOURCE_SCHEMA).cast(SOURCE_SCHEMA)


@dataclass(frozen=True)
class FeatureSource(abc.ABC):
    location: str
    has_videos: ClassVar[bool] = False
    has_ground_truth: ClassVar[bool] = False
    file_description: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]  # a directory's other files are ignored

    @abc.abstractmethod
    def scan_file(self, location: str) -> FileScan: ...

    @abc.abstractmethod
    def read_features(self, location: str, offsets: np.ndarray, out: FeatureArrays, rows: np.ndarray) -> None:
        """Copy the file's records at `offsets` into `rows` of the zeroed arrays `out`."""

    def read_samples(self, location: str, offsets: np.ndarray, feature_dims: dict[str, int]) -> dict[str, Samples]:
        """Return the timed samples of the records at `offsets`, for the modalities that have any."""
        return {}

    def read_and_pool_samples(
        self, location: str, offsets: np.ndarray, out: FeatureArrays, rows: np.ndarray
    ) -> dict[str, Samples]:
        """Return `read_samples`, and overwrite `rows` of `out` with the means of the records that have samples."""
        samples_by_modality = self.read_samples(location, offsets, {name: out[name].shape[1] for name in out})
        for name, samples in samples_by_modality.items():
            out[name][rows[samples.counts > 0]] = samples.average_by_video(samples.vectors)[samples.counts > 0]
        return samples_by_modality

    def read_metadata(self, listing: Listing) -> Iterator[pl.DataFrame]:
        return iter(())

    def list_files(self) -> Listing:
        root, stats = files.find_files(self.location)
        paths = sorted(stats)
        if root == self.location:
            paths = [path for path in paths if path.lower().endswith(self.suffixes)]
            paths = [path for path in paths if not files.get_name(path).startswith((".", "_"))]
        return Listing(root, {path: stats[path] for path in paths})

    def _scan_changed_files(
        self, listing: Listing, known: pl.DataFrame, context: ReadContext
    ) -> Iterator[tuple[str, FileScan]]:
        known_files = known.unique(STAT_COLUMNS)
        changed = listing.to_frame().join(known_files, on=STAT_COLUMNS, how="anti")
        # A file with only a new mtime was probably copied, which does not justify starting Ray.
        use_ray = changed.join(known_files, on=["path", "size"], how="anti")["size"].sum() > MAX_IN_PROCESS_BYTES
        groups = changed.group_by(pl.col("size").cum_sum() // MAX_IN_PROCESS_BYTES).agg("path")["path"].to_list()
        root = listing.root  # so that the closure does not capture the listing

        def scan_group(paths: list[str]) -> dict[str, FileScan]:
            return {path: self.scan_file(files.join(root, path)) for path in paths}

        with context.timings.track_task("catalog", len(changed), "files") as advance:
            for scans in context.executor.map_items(scan_group, groups, use_ray):
                yield from scans.items()
                advance(len(scans))

    def identify_videos(
        self, listing: Listing, known: SourceContents, limit: int | None, context: ReadContext
    ) -> SourceContents:
        present = known.rows.filter("present")
        unchanged = present.join(listing.to_frame(), on=STAT_COLUMNS, how="semi").select(*SOURCE_SCHEMA)
        feature_dims = dict(known.feature_dims) if len(unchanged) else {}
        notes = list(known.notes) if len(unchanged) else []
        batches = [unchanged]
        for path, scan in self._scan_changed_files(listing, present, context):
            for name, size in scan.feature_dims:
                if size and feature_dims.setdefault(name, size) != size:
                    raise InputError(f"{path}: {name} has rows of {size} values and rows of {feature_dims[name]}.")
            batches.append(_build_rows(path, listing.files[path], scan))
            notes += scan.notes
        rows = pl.concat(batches).sort("path", "offset")
        if len(duplicate_ids := rows["id"].filter(rows["id"].is_duplicated()).unique(maintain_order=True)):
            raise InputError(
                f"Duplicate ids in {listing.root}: {format_truncated_list(duplicate_ids)}. Rows that are a video's "
                "segments need columns `start` and `end` in seconds, and must be in one file."
            )
        if len(rows) and not feature_dims:
            raise InputError(f"No row in {listing.root} has features.")
        descending_dims = dict(sorted(feature_dims.items(), key=lambda item: (-item[1], item[0])))
        return SourceContents(rows, descending_dims, list(dict.fromkeys(notes)))
