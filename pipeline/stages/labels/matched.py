"""Pseudo labels from matching the concepts in the videos' text."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pipeline.data.catalog.fitted_artifact import FittedArtifact
from pipeline.data.catalog.rows import gather_rows, hash_ids
from pipeline.data.catalog.shard_planning import ShardInputs
from pipeline.data.catalog.sharded_artifact import ShardedArtifact, ShardTask, ShardWriteResult, commit_shards
from pipeline.labeling.settings import DEFAULT_MODEL, MATCHERS, MatcherSettings
from pipeline.labeling.spans import find_spans
from pipeline.readers.concepts import Concept
from pipeline.readers.metadata import BASIC_TEXT_FIELDS, EXTRA_TEXT_FIELDS
from pipeline.stages.labels.rows import REVISION, VERSION, create_label_rows
from pipeline.stages.stage import Context
from pipeline.storage.artifact import Artifact, ManifestEntry, read_bytes, read_frame
from pipeline.storage.hashing import combine_hashes, hash_to_key
from pipeline.storage.output import Writer

_MAX_IN_PROCESS_VIDEOS = 100_000  # word matching handles this many before Ray's workers have started
_MAX_FITTING_VIDEOS = 100_000
_MAX_MATCHED_BYTES = 1 << 25
_KEYED_MODEL = "sentence-transformers/all-mpnet-base-v2"  # replaces the default in the key of a matcher without a model
_EMBEDDING_WEIGHTS_VERSION = 2  # a fitted embedding matcher holds some of those weights
_UNFITTED = "to be fitted"  # the matcher's identity before it is fitted; nothing is stored under that key

type Matcher = Callable[[pl.DataFrame], pl.DataFrame]


@dataclass(frozen=True)
class _ShardMatcher:
    concepts: tuple[Concept, ...]
    settings: MatcherSettings
    fitted_location: str | None
    vgg_weights: tuple[str | None, str | None] | None  # VGG-16's weights and revision, for ImageNet labels

    def __call__(self, item: tuple[ShardTask, str, str | None]) -> ShardWriteResult:
        task, text_location, rgb_location = item
        texts = read_frame(text_location)
        texts = texts if len(task.row_indices) == len(texts) else texts[task.row_indices]
        if self.vgg_weights and rgb_location:
            from pipeline.labeling.imagenet import predict_image_labels

            vectors = read_frame(rgb_location, ["rgb"])["rgb"].to_numpy()[task.row_indices]
            texts = texts.with_columns(
                pl.col("image_labels").fill_null(predict_image_labels(vectors, *self.vgg_weights))
            )
        pairs = match_texts(_build_matcher(self.concepts, self.settings, self.fitted_location), texts, self.settings)
        # Subtitle cues are many and short, so every method matches them by their words.
        spans = find_spans(texts, pairs, lambda cues: _build_word_matcher(self.concepts)(cues))
        return task.write(create_label_rows(hash_ids(texts["id"]), pairs, spans))


def match_texts(matcher: Matcher, texts: pl.DataFrame, settings: MatcherSettings) -> pl.DataFrame:
    """Return row, concept and confidence of the pseudo labels of `texts`, which has every text field and `language`."""
    extra_weights = {(name,): getattr(settings, name) for name in EXTRA_TEXT_FIELDS if texts[name].count()}
    matches = pl.concat(
        _match_in_batches(matcher, texts.select(*fields, "language")).with_columns(pl.col("confidence") * weight)
        for fields, weight in ({BASIC_TEXT_FIELDS: 1.0} | extra_weights).items()
        if weight
    )
    return matches.group_by("row", "concept").agg(pl.col("confidence").sum()).filter(pl.col("confidence") > 0)


def _match_in_batches(matcher: Matcher, texts: pl.DataFrame) -> pl.DataFrame:
    """Return `matcher(texts)`, from batches of bounded size, since tokenizing takes several times the text's memory."""
    byte_counts = texts.select(pl.sum_horizontal(pl.all().cast(pl.String).str.len_bytes()).cast(pl.Int64)).to_series()
    batch_indices = byte_counts.cum_sum().to_numpy() // _MAX_MATCHED_BYTES
    starts = [0, *(np.flatnonzero(np.diff(batch_indices)) + 1).tolist()]
    bounds = itertools.pairwise([*starts, len(texts)])
    return pl.concat(matcher(texts[start:end]).with_columns(pl.col("row") + start) for start, end in bounds)


@functools.lru_cache(1)
def _build_word_matcher(concepts: tuple[Concept, ...]) -> Matcher:
    return importlib.import_module(MATCHERS["exact"]).WordMatcher(concepts)


@functools.lru_cache(1)
def _build_matcher(concepts: tuple[Concept, ...], settings: MatcherSettings, fitted_location: str | None) -> Matcher:
    fitted = read_bytes(fitted_location) if fitted_location else None
    return importlib.import_module(MATCHERS[settings.method]).build_matcher(concepts, settings, fitted)


def _get_rgb_features(context: Context) -> ShardedArtifact | None:
    """Return the features that ImageNet labels are predicted from, if the job uses those labels."""
    return context.feature_store.features["rgb"] if context.job.matcher.imagenet else None


def _compute_key(context: Context) -> str:
    """Return a hash of the concepts and the matcher's settings."""
    settings = context.job.matcher
    concepts = [(concept.name, concept.synonyms, concept.exclude) for concept in context.concepts]
    identity = settings.model_dump() | {"model": context.output.checksum.identify_model(settings.model)}
    if settings.method == "embedding":
        identity["weights"] = _EMBEDDING_WEIGHTS_VERSION
    elif settings.model == DEFAULT_MODEL:
        identity["model"] = _KEYED_MODEL
    rgb = _get_rgb_features(context)
    return hash_to_key(VERSION, concepts, identity, rgb and rgb.key)


def _open_fitted_matcher(context: Context) -> FittedArtifact | None:
    if context.job.matcher.method == "exact":
        return None
    artifact = context.output.open_artifact(f"fitted/{_compute_key(context)}", ManifestEntry)
    return FittedArtifact(context.catalog, artifact)


def _plan_rows(context: Context, key: str) -> ShardedArtifact:
    catalog = context.catalog
    video_column = "input" if context.job.matcher.imagenet else "id_hash"

    def hash_rows(shard: str) -> np.ndarray:
        rows = catalog.get_shard_rows(shard)
        return combine_hashes(rows[video_column].to_numpy(), rows["text"].to_numpy())

    inputs = ShardInputs(lambda shard: catalog.shards[shard].text_digest, hash_rows, REVISION)
    return context.plan_rows("labels", key, inputs)


def plan_labels(context: Context) -> tuple[ShardedArtifact, list[Artifact[Any]]]:
    """Return the labels with their tasks, and the artifacts that they need."""
    key = _compute_key(context)
    if fitted := _open_fitted_matcher(context):
        key = hash_to_key(key, _UNFITTED if fitted.get_stale_reason("labels", context.policy) else fitted.identity)
    labels = _plan_rows(context, key)
    return labels, [labels.artifact, fitted.artifact] if fitted else [labels.artifact]


def _map_items[Item, Result](
    context: Context, function: Callable[[Item], Result], items: list[Item], in_process: bool, cpus: int = 1
) -> Iterator[Result]:
    if context.job.matcher.method == "embedding":
        return context.executor.map_on_device(function, items, in_process, cpus)
    return context.executor.map_items(function, items, not in_process, cpus)


def _fit_matcher(context: Context, rows: pl.DataFrame) -> bytes:
    settings = context.job.matcher
    texts = gather_rows(context.catalog.texts.get_locations(), rows["place"], list(BASIC_TEXT_FIELDS))
    fit = functools.partial(importlib.import_module(MATCHERS[settings.method]).fit, context.concepts, settings)
    [content] = _map_items(context, fit, [texts], in_process=True, cpus=16)
    return content


def write_labels(context: Context, labels: ShardedArtifact, writer: Writer) -> ShardedArtifact:
    """Compute the stale rows and return the labels, which have a new key if the matcher had to be fitted."""
    settings = context.job.matcher
    fitted = _open_fitted_matcher(context)
    if fitted and fitted.get_stale_reason("labels", context.policy):
        with context.timings.track_task("fitting the matcher", 1, "matchers"):
            fitted.fit(_MAX_FITTING_VIDEOS, "bin", functools.partial(_fit_matcher, context), writer)
        labels = _plan_rows(context, hash_to_key(_compute_key(context), fitted.identity))
    rgb = _get_rgb_features(context)
    vgg_weights = (context.job.features["rgb"].weights, rgb.artifact.metadata["revision"]) if rgb else None
    matcher = _ShardMatcher(tuple(context.concepts), settings, fitted.location if fitted else None, vgg_weights)
    items = [
        (task, context.catalog.texts.get_location(shard), rgb.artifact.get_location(shard) if rgb else None)
        for shard, task in labels.tasks.items()
    ]
    video_count = labels.stats.computed_count
    in_process = video_count <= _MAX_IN_PROCESS_VIDEOS // (1 if settings.method == "exact" else 20)
    with context.timings.track_task("labels", video_count) as advance:
        commit_shards([labels], _map_items(context, matcher, items, in_process), writer, advance)
    return labels
