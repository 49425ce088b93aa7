"""The stage that runs the job named by `adapt.source`, up to its model."""

from pipeline.config.loading import load_job
from pipeline.errors import InputError
from pipeline.models.publication import PublishedModel
from pipeline.stages.stage import Context, StagePlan
from pipeline.storage.output import Writer


def plan_stage(context: Context) -> StagePlan[Context]:
    settings = context.job.adapt
    assert settings
    overrides = [f"output={settings.source_output}"] if settings.source_output else []
    job = load_job(settings.source, [*overrides, "fusion=null"])
    if job.adapt or job.model or not job.source or job.output == context.job.output:
        raise InputError(f"adapt.source: {settings.source} must train a model of its own, into another output.")
    source = context.process_other_job(job, False)
    if published := source.get_input("publish", PublishedModel):
        published.check_readable()
    return StagePlan(source, artifacts=())  # its artifacts are in the other output


def execute_stage(context: Context, plan: StagePlan[Context], writer: Writer) -> StagePlan[Context]:
    source = plan.result
    if source.model and source.model.exists:
        return plan
    return StagePlan(context.process_other_job(source.job, True), artifacts=())
