"""Selects the pairs of video and concept that are probably positive, from text matches, content and annotations."""

import numpy as np
import polars as pl

from pipeline.apps.dataset.video_columns import SPLIT, get_relative_paths
from pipeline.apps.review.run_results import RunResults
from pipeline.data.catalog.catalog import read_aliases
from pipeline.data.catalog.pair_files import read_label_pairs
from pipeline.data.catalog.rows import ROW_BITS, get_shard_name, split_by_shard
from pipeline.data.feature_store import candidates
from pipeline.data.feature_store.annotation_reader import CoverageResolver, read_annotations
from pipeline.data.feature_store.annotations import Annotations
from pipeline.data.feature_store.candidates import PAIR_SCHEMA
from pipeline.models.model import compute_probabilities
from pipeline.models.pooling import SHORT_VIDEO_SECONDS
from pipeline.stages.thresholds import load_threshold_logits
from pipeline.storage.artifact import read_frame

_PAIR_KEY = list(PAIR_SCHEMA)
_MAX_MATCH_LOGIT = 5.0  # the most that a text match adds to the content's logit
_LOCAL_PATH = r"(?i)^(?:file:|[/\\~]|[a-z]:[/\\])"  # video2dataset's `url` may be one


def _replace_duplicates(run: RunResults, pairs: pl.DataFrame) -> pl.DataFrame:
    """Return `pairs` with each duplicate replaced by the representative of its group."""
    duplicates = run.pair_files.duplicates
    return pairs if duplicates.all_groups is None else duplicates.map_to_representatives(pairs, duplicates.all_groups)


def _read_matches(run: RunResults) -> pl.DataFrame:
    """Return the pseudo labels of all videos. If the labels are stale, only those of the training videos are known."""
    if run.labels is None or run.labels.tasks:
        return run.selection.filter("matched").select(_PAIR_KEY)
    batches = [read_label_pairs(run.labels, shard).select(_PAIR_KEY) for shard in run.catalog.active_shards]
    pairs = pl.concat([pl.DataFrame(schema=PAIR_SCHEMA), *batches])
    return pairs.with_columns(concept=run.model_columns.gather(pairs["concept"])).drop_nulls("concept")


def _get_match_rates(run: RunResults, pairs: pl.DataFrame, match_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall and the false-positive rate of text matching, for each of `pairs`.

    Co-training stores these rates per concept. For any other model they are estimated from its scores.
    """
    stats = run.model.artifact.metadata.get("concepts", {})
    if "recall" in stats:
        concept = pairs["concept"].to_numpy()
        return np.array(stats["recall"])[concept].clip(1e-9), np.array(stats["false_positive_rate"])[concept].clip(1e-9)
    probabilities = compute_probabilities(pairs["logit"].to_numpy())
    true_matches = probabilities[pairs["matched"].to_numpy()].sum()
    negative_count = max(run.catalog.count_videos() * len(run.model_concepts) - probabilities.sum(), 1)
    recall = (true_matches + 0.5) / (probabilities.sum() + 1)
    return np.full(len(pairs), recall), np.full(len(pairs), (match_count - true_matches + 0.5) / negative_count)


def _add_match_evidence(run: RunResults, pairs: pl.DataFrame, match_count: int) -> pl.DataFrame:
    """Add `posterior`: the content's logit, plus the log-likelihood ratio of being matched or of not being matched."""
    recall, false_positive_rate = _get_match_rates(run, pairs, match_count)
    match_logits = np.log(recall / false_positive_rate).clip(0, _MAX_MATCH_LOGIT)
    miss_logits = np.log((1 - recall).clip(1e-3) / (1 - false_positive_rate).clip(1e-3)).clip(max=0)
    # A missing match is no evidence for a video without text, or for a test video, which a labels file may omit.
    matchable = run.catalog.get_all_rows().filter(~pl.col("test") if run.job.labels else pl.col("text") != 0)["place"]
    miss_logits *= pairs["place"].is_in(matchable.implode()).to_numpy()
    return pairs.with_columns(posterior=pl.col("logit") + np.where(pairs["matched"], match_logits, miss_logits))


def _classify_pairs(run: RunResults, annotations: Annotations, threshold_logits: np.ndarray) -> pl.DataFrame:
    """Return place, concept, score and evidence of the positive pairs."""
    pairs = candidates.find_pairs_above(run.scanner, np.minimum(threshold_logits, 0) - _MAX_MATCH_LOGIT)
    pairs = pairs.filter(pairs["place"] == _replace_duplicates(run, pairs)["place"])
    matches = _replace_duplicates(run, _read_matches(run)).unique().with_columns(matched=True)
    pairs = pairs.join(matches, on=_PAIR_KEY, how="left").with_columns(pl.col("matched").fill_null(False))
    pairs = _add_match_evidence(run, pairs, len(matches))
    # A match that training rejected is no evidence. Training used held-out scores, unlike the final model.
    rejected = run.selection.filter("matched", ~pl.col("kept"), pl.col("mark") == 0).select(*_PAIR_KEY, rejected=True)
    posterior = pl.when(pl.col("rejected")).then("logit").otherwise("posterior")
    pairs = pairs.join(rejected, on=_PAIR_KEY, how="left").with_columns(posterior=posterior)
    verdicts = _replace_duplicates(run, annotations.verdicts.select("place", "is_right", concept="column")).unique()
    pairs = pairs.with_columns(threshold=threshold_logits[pairs["concept"].to_numpy()])
    pairs = pairs.filter(pl.col("posterior") >= pl.col("threshold"))
    pairs = pairs.join(verdicts, on=_PAIR_KEY, how="full", coalesce=True)
    is_right = pl.col("is_right")
    conditions = {"mark": is_right, "title": pl.col("matched"), "content": pl.col("logit") >= pl.col("threshold")}
    evidence = [pl.when(condition).then(pl.lit(name)) for name, condition in conditions.items()]
    return pairs.filter(is_right | is_right.is_null()).select(
        *_PAIR_KEY,
        score=pl.when(is_right).then(1.0).otherwise(1 / (1 + (-pl.col("posterior").cast(pl.Float64)).exp())),
        evidence=pl.concat_str(evidence, separator="+", ignore_nulls=True),
    )


def _add_intervals(
    run: RunResults, pairs: pl.DataFrame, annotations: Annotations, threshold_logits: np.ndarray
) -> pl.DataFrame:
    """Add start and end: an interval that is annotated as right, or else the best moment.

    A short video is used in full, unless an interval of it is annotated as wrong.
    """
    empty = pairs.clear().with_columns(**dict.fromkeys(("start", "end", "first", "last"), pl.lit(None, pl.Float64)))
    batches = candidates.attach_moments(run.scanner, pairs, annotations=annotations, threshold_logits=threshold_logits)
    pairs = pl.concat([empty, *(batch.drop("logit") for batch in batches)])
    intervals = annotations.intervals.rename({"column": "concept"})
    right_intervals = intervals.filter("is_right").unique(_PAIR_KEY, keep="last")
    right_intervals = right_intervals.select(*_PAIR_KEY, pl.col("start", "end").cast(pl.Float64).round(3))
    partly_wrong = intervals.filter(~pl.col("is_right")).select(*_PAIR_KEY, is_partly_wrong=True).unique()
    pairs = pairs.join(partly_wrong, on=_PAIR_KEY, how="left")
    is_short = (pl.col("last") - pl.col("first") <= SHORT_VIDEO_SECONDS) & pl.col("is_partly_wrong").is_null()
    pairs = pairs.join(right_intervals, on=_PAIR_KEY, how="left", suffix="_annotated").with_columns(
        pl.coalesce(f"{name}_annotated", pl.when(is_short).then(bound).otherwise(name)).alias(name)
        for name, bound in (("start", "first"), ("end", "last"))
    )
    is_full_video = ((pl.col("start") == pl.col("first")) & (pl.col("end") == pl.col("last"))).fill_null(True)
    return pairs.select(*_PAIR_KEY, "score", "evidence", "start", "end", is_full_video=is_full_video).sort(_PAIR_KEY)


def select_positive_pairs(run: RunResults) -> pl.DataFrame:
    """Return the columns of `export dataset`, and for cutting clips: stored_path, sound, input and is_full_video."""
    catalog = run.catalog
    annotations = read_annotations(run.pair_files).select_concepts(run.model_concepts)
    annotations = CoverageResolver(run.model_features).resolve_annotations(annotations)
    threshold_logits = load_threshold_logits(run.model)
    pairs = _add_intervals(run, _classify_pairs(run, annotations, threshold_logits), annotations, threshold_logits)
    schema = dict.fromkeys(("id", "path", "sound", "title", "url"), pl.String)
    batches = [pl.DataFrame(schema=schema | {"test": pl.Boolean, "present": pl.Boolean, "input": pl.UInt64})]
    for shard_pairs in split_by_shard(pairs):
        shard = get_shard_name(shard_pairs)
        texts = read_frame(catalog.texts.get_location(shard)).select("title", "url")
        rows = catalog.get_shard_rows(shard).hstack(texts).select(batches[0].columns)
        batches.append(rows[shard_pairs["place"] % (1 << ROW_BITS)])
    videos = pl.concat(batches)
    if (aliases := read_aliases(catalog.aliases)) is not None:
        videos = videos.join(aliases.unique("id"), on="id", how="left", maintain_order="left")
        youtube_url = pl.format("https://www.youtube.com/watch?v={}", "youtube_id")
        videos = videos.with_columns(pl.col("url").fill_null(youtube_url))
    paths = videos.select(pl.when(pl.col("present") & run.job.has_videos).then("path")).to_series()
    return videos.hstack(pairs).select(
        "id",
        get_relative_paths(paths, catalog.location),
        "title",
        pl.when(~pl.col("url").str.contains(_LOCAL_PATH)).then("url"),
        SPLIT,
        pl.Series("concept", run.model_concepts).gather(pairs["concept"]),
        *("score", "evidence", "start", "end"),
        paths.alias("stored_path"),
        *("sound", "input", "is_full_video"),
    )
