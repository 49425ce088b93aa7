"""The entry point for `ray job submit --working-dir . -- python jobs/webly_job.py run JOB`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the shipped checkout, before any installed copy

from pipeline.cli import main  # noqa: E402

main()
