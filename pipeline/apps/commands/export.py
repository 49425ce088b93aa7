"""Exports a job's results as one table, or its dataset with the clips."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.apps.commands import thresholds
from pipeline.apps.commands.reading import NON_CONTENT_STAGES, check_up_to_date, open_run_results, open_stored_results
from pipeline.apps.dataset import clips
from pipeline.apps.dataset.feature_rows import generate_feature_rows
from pipeline.apps.dataset.positive_pairs import select_positive_pairs
from pipeline.apps.review.run_results import RunResults
from pipeline.config.document import JobLike
from pipeline.config.loading import check_not_an_input, load_job
from pipeline.config.settings import Job
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.pair_files import read_label_pairs
from pipeline.data.feature_store.annotation_reader import CoverageResolver, read_annotations
from pipeline.data.feature_store.failures import iterate_failures, read_download_failures
from pipeline.data.feature_store.scoring import create_scorer
from pipeline.errors import InputError, format_suggestion
from pipeline.models import pooling
from pipeline.models.model import compute_probabilities, select_top_concepts
from pipeline.readers.tables.table_io import write_table
from pipeline.stages.stage import Context
from pipeline.stages.thresholds import load_threshold_logits
from pipeline.storage import files
from pipeline.storage.output import Output

_SCORE_SCHEMA = {"id": pl.String, "start": pl.Float64, "end": pl.Float64, "concept": pl.String, "score": pl.Float64}
_TABLE_SUFFIXES = (".csv", ".jsonl", ".parquet", ".csv.gz", ".jsonl.gz")
_DEFAULT_QUESTION_COUNT = 12  # per concept
_INTERVAL_SECONDS = pooling.round_seconds(pl.col("start", "end"))


@dataclass(frozen=True)
class _Request:
    table: str
    top: int | None
    all_videos: bool
    precision: float | None  # set only for `thresholds`
    save: bool


def _export_labels(context: Context, request: _Request) -> Iterator[pl.DataFrame]:
    if not context.labels:
        raise InputError("A job with `model:` has no labels.")
    names = pl.Series(context.concept_names)
    for shard in context.catalog.active_shards:
        pairs = read_label_pairs(context.labels, shard)
        yield pairs.select("id", names.gather(pairs["concept"]).alias("concept"), "confidence")


def _unpivot_scores(rows: pl.DataFrame, logits: np.ndarray, names: pl.Series, top: int | None) -> pl.DataFrame:
    """Repeat each row for every concept, or for its `top` concepts, and add the columns concept and score."""
    columns, logits = select_top_concepts(logits, top) if top else (np.indices(logits.shape)[1], logits)
    rows = rows[np.repeat(np.arange(len(rows)), columns.shape[1])]
    return rows.with_columns(concept=names.gather(columns.ravel()), score=compute_probabilities(logits).ravel())


def _export_predictions(context: Context, request: _Request) -> Iterator[pl.DataFrame]:
    """Yield the batches of `scores`, `timeline` or `moments`."""
    assert context.model
    description = context.model.description
    names = pl.Series(description["concepts"])
    store = context.feature_store.select_modalities(description["modalities"])
    scorer = create_scorer(context.model.directory)
    annotations = read_annotations(context.open_pair_files()).select_concepts(description["concepts"])
    yield pl.DataFrame(schema=_SCORE_SCHEMA).drop(["start", "end"] if request.table == "scores" else [])
    shards = store.list_shards("all" if request.all_videos else store.evaluated_split)
    offsets = load_threshold_logits(context.model) if request.table == "moments" else np.zeros(len(names), np.float32)
    for rows, timeline in scorer.read_batches(shards):
        if request.table == "scores":
            logits = annotations.apply_to_videos(rows["id"], timeline, scorer.model.score_videos(timeline))
            yield _unpivot_scores(rows.select("id"), logits, names, request.top)
            continue
        logits = annotations.apply_to_segments(rows["id"], timeline, scorer.model.score_segments(timeline) - offsets)
        if request.table == "timeline":
            start, end = timeline.times.T
            segments = pl.DataFrame({"id": rows["id"].gather(timeline.video_indices), "start": start, "end": end})
            yield _unpivot_scores(segments.with_columns(_INTERVAL_SECONDS), logits, names, request.top)
        else:
            hits = pooling.find_moments(timeline, logits).filter(pl.col("logit") >= 0).sort("video", "start", "column")
            scores = pl.Series(compute_probabilities(hits["logit"].to_numpy() + offsets[hits["column"].to_numpy()]))
            video_ids = rows["id"].gather(hits["video"])
            yield hits.select(video_ids, _INTERVAL_SECONDS, concept=names.gather(hits["column"]), score=scores)


def _export_selection(context: Context, request: _Request) -> Iterator[pl.DataFrame]:
    assert context.model
    description = context.model.description
    examples = context.duplicates.expand_to_represented(context.model.read_selection())
    annotations = read_annotations(context.open_pair_files()).select_concepts(description["concepts"])
    resolver = CoverageResolver(context.feature_store.select_modalities(description["modalities"]))
    verdicts = resolver.resolve_annotations(annotations).verdicts
    verdicts = verdicts.select("id", "is_right", concept=pl.col("column").cast(examples["concept"].dtype))
    examples = examples.join(verdicts, on=["id", "concept"], how="left", maintain_order="left").with_columns(
        weight=pl.coalesce(pl.col("is_right").cast(examples["weight"].dtype), "weight"),
        kept=pl.coalesce("is_right", "kept"),
    )
    concepts = pl.Series("concept", description["concepts"]).gather(examples["concept"])
    votes = [pl.col(name).alias(name.removeprefix("vote.")) for name in examples.columns if name.startswith("vote.")]
    yield examples.select("id", concepts, "weight", "kept", *votes)


def _export_features(context: Context, request: _Request) -> Iterator[pl.DataFrame]:
    return generate_feature_rows(context.feature_store, context.job.has_videos)


def _export_duplicates(context: Context, request: _Request) -> Iterator[pl.DataFrame]:
    groups = context.duplicates.all_groups
    if "duplicates" in context.stale_inputs:
        check_up_to_date(context.job, ["duplicates"])
    assert groups is not None
    yield groups.select("id", "group")


@dataclass(frozen=True)
class _Exporter:
    generate_batches: Callable[[Context, _Request], Iterator[pl.DataFrame]]
    until: str  # the last stage that it needs
    skip: tuple[str, ...] = ()  # earlier stages that it does not need
    allow_stale: bool = False


_EXPORTERS = {
    "labels": _Exporter(_export_labels, "labels"),
    "scores": _Exporter(_export_predictions, "train"),
    "timeline": _Exporter(_export_predictions, "train"),
    "moments": _Exporter(_export_predictions, "train"),
    "selection": _Exporter(_export_selection, "train"),
    "features": _Exporter(_export_features, "features"),
    "duplicates": _Exporter(_export_duplicates, "duplicates", NON_CONTENT_STAGES),
    "failures": _Exporter(
        lambda context, _: iterate_failures(context.job, context.feature_store), "features", NON_CONTENT_STAGES, True
    ),
}


def _build_queue(run: RunResults, count_per_concept: int) -> pl.DataFrame:
    # These import Numba, which the other exports do not need.
    from pipeline.apps.review.question_queue import build_queue
    from pipeline.apps.review.service import ReviewService

    return build_queue(ReviewService(run), count_per_concept)


@contextlib.contextmanager
def _open_batches(job: Job, request: _Request) -> Iterator[Iterable[pl.DataFrame]]:
    """Yield the table's batches. `queue` and `dataset` use the last model, with any annotations made since."""
    if request.table == "failures" and len(failures := read_download_failures(job)):
        has_catalog = bool(Catalog.load(Output(job.output), job).shards)
        if not has_catalog:  # the run ended with the downloads
            yield [failures]
            return
    if request.precision is not None:
        yield [thresholds.fit_thresholds(job, request.precision, request.save)]
        return
    if exporter := _EXPORTERS.get(request.table):
        with open_stored_results(job, exporter.until, exporter.skip, exporter.allow_stale) as job_plan:
            yield exporter.generate_batches(job_plan.context, request)
        return
    with open_run_results(job) as run:
        if request.table == "dataset":
            yield [select_positive_pairs(run).select(clips.COLUMNS)]
        else:
            yield [_build_queue(run, request.top or _DEFAULT_QUESTION_COUNT)]


def _export_clips(job: Job, target: str) -> int:
    if not job.source or not job.has_videos:
        raise InputError("A job of precomputed features has no videos to cut. Export its dataset as a table.")
    locations = [job.source.location] if isinstance(job.source.location, str) else job.source.location
    source_prefixes = tuple(files.resolve_filesystem(location)[1].rstrip("/") + "/" for location in locations)
    if f"{files.resolve_filesystem(target)[1]}/".startswith(source_prefixes):
        raise InputError(f"{target} is inside the job's `videos`, so the clips would become inputs of the job.")
    with open_run_results(job) as run:
        write_clips = clips.write_shards if files.get_name(target).lower().endswith(".tar") else clips.write_directory
        return write_clips(run, select_positive_pairs(run), target)


def export(
    job: JobLike,
    what: str,
    file: str | os.PathLike | None = None,
    *overrides: str,
    top: int | None = None,
    all: bool = False,
    precision: float | None = None,
    save: bool = False,
) -> int | pa.Table:
    """Write the table `what` to `file` and return its row count, or without `file` return the table.

    With `all`, scores cover every video and not only the test videos. `thresholds` needs a target `precision`, and with
    `save` stores them with the model.
    """
    tables = [*_EXPORTERS, "queue", "dataset", "thresholds"]
    if what not in tables:
        raise InputError(f"Unknown export '{what}'.{format_suggestion(what, tables)} Choices: {', '.join(tables)}.")
    if top is not None and (top < 1 or what not in ("scores", "timeline", "queue")):
        raise InputError("--top must be at least 1, and applies only to `scores`, `timeline` and `queue`.")
    thresholds.check_options(what, precision, save)
    request = _Request(what, top, all, precision, save)
    if file is None:
        with _open_batches(load_job(job, overrides), request) as batches:
            return pl.concat(batches, how="vertical_relaxed").to_arrow(compat_level=pl.CompatLevel.oldest())
    location = os.fspath(file)
    name = files.get_name(location).lower()
    is_table = name.endswith(_TABLE_SUFFIXES)
    is_for_clips = what == "dataset" and (location.endswith("/") or not re.search(r"\.(?!tar$)[a-z]+$", name))
    if not is_table and not is_for_clips:
        alternatives = ", or for the clips a .tar file or a directory" if what == "dataset" else ""
        raise InputError(f"Invalid file name {location}: expected .csv, .jsonl or .parquet{alternatives}.")
    settings = load_job(job, overrides)
    target = location if files.is_uri(location) else os.path.abspath(location)
    check_not_an_input(target, settings, job)
    files.remove_stale_temp_files(files.get_parent(target))
    if not is_table:
        files.remove_stale_temp_files(target)
        return _export_clips(settings, target)
    with _open_batches(settings, request) as batches:
        return write_table(target, batches)
