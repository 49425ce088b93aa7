"""The `resources` section of a job file."""

from pydantic import Field

from pipeline.settings import Settings


class Resources(Settings):
    cpus: int | None = Field(None, ge=1, description="The maximum number of CPUs.")
    gpus: int | None = Field(None, ge=0, description="The maximum number of GPUs. If positive, a GPU is required.")
