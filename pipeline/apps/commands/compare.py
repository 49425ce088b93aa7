"""Runs variants of a job on its stored results."""

import contextlib
import itertools
import math
import re
import sys
from typing import Any

import polars as pl

from pipeline.config.document import JobLike
from pipeline.config.loading import check_not_an_input, load_job
from pipeline.data.catalog.cache_policy import CachePolicy
from pipeline.errors import InputError
from pipeline.readers.tables.table_io import write_table
from pipeline.stages import runner
from pipeline.storage import files

_MAX_VARIANTS = 1000
_VALUE = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")  # a comma in brackets belongs to its value


def compare(job: JobLike, *variants: str, csv: str | None = None, quiet: bool = False) -> dict[str, Any]:
    """Run every combination of `variants`, each of the form KEY=A,B,... OUTPUT/model is not changed."""
    choices = {}
    for variant in variants:
        key, separator, values = variant.partition("=")
        if not separator:
            raise InputError(f"Invalid variant '{variant}': expected KEY=A,B.")
        choices[key] = _VALUE.findall(values) or [""]
    if (variant_count := math.prod(map(len, choices.values()))) > _MAX_VARIANTS:
        raise InputError(f"The values make {variant_count:,} variants, and the limit is {_MAX_VARIANTS:,}.")
    combinations = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    jobs = [load_job(job, list(map("=".join, values.items())), for_run=True) for values in combinations]
    location = csv or files.join(jobs[0].output, "compare.csv")
    for settings in jobs:
        check_not_an_input(location, settings, job)
    rows = []
    with contextlib.ExitStack() as ray_lifetime:
        for number, (settings, combination) in enumerate(zip(jobs, combinations, strict=True), 1):
            varied = {key: value for key, value in combination.items() if len(choices[key]) > 1}
            if not quiet:
                print(f"{number} of {len(jobs)}: {' '.join(map('='.join, varied.items()))}", file=sys.stderr)
            until = "evaluate" if settings.source else "labels"
            job_plan = runner.run_job(settings, CachePolicy(), until, quiet, ray_lifetime, skip=["publish"])
            rows.append({"variant": varied, "metrics": job_plan.metrics})
    write_table(location, [pl.DataFrame([row["variant"] | row["metrics"] for row in rows], infer_schema_length=None)])
    return {"rows": rows, "csv": location}
