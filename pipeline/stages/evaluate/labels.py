"""The precision and recall of the pseudo labels. It is also a stage, for a run with `--until labels`."""

import polars as pl

from pipeline.data.catalog.pair_files import read_label_pairs
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.evaluation.measurement import MIN_LABEL_COUNT, Measurement
from pipeline.evaluation.selection import compute_precision_recall
from pipeline.readers.annotations.pairs import RELEVANT
from pipeline.stages.stage import Context, StagePlan
from pipeline.storage.output import Writer


def _compute_label_metrics(hit_count: float, label_count: int, true_count: int) -> dict[str, float]:
    f1 = 2 * hit_count / (label_count + true_count)
    return compute_precision_recall(hit_count, label_count, true_count, "label_") | {"label_f1": f1}


def measure_labels(labels: ShardedArtifact, ground_truth: pl.DataFrame, notes: list[str]) -> Measurement:
    """Return the metrics of the training videos' pseudo labels; none if `ground_truth` does not cover those videos."""
    videos = labels.catalog.get_all_rows().filter(~pl.col("test"))
    true_pairs = ground_truth.filter(pl.col("value") == RELEVANT).join(videos, on="place", how="semi")
    if not len(true_pairs):
        return Measurement()
    pairs = pl.concat(read_label_pairs(labels, shard).filter(~pl.col("test")) for shard in labels.catalog.active_shards)
    if min(len(pairs), len(true_pairs)) < MIN_LABEL_COUNT:
        notes.append(
            f"The pseudo labels are not measured: that needs {MIN_LABEL_COUNT} labels and {MIN_LABEL_COUNT} true pairs "
            f"among the training videos, and there are {len(pairs):,} and {len(true_pairs):,}."
        )
        return Measurement()
    hit_count = len(pairs.join(true_pairs, on=["place", "concept"], how="semi"))
    # The chance level assigns each concept's labels to random training videos.
    true_counts = pairs.join(true_pairs.group_by("concept").len(), on="concept")["len"].cast(pl.Float64)
    expected_hits = float(true_counts.sum()) / int(videos["live"].sum())
    return Measurement(
        values=_compute_label_metrics(hit_count, len(pairs), len(true_pairs)),
        chance=_compute_label_metrics(expected_hits, len(pairs), len(true_pairs)),
    )


def plan_stage(context: Context) -> StagePlan[None]:
    """The metrics are cheap, so they are computed during planning and not stored."""
    labels = context.labels
    pair_files = context.open_pair_files()
    applies = context.until == "labels" and pair_files.compute_ground_truth_identity(context.output.checksum)
    if not applies or not labels or labels.tasks or context.policy.read_only:
        return StagePlan(None, artifacts=())
    measurement = measure_labels(labels, pair_files.read_ground_truth(), pair_files.notes)
    return StagePlan(None, artifacts=(), notes=pair_files.notes, measurement=measurement)


def execute_stage(context: Context, plan: StagePlan[None], writer: Writer) -> StagePlan[None]:
    return plan
