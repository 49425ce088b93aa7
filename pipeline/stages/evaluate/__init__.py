"""The evaluate stage: measures the job's model against the ground truth."""

import polars as pl

from pipeline.data.catalog.cache_policy import StageStats
from pipeline.data.catalog.pair_files import PairFiles
from pipeline.data.feature_store.annotation_reader import read_annotations
from pipeline.data.feature_store.scoring import Scanner
from pipeline.errors import format_count
from pipeline.evaluation.measurement import Measurement
from pipeline.evaluation.statistics import ScoreStatistics, has_statistics, read_statistics, write_statistics
from pipeline.evaluation.tensorboard import write_events
from pipeline.models.publication import PublishedModel
from pipeline.models.stored import StoredModel
from pipeline.readers.annotations.pairs import RELEVANT, UNJUDGED
from pipeline.readers.concepts import list_model_names
from pipeline.stages.evaluate.about import write_about
from pipeline.stages.evaluate.labels import measure_labels
from pipeline.stages.evaluate.ranking import measure_ranking
from pipeline.stages.evaluate.sample import summarize_sample
from pipeline.stages.evaluate.temporal import measure_localization
from pipeline.stages.evaluate.training import measure_agreement, measure_selection
from pipeline.stages.publish import record_model
from pipeline.stages.stage import MODEL_STAGES, Context, StagePlan
from pipeline.stages.thresholds import describe_thresholds, update_thresholds
from pipeline.storage import files
from pipeline.storage.artifact import Artifact, ManifestEntry
from pipeline.storage.hashing import compute_digest, hash_strings, hash_to_key
from pipeline.storage.metadata import EvaluationMetadata
from pipeline.storage.output import Writer

VERSION = 1
_REVISION = 5
_MIN_JUDGED_FRACTION = 0.9  # of the evaluated videos; below it, the ground truth may be incomplete

type EvaluationArtifact = Artifact[ManifestEntry, EvaluationMetadata]
type EvaluationPlan = StagePlan[EvaluationArtifact | None]


def _list_annotated_videos(context: Context) -> pl.DataFrame:
    """Return id and place of the videos that have any annotation, and of their duplicates."""
    return read_annotations(context.open_pair_files()).list_videos()


def _list_leaked_videos(context: Context) -> pl.DataFrame:
    """Return the row id of each evaluated test video that is a duplicate of a training video."""
    cross_split = context.duplicates.cross_split
    # A model given by `model:` was not trained on this corpus.
    can_leak = context.feature_store.evaluated_split == "test" and not context.job.model
    return context.duplicates.resolve_row_ids(cross_split if can_leak else cross_split.clear()).select("place")


def _measure_scores(
    context: Context,
    stored: StoredModel,
    pair_files: PairFiles,
    ground_truth: pl.DataFrame,
    annotated_videos: pl.DataFrame,
    notes: list[str],
) -> tuple[Measurement, Measurement, int, ScoreStatistics | None]:
    """Return the metrics, the per-concept AP, the number of evaluated videos, and the statistics of their scores."""
    names = list_model_names(context.concepts, stored.description["concepts"])
    store = context.feature_store.select_modalities(stored.description["modalities"])
    usable = store.list_usable_videos(store.evaluated_split).select("place")
    candidates = usable.join(_list_leaked_videos(context), on="place", how="anti")
    videos = candidates.join(annotated_videos, on="place", how="anti")
    if excluded_count := len(candidates) - len(videos):
        notes.append(
            f"{format_count(excluded_count, 'video[s] [is|are]')} annotated in `reviewed`, directly or through a "
            f"duplicate, and left out of the evaluation, which covers the other {len(videos):,}."
        )

    def create_scanner(included: pl.DataFrame) -> Scanner:
        excluded = usable.join(included, on="place", how="anti")["place"].to_list()
        return Scanner(context.feature_store, stored.directory, context.executor, context.timings, excluded)

    def measure_videos(
        included: pl.DataFrame, notes: list[str]
    ) -> tuple[Measurement, Measurement, ScoreStatistics | None]:
        pairs = ground_truth.join(included, on="place", how="semi").sort("place", "concept")
        return measure_ranking(create_scanner(included), stored.zero_shot_directory, names, pairs, len(included), notes)

    judged = pair_files.list_judged_videos()
    judged = videos if judged is None else videos.join(judged, on="place", how="semi")
    extra = Measurement()
    if len(judged) < len(videos) and (ground_truth["value"] != RELEVANT).any():
        # A ground truth with verdicts lists all its judgments, so a video that it omits is not known to be a negative.
        notes.append(f"The truth has verdicts on {len(judged):,} of {len(videos):,} videos. Only those are evaluated.")
        if (ground_truth["value"] == UNJUDGED).any():  # inferred AP is an estimate for the whole ranking
            extra = measure_videos(videos, [])[0].select_metric("inferred_ap", "inferred_ap")
        videos = judged
    elif len(judged) < _MIN_JUDGED_FRACTION * len(videos):
        notes.append(
            f"The truth names {len(judged):,} of the {len(videos):,} evaluated videos, and has no verdicts. If the "
            "others show no concept, read `map`. If they were not judged, read `map_judged`, which leaves them out."
        )
        extra = measure_videos(judged, [])[0].select_metric("map", "map_judged")
    measurement, ap, statistics = measure_videos(videos, notes)
    if measurement.values and store.has_times:
        true_intervals = pair_files.read_true_intervals().join(videos, on="place", how="semi")
        if len(true_intervals):
            measurement |= measure_localization(
                create_scanner(videos), stored.zero_shot_directory, names, true_intervals
            )
    return measurement | extra, ap, len(videos), statistics


def _measure_model(context: Context, stored: StoredModel) -> tuple[EvaluationMetadata, ScoreStatistics]:
    statistics = None
    measurement = Measurement()
    ap = Measurement()
    video_count = 0
    selection_curve: list[dict[str, float]] = []
    notes: list[str] = []
    pair_files = context.open_pair_files()
    if pair_files.compute_ground_truth_identity(context.output.checksum) is not None:
        ground_truth = pair_files.read_ground_truth()
        annotated = _list_annotated_videos(context).select("place")
        measurement, ap, video_count, statistics = _measure_scores(
            context, stored, pair_files, ground_truth, annotated, notes
        )
        if context.labels:
            measurement |= measure_labels(context.labels, ground_truth, notes)
        selection, selection_curve = measure_selection(context, stored, ground_truth, annotated, notes)
        measurement |= selection
        if context.feature_store.evaluated_split == "all" and context.labels:
            notes.append(
                "There are no test videos, so the metrics are of the training videos. Set `holdout` or a split."
            )
    measurement |= measure_agreement(stored)
    metadata: EvaluationMetadata = {
        "metrics": measurement.values,
        "baselines": measurement.baselines,
        "ap": ap.values,
        "ap_baselines": ap.baselines,
        "video_count": video_count,
        "has_zero_shot": stored.zero_shot_directory is not None,
        "selection_curve": selection_curve,
        "notes": [*pair_files.notes, *notes],
        "card_notes": notes,
        "model": stored.key,
        "revision": _REVISION,
    }
    return metadata, statistics or summarize_sample(context, stored)


def load_statistics(context: Context, stored: StoredModel, evaluation: EvaluationMetadata) -> ScoreStatistics:
    """Return the statistics of `evaluation`. If it is empty or of an earlier release, compute them in memory."""
    statistics = None
    if "directory" in evaluation:
        artifact = context.output.open_artifact(evaluation["directory"], ManifestEntry)
        statistics = read_statistics(artifact, stored.description["weights"])
    pair_files = context.open_pair_files()
    if not statistics and pair_files.compute_ground_truth_identity(context.output.checksum) is not None:
        annotated = _list_annotated_videos(context).select("place")
        *_, statistics = _measure_scores(context, stored, pair_files, pair_files.read_ground_truth(), annotated, [])
    return statistics or summarize_sample(context, stored)


def _compute_key(context: Context) -> str | None:
    """Return None while the model's key, the evaluated features or the required duplicate groups are unknown."""
    split = context.feature_store.evaluated_split
    content = context.feature_store.content
    video_identity = content.get_identity(split)
    if not context.trained_model or not video_identity:
        return None
    truth_identity = context.open_pair_files().compute_ground_truth_identity(context.output.checksum)
    exclusions = []
    if truth_identity is not None:
        if context.annotation_key:
            if context.duplicates.all_groups is None:
                return None
            annotated = _list_annotated_videos(context)
            exclusions.append(annotated.join(content.list_usable_videos(split), on="place", how="semi"))
        exclusions.append(context.duplicates.cross_split)
    model_key = context.trained_model.key
    digests = [compute_digest(hash_strings(videos["id"])) for videos in exclusions if len(videos)]
    return hash_to_key(VERSION, model_key, video_identity, truth_identity, context.concept_names, *digests)


def _lacks_statistics(context: Context, artifact: EvaluationArtifact) -> bool:
    """Return whether a run has to compute the statistics again, since a file is lost or the weights were replaced."""
    stored = context.trained_model
    if context.policy.read_only or not stored or not stored.exists:
        return False
    return not has_statistics(artifact, stored.description["weights"])


def _build_plan(context: Context, artifact: EvaluationArtifact, stats: StageStats) -> EvaluationPlan:
    metadata = artifact.metadata
    baselines = metadata.get("baselines", {})
    measurement = Measurement(metadata.get("metrics", {}), baselines.get("chance", {}), baselines.get("zero_shot", {}))
    published = context.get_input("publish", PublishedModel)
    notes = [*metadata.get("notes", []), *describe_thresholds(published.model if published else None)]
    return StagePlan(artifact, [artifact], {"evaluate": stats}, notes, measurement)


def plan_stage(context: Context) -> EvaluationPlan:
    key = _compute_key(context)
    if not key:
        return StagePlan(None, (), {"evaluate": StageStats.for_single_result("its inputs change")})
    artifact: EvaluationArtifact = context.output.open_artifact(f"evaluations/{key}", ManifestEntry)
    is_retrained = bool(context.stale_inputs & set(MODEL_STAGES) - {"scores"})
    is_current = artifact.metadata and not context.policy.is_outdated(artifact.metadata["revision"], _REVISION)
    if not is_current or is_retrained or context.policy.is_forced("evaluate") or _lacks_statistics(context, artifact):
        stats = StageStats.for_single_result("the model, the test videos or the truth are new")
        return StagePlan(artifact, [artifact], {"evaluate": stats})
    return _build_plan(context, artifact, StageStats.for_single_result(""))


def execute_stage(context: Context, plan: EvaluationPlan, writer: Writer) -> EvaluationPlan:
    artifact = plan.result
    stored = context.trained_model
    assert artifact and stored
    directory = f"evaluations/{files.get_name(artifact.directory)}"
    if plan.is_stale:
        metadata, statistics = _measure_model(context, stored)
        write_statistics(artifact, statistics, stored.description["weights"])
        artifact.update_metadata(**metadata, directory=directory)
        write_events(artifact.directory, stored.artifact.metadata.get("curve", []), artifact.metadata)
    record_model(context, stored, {"evaluation": directory, "metrics": artifact.metadata["metrics"]})
    write_about(context, stored, artifact.metadata, stored.directory)
    if published := context.get_input("publish", PublishedModel):
        update_thresholds(published.publication, stored)
        published.publication.refresh_current(stored)
    return _build_plan(context, artifact, plan.stats["evaluate"])
