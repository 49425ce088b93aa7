"""The rows of `export features`."""

import logging
from collections.abc import Iterator

import polars as pl

from pipeline.apps.dataset.video_columns import SPLIT, get_relative_paths
from pipeline.data.catalog.rows import ROW_BITS
from pipeline.data.catalog.sharded_artifact import OK
from pipeline.data.feature_store.store import FeatureStore
from pipeline.errors import format_truncated_list
from pipeline.readers.features.feature_table import PRESENCE_PREFIX
from pipeline.storage.artifact import read_columns

_log = logging.getLogger(__name__)


def generate_feature_rows(store: FeatureStore, has_videos: bool) -> Iterator[pl.DataFrame]:
    """Yield id, title, split and path, each modality's vector, and `has_MODALITY`, which is false for placeholders."""
    catalog = store.catalog
    added_names = ["title", "split", "path", *(PRESENCE_PREFIX + name for name in store.features)]
    if conflicts := [name for name in added_names if name in store.features]:
        _log.warning("These columns hold the modalities of the same names: %s.", format_truncated_list(conflicts))
    for shard in store.list_shards("all"):
        rows, features = shard.read_features()
        indices = rows["place"] % (1 << ROW_BITS)
        videos = catalog.get_shard_rows(shard.name)[indices]
        paths = videos["path"] if has_videos else videos["path"].clear(len(videos))
        titles = read_columns(catalog.texts.get_location(shard.name), ["title"])["title"].gather(indices)
        metadata = videos.select("id", titles, SPLIT, get_relative_paths(paths, catalog.location))
        vectors = {name: pl.Series(name, values) for name, values in features.items()}
        flags = {
            PRESENCE_PREFIX + name: read_columns(location, ["status"])["status"].gather(indices) == OK
            for name, location in shard.locations.items()
        }
        yield metadata.with_columns(**vectors).with_columns(
            **{name: flags[name] for name in flags if name not in vectors}
        )
