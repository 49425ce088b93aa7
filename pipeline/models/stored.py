"""The models of an output: one directory per key."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pipeline.models.model import DESCRIPTION_FILE, Model, read_description
from pipeline.storage import files
from pipeline.storage.artifact import Artifact, ManifestEntry, read_frame, write_frame
from pipeline.storage.metadata import ModelMetadata
from pipeline.storage.output import Output

ZERO_SHOT_DIRECTORY = "zero-shot"  # the subdirectory of a model's directory that holds its zero-shot classifier


def _to_json_list(values: np.ndarray) -> list[float | None]:
    """Return the rounded values, with None for NaN."""
    return [None if np.isnan(value) else round(value, 6) for value in np.asarray(values, float).tolist()]


def store_model(
    directory: str,
    model: Model,
    selection: pl.DataFrame,
    per_concept: dict[str, np.ndarray],
    metadata: dict[str, Any],
    check_lease: Callable[[], None],
) -> None:
    """Write a model and its manifest. `selection` has id, concept (an index), confidence, weight, kept and `vote.*`."""
    check_lease()
    artifact = Artifact(directory, ManifestEntry)
    weights = model.save(directory)
    artifact.put_entry("weights", ManifestEntry(weights, *(files.stat(files.join(directory, weights)) or ())))
    artifact.put_entry("selection", write_frame(directory, "selection", selection))
    artifact.update_metadata(**metadata, concepts={name: _to_json_list(values) for name, values in per_concept.items()})
    artifact.save()


@dataclass(frozen=True)
class StoredModel:
    """A handle to `models/KEY`, which need not exist yet."""

    output: Output
    key: str

    @property
    def artifact(self) -> Artifact[ManifestEntry, ModelMetadata]:
        return self.output.open_artifact(f"models/{self.key}", ManifestEntry)

    @property
    def directory(self) -> str:
        return self.artifact.directory

    @property
    def exists(self) -> bool:
        description = files.read_json(files.join(self.directory, DESCRIPTION_FILE))
        return self.artifact.entries.keys() == {"weights", "selection"} and isinstance(description, dict)

    @property
    def description(self) -> dict[str, Any]:
        return read_description(self.directory)

    @property
    def zero_shot_directory(self) -> str | None:
        """The directory of the zero-shot classifier, a saved `Model`; None if it is absent or damaged."""
        directory = files.join(self.directory, ZERO_SHOT_DIRECTORY)
        description = files.read_json(files.join(directory, DESCRIPTION_FILE))
        if not isinstance(description, dict) or "weights" not in description:
            return None
        weights = files.join(directory, description["weights"])
        return directory if files.stat(weights) and files.compute_checksum(weights) in description["weights"] else None

    def get_learned_flags(self) -> dict[str, bool]:
        """Return, by concept name, whether training learned it. The result is empty if that was not recorded."""
        flags = self.artifact.metadata.get("concepts", {}).get("learned")
        if not flags or not self.exists:
            return {}
        return {name: bool(flag) for name, flag in zip(self.description["concepts"], flags, strict=True)}

    def list_concepts_not_learned(self) -> list[str]:
        return [name for name, is_learned in self.get_learned_flags().items() if not is_learned]

    def reopen_artifact(self) -> None:
        """Discard the cached manifest, after `store_model` has replaced it."""
        self.output.invalidate_artifact(f"models/{self.key}")

    def load(self) -> Model:
        return Model.load(self.directory)

    def read_selection(self) -> pl.DataFrame:
        """Return the training examples. `matched` is false for a pair that is only annotated."""
        return read_frame(self.artifact.get_location("selection"))
