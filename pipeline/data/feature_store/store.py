"""The stored features of all modalities, read together shard by shard."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.duplicates import Duplicates
from pipeline.data.catalog.rows import ROW_BITS, format_shard_name, read_rows
from pipeline.data.catalog.samples import decode_timeline
from pipeline.data.catalog.sharded_artifact import OK, ShardedArtifact
from pipeline.models.timeline import Timeline
from pipeline.storage.artifact import read_columns, read_frame, read_row
from pipeline.training.settings import TEXT

Split = Literal["train", "test", "all"]
_GROUP_BYTES = 64e6


def _mask_split(rows: pl.DataFrame, split: Split, excluded_row_ids: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the catalog's `rows` that are active, in `split`, and not excluded."""
    is_active = rows["live"].to_numpy()
    is_test = rows["test"].to_numpy()
    if excluded_row_ids:
        is_active = is_active & ~np.isin(rows["place"].to_numpy(), excluded_row_ids)
    return is_active & {"train": ~is_test, "test": is_test, "all": True}[split]


@dataclass(frozen=True)
class FeatureShard:
    """Everything that a worker needs to read one split of one shard."""

    name: str
    catalog_rows: str | pl.DataFrame  # their location, or the rows themselves if they are not written yet
    locations: dict[str, str]  # by modality
    split: Split
    video_count: int  # an upper bound, since some videos may have no features
    excluded_row_ids: tuple[int, ...] = ()  # such as the duplicates that another video represents
    sample_count: int = 0  # over all rows, of the modality that has the most

    @property
    def segment_count(self) -> int:
        """An estimate of the number of segments that `read_timeline` returns."""
        return max(self.video_count, self.sample_count)

    def read_features(self) -> tuple[pl.DataFrame, dict[str, np.ndarray]]:
        """Return id, place, id_hash and group, and the features, of the videos that have some content modality."""
        frames = {name: read_frame(location, ["status", name]) for name, location in self.locations.items()}
        rows, frames = self._filter_rows(frames)
        return rows, {name: frame[name].to_numpy() for name, frame in frames.items()}

    def read_timeline(self) -> tuple[pl.DataFrame, Timeline]:
        """Return the same videos as `read_features`, with features by segment."""
        rows, frames = self._filter_rows({name: read_frame(location) for name, location in self.locations.items()})
        return rows, decode_timeline(frames)

    def _filter_rows(self, frames: dict[str, pl.DataFrame]) -> tuple[pl.DataFrame, dict[str, pl.DataFrame]]:
        rows = read_rows(self.catalog_rows).select("id", "place", "id_hash", "group", "live", "test")
        has_modality = [(frame["status"] == OK).to_numpy() for name, frame in frames.items() if name != TEXT]
        mask = np.any(has_modality, axis=0) & _mask_split(rows, self.split, self.excluded_row_ids)
        if not mask.all():
            rows = rows.filter(mask)
            frames = {name: frame.filter(mask) for name, frame in frames.items()}
        return rows.drop("live", "test"), frames


@dataclass(frozen=True)
class FeatureStore:
    """The split "train" has one video per duplicate group, "test" lacks those moved to training, and "all" has all."""

    catalog: Catalog
    features: dict[str, ShardedArtifact]  # by modality, with text last
    duplicates: Duplicates

    @property
    def feature_dims(self) -> dict[str, int]:
        return {name: modality.artifact.metadata["width"] for name, modality in self.features.items()}

    @property
    def evaluated_split(self) -> Split:
        """The split that is evaluated and exported: all videos if there are no test videos."""
        return "test" if self.catalog.totals.test_count > len(self.duplicates.moved) else "all"

    @property
    def segment_count(self) -> int:
        return max(
            [self.catalog.count_videos(), *(modality.totals.sample_count for modality in self.features.values())]
        )

    @property
    def has_times(self) -> bool:
        return any(modality.totals.sample_count for modality in self.features.values())

    @property
    def content(self) -> FeatureStore:
        return self.select_modalities(name for name in self.features if name != TEXT)

    def select_modalities(self, names: Iterable[str]) -> FeatureStore:
        return FeatureStore(self.catalog, {name: self.features[name] for name in names}, self.duplicates)

    def get_file_names(self, shard: str) -> list[str]:
        """Return the name of each modality's file for `shard`, which includes the checksum of its content."""
        return [modality.get_entry(shard).file_name for modality in self.features.values()]

    def get_identity(self, split: Split) -> list[object] | None:
        """Return the input to a cache key for the split's features, or None while some are not computed."""
        splits = ("train", "test") if split == "all" else (split,)
        features = [
            (name, modality.compute_identity(part)) for name, modality in self.features.items() for part in splits
        ]
        duplicates = [] if split == "all" else self.duplicates.compute_identity(split)
        if duplicates is None or any(identity is None for _, identity in features):
            return None
        digests = {"train": self.catalog.totals.train_digest, "test": self.catalog.totals.test_digest}
        return [features, [digests[part] for part in splits], *duplicates]

    def get_training_identity(self, labels: ShardedArtifact) -> list[object] | None:
        """Return the input to a cache key for the training features and `labels`, or None while they are incomplete."""
        identities: list[object] = [self.get_identity("train"), labels.compute_identity("train")]
        return None if None in identities else identities

    def list_shards(self, split: Split) -> list[FeatureShard]:
        shards = []
        for shard, entry in self.catalog.active_shards.items():
            counts = {
                "train": entry.active_count - entry.test_count,
                "test": entry.test_count,
                "all": entry.active_count,
            }
            excluded = self.duplicates.get_excluded_row_ids(shard, split)
            if video_count := counts[split] - len(excluded):
                locations = {name: modality.artifact.get_location(shard) for name, modality in self.features.items()}
                sample_count = max(
                    (modality.get_entry(shard).sample_count for modality in self.features.values()), default=0
                )
                rows = self.catalog.get_row_source(shard)
                shards.append(FeatureShard(shard, rows, locations, split, video_count, excluded, sample_count))
        return shards

    def group_shards(
        self, split: Split, group_bytes: float = _GROUP_BYTES, shard_names: Collection[str] | None = None
    ) -> list[list[FeatureShard]]:
        """Return the shards, or those in `shard_names`, in groups of about `group_bytes`, one group per task."""
        groups: list[list[FeatureShard]] = []
        byte_count = group_bytes
        for shard in self.list_shards(split):
            if shard_names is not None and shard.name not in shard_names:
                continue
            if byte_count >= group_bytes:
                groups.append([])
                byte_count = 0
            groups[-1].append(shard)
            byte_count += 4 * sum(self.feature_dims.values()) * shard.segment_count
        return groups

    def read_timeline(self, row_id: int) -> Timeline | None:
        """Return one video's timeline, or None if it has no features."""
        shard_number, row = divmod(row_id, 1 << ROW_BITS)
        shard = format_shard_name(shard_number)
        frames = {
            name: read_row(modality.artifact.get_location(shard), row) for name, modality in self.features.items()
        }
        return decode_timeline(frames) if any(frame["status"].item() == OK for frame in frames.values()) else None

    def list_usable_videos(self, split: Split) -> pl.DataFrame:
        """Return place, id_hash and group of the videos that `read_features` returns, without reading any features."""
        frames = [self.catalog.get_all_rows().clear()]
        modalities = self.content.features.values()
        for shard, entry in self.catalog.active_shards.items():
            rows = self.catalog.get_shard_rows(shard)
            mask = _mask_split(rows, split, self.duplicates.get_excluded_row_ids(shard, split))
            if not any(modality.get_entry(shard).ok_count == entry.active_count for modality in modalities):
                statuses = [read_columns(modality.artifact.get_location(shard), ["status"]) for modality in modalities]
                mask = mask & np.any([(frame["status"] == OK).to_numpy() for frame in statuses], axis=0)
            frames.append(rows.filter(mask))
        return pl.concat(frames).select("place", "id_hash", "group")


def read_shard_group(shards: list[FeatureShard]) -> tuple[pl.DataFrame, dict[str, np.ndarray]]:
    """Return the concatenated results of `FeatureShard.read_features`."""
    if len(shards) == 1:
        return shards[0].read_features()
    rows, features = zip(*(shard.read_features() for shard in shards), strict=True)
    return pl.concat(rows), {name: np.concatenate([vectors[name] for vectors in features]) for name in features[0]}
