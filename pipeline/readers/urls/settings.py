"""The `download` section of a job file."""

from pydantic import Field

from pipeline.settings import Settings


class DownloadSettings(Settings):
    requests_per_second: float = Field(5, gt=0, description="The highest request rate to one host, over all workers.")
    max_megabytes: float = Field(2000, gt=0, description="A video that is larger than this fails.")
    resolution: int | None = Field(
        None, ge=1, description="The short side to request, in pixels. By default, the largest input of the encoders."
    )
