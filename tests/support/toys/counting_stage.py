"""A stage that counts the videos."""

from pipeline.data.catalog.cache_policy import StageStats
from pipeline.evaluation.measurement import Measurement
from pipeline.stages.stage import StagePlan
from pipeline.storage.artifact import ManifestEntry
from pipeline.storage.hashing import hash_to_key


def plan_stage(context):
    artifact = context.output.open_artifact(f"counts/{hash_to_key(context.catalog.totals.state_digest)}", ManifestEntry)
    reason = "the videos have not been counted" if not artifact.metadata or context.policy.is_forced("count") else ""
    stats = {"count": StageStats.for_single_result(reason)}
    return StagePlan(artifact, [artifact], stats, measurement=Measurement(artifact.metadata))


def execute_stage(context, plan, writer):
    if plan.is_stale:
        plan.result.update_metadata(videos=context.catalog.count_videos())
    return plan
