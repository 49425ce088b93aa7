"""The stage of the text modality: sentence embeddings of the titles, or the paper's TextCNN."""

from pipeline.config.settings import Job
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.stages.stage import Context, FeaturePlan, StageModule, StagePlan
from pipeline.stages.text import sentence, textcnn
from pipeline.storage.output import Writer

_ENCODERS: dict[str, StageModule[dict[str, ShardedArtifact], None]] = {"sentence": sentence, "textcnn": textcnn}


def applies_to_job(job: Job) -> bool:
    return bool(job.source and job.text and not job.adapt and not job.model)


def plan_stage(context: Context) -> FeaturePlan:
    """The result is empty if no training video has text."""
    assert context.job.text
    if not context.labels or not context.catalog.totals.training_text_count:
        return StagePlan({}, artifacts=())
    return _ENCODERS[context.job.text.encoder].plan_stage(context)


def execute_stage(context: Context, plan: FeaturePlan, writer: Writer) -> FeaturePlan:
    assert context.job.text
    return _ENCODERS[context.job.text.encoder].execute_stage(context, plan, writer) if plan.result else plan
