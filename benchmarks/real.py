"""The real data sets in ../shared/data."""

import subprocess
import sys
from pathlib import Path

SHARED = Path(__file__).parents[2] / "shared"
DATA = SHARED / "data"


def create_long_video_job(directory, max_videos=None):
    """Return a job of 56-second videos, each with six seconds of a JHMDB action among MSR-VTT clips."""
    if not (directory / "job.yaml").exists():
        command = [
            sys.executable,
            SHARED / "bin/make-long-videos",
            directory,
            DATA,
            *([str(max_videos)] if max_videos else []),
        ]
        subprocess.run(command, check=True)
    return directory / "job.yaml"
