"""The score statistics of a job without ground truth, from a bounded sample of shards."""

from collections.abc import Iterator

import numpy as np

from pipeline.data.catalog.pair_files import read_label_pairs
from pipeline.data.feature_store.scoring import create_scorer
from pipeline.data.feature_store.store import FeatureShard, FeatureStore
from pipeline.evaluation import histograms
from pipeline.evaluation.statistics import ScoreStatistics, find_top_errors, summarize_scores
from pipeline.models.stored import StoredModel
from pipeline.readers.annotations.pairs import find_model_columns
from pipeline.stages.stage import Context
from pipeline.storage.hashing import hash_to_key

_MAX_SEGMENTS = 50_000  # that are read
_MAX_SCORES = 50_000_000


def _sample_shards(store: FeatureStore, concept_count: int) -> Iterator[FeatureShard]:
    """Yield the evaluated part of random shards, until their whole size reaches the limits."""
    sizes = {shard.name: shard.segment_count for shard in store.list_shards("all")}
    remaining_count = min(_MAX_SEGMENTS, _MAX_SCORES // concept_count)
    for shard in sorted(store.list_shards(store.evaluated_split), key=lambda shard: hash_to_key(shard.name)):
        yield shard
        remaining_count -= sizes[shard.name]
        if remaining_count <= 0:
            return


def summarize_sample(context: Context, stored: StoredModel) -> ScoreStatistics:
    """Return histograms of the scores, and the confusions among the pseudo labels of test videos.

    Those labels miss too many true pairs to measure a precision or a reliability.
    """
    concepts = stored.description["concepts"]
    store = context.feature_store.select_modalities(stored.description["modalities"])
    columns = find_model_columns(context.concepts, concepts)
    labels = context.labels
    scorer = create_scorer(stored.directory)
    counts = np.zeros((len(concepts), histograms.BIN_COUNT), np.int64)
    top_errors = []
    for shard in _sample_shards(store, len(concepts)):
        for videos, logits in scorer([shard]):
            counts += histograms.count_columns(logits)
            if labels and not labels.tasks and shard.split == "test":
                pairs = read_label_pairs(labels, shard.name).join(videos.with_row_index("row"), on="place")
                pairs = pairs.select("row", column=columns.gather(pairs["concept"])).drop_nulls()
                top_errors.append(find_top_errors(logits, pairs["row"].to_numpy(), pairs["column"].to_numpy()))
    return summarize_scores(counts, top_errors)
