"""The stored state of the last model, and the choice between updating it and refitting."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import torch

from pipeline.data.catalog.rows import ROW_BITS
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.data.feature_store import growth
from pipeline.data.feature_store.store import FeatureShard, FeatureStore
from pipeline.data.feature_store.training_reader import is_in_training_fraction
from pipeline.errors import format_count
from pipeline.models.publication import is_superseded
from pipeline.models.stored import StoredModel
from pipeline.stages.stage import Context
from pipeline.storage.artifact import Artifact, ManifestEntry, read_bytes, write_bytes
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.metadata import UpdateStateMetadata
from pipeline.storage.state import decode_state, encode_state
from pipeline.training.cotraining.update import STATE_TYPES, Increment
from pipeline.training.data import Selection, TrainingData

_FILE_NAMES = {"frozen", "statistics"}
# A full refit is required once a concept's labels have grown by this fraction plus this margin.
_MAX_CONCEPT_GROWTH = 0.5
_CONCEPT_GROWTH_MARGIN = 20


class RefitRequired(Exception):
    """The stored state cannot be updated. The message says why."""


@dataclass(frozen=True)
class StateFiles:
    """Loads the stored update state in a training worker, and saves the next one."""

    directory: str
    metadata: UpdateStateMetadata

    def load_state(self, device: torch.device) -> dict[str, Any]:
        locations = Artifact(self.directory, ManifestEntry).get_locations()
        return {name: decode_state(read_bytes(location), STATE_TYPES, device) for name, location in locations.items()}

    def save_state(self, state: dict[str, Any], check_lease: Callable[[], None]) -> None:
        artifact = Artifact(self.directory, ManifestEntry)
        for name, value in state.items():
            artifact.put_entry(name, write_bytes(self.directory, name, "safetensors", encode_state(value, STATE_TYPES)))
        artifact.update_metadata(**self.metadata)
        check_lease()
        artifact.save()


def _convert_selection(table: pl.DataFrame) -> Selection:
    weight, history, score, easiness = (
        table[name].fill_null(0).to_numpy() for name in ("weight", "history", "score", "easiness")
    )
    votes = {column.name.removeprefix("vote."): column.to_numpy() for column in table.select(r"^vote\..*$")}
    return Selection(weight, history, 2, score, easiness, votes)


@dataclass(frozen=True)
class UpdatePlanner:
    context: Context
    feature_store: FeatureStore
    data: TrainingData
    concepts: list[str]
    artifact: Artifact[ManifestEntry, UpdateStateMetadata]

    @property
    def _inputs(self) -> list[ShardedArtifact]:
        assert self.context.labels
        return [*self.feature_store.features.values(), self.context.labels]

    @property
    def _layout_key(self) -> str:
        data = self.data
        return hash_to_key(self.concepts, list(data.feature_dims), list(data.prompts), data.spans is None)

    def _count_labels(self) -> np.ndarray:
        return np.bincount(self.data.pairs.concept, minlength=self.data.concept_count)

    def describe_state(self, model_key: str, is_update: bool) -> StateFiles:
        context = self.context
        inputs = growth.compute_prefix_keys(context.catalog, self._inputs)[-1]
        metadata: UpdateStateMetadata = {"model": model_key, "inputs": inputs}
        full_fit_metadata: UpdateStateMetadata = {
            "annotations": context.annotation_key,
            "layout": self._layout_key,
            "video_count": growth.count_training_videos(context.catalog),
            "label_counts": self._count_labels().tolist(),
        }
        return StateFiles(self.artifact.directory, metadata if is_update else metadata | full_fit_metadata)

    def _find_added_shards(self) -> list[str]:
        context = self.context
        metadata = self.artifact.metadata
        if self.artifact.entries.keys() != _FILE_NAMES or not StoredModel(context.output, metadata["model"]).exists:
            raise RefitRequired("the last model or its statistics are missing")
        if is_superseded(context.output, metadata["model"]):
            raise RefitRequired("the last model was held back or rolled back")
        if metadata["annotations"] != context.annotation_key:
            raise RefitRequired("the annotations have changed")
        shards = growth.find_added_shards(context.catalog, self._inputs, metadata["inputs"])
        if not shards:
            raise RefitRequired("an earlier training video was removed, or its features, labels or group have changed")
        if metadata["layout"] != self._layout_key:
            raise RefitRequired("a concept or a modality has its first example")
        if growth.has_outgrown(context.catalog, metadata["video_count"]):
            raise RefitRequired(f"the corpus has grown by more than {growth.MAX_GROWTH:.0%} since the last full fit")
        limits = (1 + _MAX_CONCEPT_GROWTH) * np.array(metadata["label_counts"]) + _CONCEPT_GROWTH_MARGIN
        for index in np.flatnonzero(self._count_labels() > limits):
            raise RefitRequired(f"'{self.concepts[index]}' has many more labels than at the last full fit")
        return shards

    def _align_selection(self, video_ids: pl.Series) -> pl.DataFrame:
        """Return the last model's selection with a row for each current pair, which is null for a new pair."""
        pairs = self.data.pairs
        duplicates = self.context.duplicates.dropped
        previous = StoredModel(self.context.output, self.artifact.metadata["model"]).read_selection()
        if len(duplicates):  # a new duplicate may have become the representative of an earlier video
            previous = previous.with_columns(pl.col("id").replace(duplicates["id"], duplicates["group"]))
            previous = previous.unique(["id", "concept"], keep="first", maintain_order=True)
        current = pl.DataFrame({"id": video_ids, "concept": pairs.concept.astype(np.int32)})
        aligned = current.join(previous, on=["id", "concept"], how="left", maintain_order="left")
        if aligned["mark"].count() < len(previous):
            raise RefitRequired("a group of duplicates has been split")
        if (aligned["mark"].fill_null(0).to_numpy() != pairs.annotation).any():
            raise RefitRequired("a new video is annotated")
        return aligned

    def _find_increment(self, video_ids: pl.Series) -> Increment:
        is_added = pl.col("place") >= int(self._find_added_shards()[0]) << ROW_BITS
        previous = self._align_selection(video_ids)
        is_new_pair = previous["mark"].is_null().to_numpy()
        videos = self.feature_store.list_usable_videos("train")
        videos = videos.filter(is_in_training_fraction(videos["id_hash"].to_numpy(), self.context.job.train.share))
        duplicates = self.context.duplicates
        repeated = duplicates.resolve_row_ids(duplicates.dropped).filter(~is_added)["representative"]
        new_row_ids = np.setdiff1d(videos.filter(is_added)["place"], repeated)
        row_ids = np.union1d(new_row_ids, self.data.pairs.row_id[is_new_pair])
        if not len(row_ids):  # trainers need a video to read; an earlier one adds nothing
            row_ids = videos["place"].head(1).to_numpy()
        return Increment(new_row_ids, row_ids, is_new_pair, _convert_selection(previous))

    def plan_update(self, video_ids: pl.Series, notes: list[str]) -> Increment | None:
        """Return what is new since the stored state, or None for a full fit. `video_ids` are those of the pairs."""
        if self.context.policy.is_forced("train") or not self.artifact.metadata:
            return None
        try:
            increment = self._find_increment(video_ids)
        except RefitRequired as reason:
            notes.append(f"The model was refitted on all training videos, because {reason}.")
            return None
        added = format_count(len(increment.new_row_ids), "new training video[s]")
        notes.append(f"The model was updated with {added}. `--force train` refits it on all of them.")
        return increment


def select_shards(store: FeatureStore, row_ids: np.ndarray) -> list[list[FeatureShard]]:
    """Return groups of the shards that hold `row_ids`, with all their other videos left out."""
    shards = []
    for shard in store.list_shards("train"):
        if (row_ids >> ROW_BITS == int(shard.name)).any():
            excluded = np.setdiff1d(store.catalog.get_shard_rows(shard.name)["place"], row_ids)
            shards.append([dataclasses.replace(shard, excluded_row_ids=tuple(excluded.tolist()))])
    return shards
