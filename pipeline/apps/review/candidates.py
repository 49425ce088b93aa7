"""Selects the videos to review for each concept, in two passes over the corpus. The result is cached per model."""

import functools
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.apps.review.run_results import RunResults
from pipeline.data.feature_store import candidates
from pipeline.data.feature_store.store import FeatureStore
from pipeline.evaluation.average_precision import compute_ranked_ap
from pipeline.models.model import compute_probabilities
from pipeline.models.normalizer import Normalizer
from pipeline.models.timeline import Features
from pipeline.storage.artifact import Artifact, ManifestEntry, read_frame, write_frame
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.metadata import CandidatesMetadata
from pipeline.storage.output import Output

CACHE_DIRECTORY = "surveys"
_CACHE_VERSION = 1
_STORED_TABLES = {  # to the field
    "examples": "examples",
    "figures": "concept_metrics",
    "accepted": "positive_pairs",
    "scores": "training_scores",
}
QUESTION_LOGIT = 2.0  # above 0, because a confirmed positive improves the model more than a confirmed negative
QUESTION_POOL_SIZE = 100  # videos per concept with a logit near QUESTION_LOGIT
_SECTION_SIZE = 40  # videos per section of a concept's page
MAX_LOGIT_THRESHOLD = -3.0  # the first pass collects at least the pairs above this logit
_PRECISION_RANK = 20
_SKETCH_DIM = 96
_PCA_SAMPLE_SIZE = 3000


@dataclass(frozen=True)
class ReviewCandidates:
    """The model's own results, to which no annotation is applied.

    `examples` is sorted by concept. Its columns are place, concept, logit, start, end and:
    - sketch: a low-dimensional projection of the best segment's features;
    - matched, mark, weight and kept: as in training, or null for a pair that training did not have;
    - askable: whether it is a training video.
    """

    examples: pl.DataFrame
    concept_metrics: pl.DataFrame  # per concept: `found`, the number of its positive pairs, and `quality`
    positive_pairs: pl.DataFrame  # place and concept of the pairs that score 0.5 or more
    training_scores: pl.DataFrame  # concept, place and logit of the first pass's training pairs, in that order

    @functools.cached_property
    def _concept_offsets(self) -> list[int]:
        return self.examples["concept"].to_numpy().searchsorted(np.arange(len(self.concept_metrics) + 1)).tolist()

    def get_examples(self, concept: int) -> pl.DataFrame:
        return self.examples[self._concept_offsets[concept] : self._concept_offsets[concept + 1]]


def _take_smallest_per_concept(pairs: pl.DataFrame, sort_key: pl.Expr, count: int) -> pl.DataFrame:
    return pairs.filter(sort_key.rank("ordinal").over("concept") <= count)


def _compute_concept_metrics(pairs: pl.DataFrame, concept_count: int) -> pl.DataFrame:
    """Return `found` and `quality`: the mean of the expected AP and precision at 20, if the scores are calibrated."""
    positive_counts = np.zeros(concept_count, np.uint32)
    quality = np.zeros(concept_count)
    for (concept,), group in pairs.select("concept", "logit").group_by("concept"):
        scores = compute_probabilities(group["logit"].sort(descending=True).to_numpy())
        # The precision at a pair is conditional on its being a hit.
        expected_ap = compute_ranked_ap(scores, 1 - scores, scores.sum() or 1, tied_hits=1, tied_misses=0)
        positive_counts[concept] = (scores >= 0.5).sum()
        quality[concept] = (expected_ap + scores[:_PRECISION_RANK].mean()) / 2
    return pl.DataFrame({"found": positive_counts, "quality": quality})


def _fit_sketch_basis(store: FeatureStore, normalizer: Normalizer) -> np.ndarray:
    """Return the (feature_dim, sketch_dim) principal subspace of a sample of videos, by subspace iteration."""
    batches: list[np.ndarray] = []
    for shard in store.select_modalities(normalizer.feature_dims).list_shards("all"):
        _, features = shard.read_features()
        batches.append(normalizer({name: vectors[:_PCA_SAMPLE_SIZE] for name, vectors in features.items()}))
        if sum(map(len, batches)) >= _PCA_SAMPLE_SIZE:
            break
    sample = np.concatenate(batches)
    feature_dim = sample.shape[1]
    basis = np.random.default_rng(0).standard_normal((feature_dim, min(_SKETCH_DIM, feature_dim)), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(sample.T @ (sample @ basis) + 1e-3 * basis).Q
    return basis


def _compute_sketches(normalizer: Normalizer, basis: np.ndarray, features: Features) -> pl.DataFrame:
    projected = normalizer(features) @ basis
    scale = np.abs(projected).max(axis=1, keepdims=True).clip(1e-9)
    return pl.DataFrame({"sketch": np.rint(127 * projected / scale).astype(np.int8)})


def _select_pairs(run: RunResults, pairs: pl.DataFrame, training_ids: pl.Series) -> pl.DataFrame:
    """Return the pairs that a concept's page or a question may show."""
    pair_key = ["place", "concept"]
    logit = pl.col("logit")
    is_training_video = pl.col("place").is_in(training_ids.implode())
    unlabeled = pairs.filter(is_training_video).join(run.selection, on=pair_key, how="anti")
    annotated = run.selection.filter(pl.col("mark") != 0)
    subsets = [
        _take_smallest_per_concept(pairs, -logit, _SECTION_SIZE),
        _take_smallest_per_concept(unlabeled, -logit, _SECTION_SIZE),
        _take_smallest_per_concept(unlabeled, (logit - QUESTION_LOGIT).abs(), QUESTION_POOL_SIZE),
        _take_smallest_per_concept(run.selection, -pl.col("weight"), _SECTION_SIZE),
        _take_smallest_per_concept(run.selection, pl.col("weight"), _SECTION_SIZE),
        annotated,
    ]
    selected = pl.concat(subset.select(pair_key) for subset in subsets).unique()
    return selected.with_columns(askable=is_training_video).join(run.selection, on=pair_key, how="left")


def compute_candidates(run: RunResults) -> ReviewCandidates:
    thresholds = np.minimum(candidates.estimate_thresholds(run.scanner, QUESTION_POOL_SIZE), MAX_LOGIT_THRESHOLD)
    pairs = candidates.find_pairs_above(run.scanner, thresholds)
    normalizer = run.model.load().branches[-1].normalizer
    sketcher = functools.partial(
        _compute_sketches, normalizer, _fit_sketch_basis(run.scanner.feature_store, normalizer)
    )
    training_ids = run.model_features.list_usable_videos("train")["place"]
    examples = pl.concat(candidates.attach_moments(run.scanner, _select_pairs(run, pairs, training_ids), sketcher))
    examples = examples.sort("concept", "logit", "place", descending=[False, True, False])
    positive_pairs = pairs.filter(pl.col("logit") >= 0).select("place", "concept")
    training_scores = pairs.filter(pl.col("place").is_in(training_ids.implode())).sort("concept", "place")
    concept_metrics = _compute_concept_metrics(pairs, len(run.model_concepts))
    return ReviewCandidates(examples, concept_metrics, positive_pairs, training_scores)


def open_cache(output: Output, model_key: str, catalog_state: int) -> Artifact[ManifestEntry, CandidatesMetadata]:
    """Return the artifact that caches a model's candidates. `catalog_state` is the catalog's `state` digest."""
    return output.open_artifact(
        f"{CACHE_DIRECTORY}/{hash_to_key(_CACHE_VERSION, model_key, catalog_state)}", ManifestEntry
    )


def read_cached_candidates(run: RunResults) -> ReviewCandidates | None:
    cache = open_cache(run.model.output, run.model.key, run.catalog.totals.state_digest)
    if cache.entries.keys() != _STORED_TABLES.keys() or cache.metadata["weights"] != run.model.description["weights"]:
        return None
    return ReviewCandidates(**{field: read_frame(cache.get_location(name)) for name, field in _STORED_TABLES.items()})


def write_cached_candidates(run: RunResults, review_candidates: ReviewCandidates) -> None:
    cache = open_cache(run.model.output, run.model.key, run.catalog.totals.state_digest)
    for name, field in _STORED_TABLES.items():
        cache.put_entry(name, write_frame(cache.directory, name, getattr(review_candidates, field)))
    cache.update_metadata(weights=run.model.description["weights"])
    cache.save()
