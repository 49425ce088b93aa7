"""The `adapt` section of a job file."""

from typing import Literal

from pydantic import Field

from pipeline.settings import Settings

Method = Literal["auto", "source", "target", "combined", "lsvm", "replication", "asvm", "cdsvm", "rule"]


class AdaptSettings(Settings):
    source: str = Field(description="The job file of the source domain.")
    source_output: str | None = Field(None, description="Overrides the source job's `output`.")
    method: Method = Field("auto", description="The adaptation method.")
    kernel: Literal["rbf", "linear"] = Field("rbf", description="The kernel function.")
    cost: float = Field(10, gt=0, description="The SVMs' regularization parameter C.")
    gamma: float = Field(1, gt=0, description="The RBF kernel's gamma, in units of 1 / median squared distance.")
    beta: float = Field(1, ge=0, description="The decay of `cdsvm` and `lsvm` weights with distance, in those units.")
    source_videos: int = Field(20_000, ge=10, le=50_000, description="A larger source is subsampled to this.")
    frequent_target: int = Field(30, ge=1, description="For `rule`: target positives of a frequent concept.")
    rare_target: int = Field(10, ge=1, description="For `rule`: a concept with fewer target positives is rare.")
    frequent_source: int = Field(1000, ge=1, description="For `rule`: source positives of a frequent concept.")
