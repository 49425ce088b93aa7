"""Conversion of format 1 to the current format. It happens in memory on every read, and rewrites no file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

# Outputs of format 1 do not record their default settings.
_SAMPLING = {"frames": 16, "clips": 2, "windows": 3, "seconds": 10, "pixels": "imagenet"}
_TEXT = {"encoder": "textcnn", "embeddings": "sentence-transformers/all-MiniLM-L6-v2", "tokens": 40}
FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "default": {
        "rgb": {"encoder": "vgg16"} | _SAMPLING,
        "motion": {"encoder": "xclip"} | _SAMPLING,
        "audio": {"encoder": "whisper"} | _SAMPLING,
        "text": _TEXT | {"widths": 2, "filters": 96, "hidden": 128, "epochs": 4},
    },
    "paper": {
        "rgb": {"encoder": "vgg16"} | _SAMPLING,
        "motion": {"encoder": "p3d199"} | _SAMPLING,
        "audio": {"encoder": "vggish"} | _SAMPLING,
        "text": _TEXT | {"widths": 8, "filters": 512, "hidden": 4096, "epochs": 5},
    },
}
_RENAMED_ENTRY_FIELDS = {
    "want": "made_from",
    "worded": "training_texts",
    "words": "text_state",
    "stored": "stored_texts",
    "all": "whole",
}
# Metadata keys that identify the artifacts with a stage revision: a catalog, model, evaluation or fitted artifact.
_VERSIONED_ARTIFACT_KEYS = {"stamp", "method", "metrics", "corpus"}
# Columns that were added later, with their values in older files.
_CATALOG_COLUMNS = {"probe": pl.lit(None, pl.UInt64), "sound": pl.lit(None, pl.String)}
_TEXT_COLUMNS = dict.fromkeys(("language", "url", "cues"), pl.lit(None, pl.String))
_SELECTION_COLUMNS = {"matched": pl.lit(True), "mark": pl.lit(0, pl.Int8)}


def migrate_manifest(metadata: dict[str, Any], entries: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a manifest's metadata and entries in the current format."""
    if metadata.keys() & _VERSIONED_ARTIFACT_KEYS:
        metadata = {"revision": 1} | metadata
    return metadata, {
        name: {_RENAMED_ENTRY_FIELDS.get(field, field): value for field, value in entry.items()}
        for name, entry in entries.items()
    }


def migrate_frame(directory_name: str, file_name: str, frame: pl.DataFrame) -> pl.DataFrame:
    """Return the content of an artifact's Parquet file with the current columns."""
    if directory_name == "catalog":
        frame = frame.rename({"key": "id_hash"}, strict=False)
        columns = _CATALOG_COLUMNS
    elif directory_name == "texts":
        columns = _TEXT_COLUMNS
    elif file_name.startswith("selection-"):
        columns = _SELECTION_COLUMNS
    else:
        return frame
    return frame.with_columns(**{name: value for name, value in columns.items() if name not in frame.columns})


def migrate_index_names(names: pa.Table) -> pa.Table:
    """Return the `names` table of a search index with `times`. In format 1, each video is one untimed segment."""
    if "times" in names.column_names:
        return names
    times = np.full(2 * len(names), np.nan, np.float32)
    return names.append_column("times", pa.LargeListArray.from_arrays(np.arange(0, len(times) + 1, 2), times))


def migrate_encoder_metadata(encoder: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return an encoder's metadata in the current format. It needs `encoder`, which a manifest does not record."""
    sampling = dict(metadata["sampling"])
    if "front_end" in sampling:
        sampling["front_end"] = sampling["front_end"].removeprefix("pipeline.encoders.spectra:")
    return {"reads_text": "xclip" in encoder} | dict(metadata) | {"sampling": sampling}
