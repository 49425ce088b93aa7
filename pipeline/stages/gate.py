"""The gate: scores the current model and a new one on the same sample of videos, and finds any clear regression."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pipeline.data.catalog.pair_files import read_label_pairs
from pipeline.data.catalog.rows import ROW_BITS, get_shard_name, split_by_shard
from pipeline.data.feature_store.sampling import sample_videos
from pipeline.data.feature_store.scoring import create_scorer
from pipeline.errors import format_count
from pipeline.evaluation.comparison import Comparison, compare_rankings
from pipeline.models.stored import StoredModel
from pipeline.readers.annotations.pairs import RELEVANT, UNJUDGED, find_job_concepts, find_model_columns
from pipeline.stages.stage import Context
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key

LABEL_SAMPLE_FILE = "label-sample.json"  # in a stored model's directory
_MAX_VIDEOS = 10_000  # of one kind of evidence
_MAX_VIDEOS_PER_SHARD = 2_500
_MAX_CONCEPTS = 200
_MAX_KEPT_LABEL_FRACTION = 0.6  # if more of the earlier labels remain, the labels are not tested for noise
_REPLACED_LABELS = "replaced_labels"
_UNSCORED_LOGIT = -1e30  # of a concept or a video that a model cannot score
_EVIDENCE_DESCRIPTIONS = {
    "truth": "the truth",
    "annotations": "the annotations of test videos",
    "test_labels": "the labels of test videos",
    "earlier_test_labels": "the labels that test videos had when the current model was trained",
    "earlier_training_labels": "the labels that the current model was cross-validated on",
    _REPLACED_LABELS: "each model's own labels, so the new labels look unrelated to the videos",
}


@dataclass(frozen=True)
class _Evidence:
    name: str  # a key of _EVIDENCE_DESCRIPTIONS
    videos: pl.DataFrame  # place and group, by ascending row id
    pairs: pl.DataFrame  # place, concept and value, of `videos`
    concepts: np.ndarray  # ascending indices into the job's concepts
    default_target: float  # of the pairs that are not listed
    max_current_ap: np.ndarray | None = None  # by the job's concept
    new_pairs: pl.DataFrame | None = None  # replaces `pairs` for the new model

    def build_targets(self, pairs: pl.DataFrame) -> np.ndarray:
        """Return (videos, concepts) values of 1, 0, or NaN for an unjudged pair."""
        targets = np.full((len(self.videos), len(self.concepts)), self.default_target, np.float32)
        pairs = pairs.filter(pl.col("concept").is_in(self.concepts.tolist()))
        rows = self.videos["place"].to_numpy().searchsorted(pairs["place"].to_numpy())
        values = pairs["value"].to_numpy()
        columns = self.concepts.searchsorted(pairs["concept"].to_numpy())
        targets[rows, columns] = np.where(values == UNJUDGED, np.nan, values == RELEVANT)
        return targets


def _create_evidence(
    name: str,
    videos: pl.DataFrame,
    pairs: pl.DataFrame,
    default_target: float = 0.0,
    max_current_ap: np.ndarray | None = None,
) -> _Evidence:
    """Return the evidence on the concepts that have the most positives among `videos`."""
    pairs = pairs.join(videos, on="place", how="semi")
    counts = pairs.filter(pl.col("value") == RELEVANT).group_by("concept").len()
    if max_current_ap is not None:
        counts = counts.filter(~np.isnan(max_current_ap[counts["concept"].to_numpy()]))
    concepts = counts.sort("len", "concept", descending=True)["concept"].head(_MAX_CONCEPTS).sort().to_numpy()
    return _Evidence(name, videos.sort("place"), pairs, concepts, default_target, max_current_ap)


def _sample_by_shard(videos: pl.DataFrame) -> pl.DataFrame:
    """Return a bounded sample of `videos` from few shards, since a shard's features are read whole."""
    if len(videos) <= _MAX_VIDEOS:
        return videos
    shards = sorted(split_by_shard(videos.sort("place")), key=lambda rows: hash_to_key(get_shard_name(rows)))
    shard_sample_size = max(_MAX_VIDEOS_PER_SHARD, _MAX_VIDEOS // len(shards))
    return pl.concat(sample_videos(rows, shard_sample_size) for rows in shards).head(_MAX_VIDEOS).sort("place")


def _list_test_videos(context: Context) -> pl.DataFrame:
    """Return the usable test videos that are not duplicates of a training video."""
    leaked = context.duplicates.resolve_row_ids(context.duplicates.cross_split)
    return context.feature_store.list_usable_videos("test").join(leaked, on="place", how="anti")


def _read_labels(context: Context, videos: pl.DataFrame) -> pl.DataFrame:
    """Return place and concept of the pseudo labels of `videos`, which are sorted by row id."""
    assert context.labels
    parts = [read_label_pairs(context.labels, get_shard_name(rows)) for rows in split_by_shard(videos)]
    parts = [part.select("place", pl.col("concept").cast(pl.Int32)) for part in parts]
    pairs = pl.concat([pl.DataFrame(schema={"place": pl.Int64, "concept": pl.Int32}), *parts])
    return pairs.join(videos, on="place", how="semi")


def store_label_sample(context: Context, stored: StoredModel) -> None:
    """Store the labels of a sample of videos with a new model, since a later run may have overwritten the labels."""
    location = files.join(stored.directory, LABEL_SAMPLE_FILE)
    if files.stat(location):
        return
    document: dict[str, Any] = {"concepts": context.concept_names}
    splits = {"train": context.feature_store.list_usable_videos("train"), "test": _list_test_videos(context)}
    for split, all_videos in splits.items():
        videos = _sample_by_shard(all_videos)
        pairs = _read_labels(context, videos).join(videos, on="place")
        document[split] = {"videos": videos["id_hash"].to_list()} | pairs["id_hash", "concept"].to_dict(as_series=False)
    files.write_json(location, document)


def _read_label_sample(
    context: Context, document: dict[str, Any], split: str, eligible_videos: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return those of a stored sample's videos that are in `eligible_videos`, and place and concept of their labels."""
    sample = document[split]
    videos = eligible_videos.filter(pl.col("id_hash").is_in(pl.Series(sample["videos"], dtype=pl.Int64).implode()))
    indices = find_job_concepts(pl.Series(document["concepts"]), context.concepts)
    concepts = indices.gather(pl.Series(sample["concept"], dtype=pl.Int32))
    pairs = pl.DataFrame({"id_hash": pl.Series(sample["id_hash"], dtype=pl.Int64), "concept": concepts})
    return videos, pairs.drop_nulls().join(videos, on="id_hash").select("place", "concept")


def _collect_truth(context: Context, test_videos: pl.DataFrame, annotations: pl.DataFrame) -> list[_Evidence]:
    pair_files = context.open_pair_files()
    if pair_files.compute_ground_truth_identity(context.output.checksum) is None:
        return []
    ground_truth = pair_files.read_ground_truth()
    store = context.feature_store
    videos = test_videos if store.evaluated_split == "test" else store.list_usable_videos("all")
    videos = videos.join(annotations, on="place", how="anti")
    if (judged := pair_files.list_judged_videos()) is not None and (ground_truth["value"] != RELEVANT).any():
        videos = videos.join(judged, on="place", how="semi")  # as in the evaluation
    return [_create_evidence("truth", _sample_by_shard(videos), ground_truth)]


def _get_cross_validated_ap(context: Context, stored: StoredModel) -> np.ndarray:
    """Return the model's held-out AP on its training labels for each of the job's concepts, or NaN."""
    names = stored.description["concepts"]
    agreement = stored.artifact.metadata["concepts"].get("agreement", [None] * len(names))
    columns = find_model_columns(context.concepts, names).fill_null(-1).to_numpy()
    return np.array([*agreement, None], float)[columns]


def _create_label_evidence(
    name: str,
    videos: pl.DataFrame,
    labels: pl.DataFrame,
    annotations: pl.DataFrame,
    max_current_ap: np.ndarray | None = None,
) -> _Evidence:
    """Annotated pairs are left out: the current model's scores chose them, so they would favor it."""
    masked = annotations.select("place", "concept", value=pl.lit(UNJUDGED, pl.Float32))
    labels = labels.join(masked, on=["place", "concept"], how="anti")
    pairs = pl.concat([labels.with_columns(value=pl.lit(RELEVANT, pl.Float32)), masked])
    return _create_evidence(name, videos, pairs, max_current_ap=max_current_ap)


def _collect_earlier_labels(
    context: Context, current: StoredModel, test_videos: pl.DataFrame, annotations: pl.DataFrame
) -> list[_Evidence]:
    """Return the evidence of the current model's label sample: that of test videos, then that of training videos."""
    document = files.read_json(files.join(current.directory, LABEL_SAMPLE_FILE))
    if not document:
        return []
    test_sample = _read_label_sample(context, document, "test", test_videos)
    training_sample = _read_label_sample(context, document, "train", context.feature_store.list_usable_videos("all"))
    max_current_ap = _get_cross_validated_ap(context, current)
    return [
        _create_label_evidence("earlier_test_labels", *test_sample, annotations),
        _create_label_evidence("earlier_training_labels", *training_sample, annotations, max_current_ap),
    ]


def _collect_replaced_labels(context: Context, earlier: _Evidence) -> list[_Evidence]:
    """Return evidence that measures each model on its own labels, if most of the `earlier` labels are gone."""
    labels = _read_labels(context, earlier.videos).with_columns(value=pl.lit(RELEVANT, pl.Float32))
    earlier_labels = earlier.pairs.filter(pl.col("value") == RELEVANT)
    kept_count = len(earlier_labels.join(labels, on=["place", "concept"], how="semi"))
    if kept_count > _MAX_KEPT_LABEL_FRACTION * len(earlier_labels):
        return []
    return [dataclasses.replace(earlier, name=_REPLACED_LABELS, new_pairs=labels)]


def _collect_test_evidence(context: Context, test_videos: pl.DataFrame, annotations: pl.DataFrame) -> list[_Evidence]:
    """Return the evidence of the test videos' annotations and pseudo labels."""
    annotated_videos = _sample_by_shard(test_videos.join(annotations, on="place", how="semi"))
    sample = _sample_by_shard(test_videos.sort("place"))
    return [
        _create_evidence("annotations", annotated_videos, annotations, default_target=np.nan),
        _create_label_evidence("test_labels", sample, _read_labels(context, sample), annotations),
    ]


def _score_videos(context: Context, stored: StoredModel, row_ids: np.ndarray, concepts: np.ndarray) -> np.ndarray:
    """Return the (videos, concepts) log-odds of the ascending `row_ids`, for indices into the job's concepts."""
    description = stored.description
    columns = find_model_columns(context.concepts, description["concepts"]).gather(concepts).fill_null(-1).to_numpy()
    shard_numbers = set(np.unique(row_ids >> ROW_BITS).tolist())
    shards = []
    for shard in context.feature_store.select_modalities(description["modalities"]).list_shards("all"):
        if int(shard.name) in shard_numbers:
            excluded = np.setdiff1d(context.catalog.get_shard_rows(shard.name)["place"], row_ids)
            shards.append(dataclasses.replace(shard, excluded_row_ids=tuple(excluded.tolist())))
    scores = np.full((len(row_ids), len(concepts)), _UNSCORED_LOGIT, np.float32)
    for rows, logits in create_scorer(stored.directory)(shards):
        indices = row_ids.searchsorted(rows["place"].to_numpy())
        scores[indices] = np.where(columns >= 0, logits[:, columns], _UNSCORED_LOGIT)
    return scores


def _compare_models(
    context: Context, current: StoredModel, new: StoredModel, evidence: Sequence[_Evidence]
) -> dict[str, Comparison]:
    """Return a comparison by the name of each evidence that has enough positives. A model scores each video once."""
    evidence = [item for item in evidence if len(item.concepts)]
    if not evidence:
        return {}
    row_ids = np.unique(np.concatenate([item.videos["place"].to_numpy() for item in evidence]))
    concepts = np.unique(np.concatenate([item.concepts for item in evidence]))
    current_scores, new_scores = (_score_videos(context, stored, row_ids, concepts) for stored in (current, new))
    comparisons = {}
    for item in evidence:
        cells = np.ix_(row_ids.searchsorted(item.videos["place"].to_numpy()), concepts.searchsorted(item.concepts))
        max_ap = None if item.max_current_ap is None else item.max_current_ap[item.concepts]
        groups = item.videos["group"].to_numpy()
        targets = item.build_targets(item.pairs)
        new_targets = None if item.new_pairs is None else item.build_targets(item.new_pairs)
        if result := compare_rankings(current_scores[cells], new_scores[cells], targets, groups, max_ap, new_targets):
            comparisons[item.name] = result
    return comparisons


def _describe_regression(name: str, comparison: Comparison, current: StoredModel) -> dict[str, Any]:
    p_value = "p < 0.001" if comparison.p_value < 0.001 else f"p = {comparison.p_value:.3f}"
    reason = (
        f"its mAP is {comparison.new_map:.3f} and that of model {current.key} is {comparison.current_map:.3f} "
        f"on {format_count(comparison.video_count, 'video[s]')} ({p_value}), against {_EVIDENCE_DESCRIPTIONS[name]}"
    )
    return {"reason": reason, "evidence": name, "current_model": current.key} | dataclasses.asdict(comparison)


def find_regression(context: Context, current: StoredModel, new: StoredModel) -> dict[str, Any] | None:
    """Return the comparison in which `new` is clearly worse than `current`, or None if there is none.

    The truth decides, unless it is too small to confirm a large drop. Annotations and labels decide otherwise.
    A model whose labels have become noise falls back on the concepts' names, and may be only slightly worse on all of
    these. It fails too, unless the truth or the annotations show that it is better.
    """
    annotations = context.open_pair_files().read_annotations()
    test_videos = _list_test_videos(context)
    if len(test_videos):  # after a change of the split, the current model was trained on some of them
        examples = context.catalog.resolve_ids(current.read_selection()["id"].unique())
        test_videos = test_videos.join(examples, on="place", how="anti", maintain_order="left")
    earlier_labels = _collect_earlier_labels(context, current, test_videos, annotations)
    comparisons = _compare_models(context, current, new, _collect_truth(context, test_videos, annotations))
    if not comparisons or (comparisons["truth"].has_large_drop and not comparisons["truth"].is_clearly_worse):
        evidence = [*_collect_test_evidence(context, test_videos, annotations), *earlier_labels]
        comparisons = _compare_models(context, current, new, evidence)
    for name, comparison in comparisons.items():
        if comparison.is_clearly_worse:
            return _describe_regression(name, comparison, current)
        if name in ("truth", "annotations") and comparison.is_clearly_better:
            return None
    evidence = _collect_replaced_labels(context, earlier_labels[-1]) if earlier_labels else []
    replaced_labels = _compare_models(context, current, new, evidence).get(_REPLACED_LABELS)
    if replaced_labels and replaced_labels.has_collapsed:
        return _describe_regression(_REPLACED_LABELS, replaced_labels, current)
    return None
