"""Generates a small corpus and runs the whole pipeline on it."""

import os
from pathlib import Path
from typing import Any

from pipeline.apps.commands.report import report
from pipeline.apps.commands.run import run
from pipeline.apps.commands.search import search
from pipeline.apps.demo.corpus import JOB_TEXT, LONG_VIDEO_ID, MOMENT_CONCEPT, generate_corpus
from pipeline.errors import InputError


def demo(folder: str | os.PathLike = "demo") -> dict[str, Any]:
    """Return the result of `run`, with the paths of the `job` and the `report`, a `concept`, and a `moment` of it."""
    root = Path(folder)
    job = root / "job.yaml"
    draft_job = root / ".generating"
    if not job.exists():
        if root.exists() and any(root.iterdir()) and not draft_job.exists():
            raise InputError(f"{root} is not empty. Choose a new directory for the demo.")
        root.mkdir(parents=True, exist_ok=True)
        draft_job.write_text(JOB_TEXT)
        generate_corpus(root)
        draft_job.rename(job)
    elif not job.read_text().startswith(JOB_TEXT.splitlines()[0]):
        raise InputError(f"{job} was not written by `webly demo`. Choose a new directory for the demo.")
    result = run(job) | {"job": str(job), "report": os.path.relpath(report(job)), "concept": MOMENT_CONCEPT}
    hits = (hit for hit in search(job, MOMENT_CONCEPT, top=1000, moments=True) if hit["id"] == LONG_VIDEO_ID)
    return result | {"moment": next(hits, None)}
