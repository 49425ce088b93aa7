"""Writes OUTPUT/report.html."""

from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review.page import render_page
from pipeline.apps.review.report import build_report_data
from pipeline.apps.review.service import ReviewService
from pipeline.config.document import JobLike, get_job_directory
from pipeline.config.loading import load_job
from pipeline.config.saved_annotations import get_directory_key, get_job_name
from pipeline.storage import files


def report(job: JobLike, *overrides: str) -> str:
    """Write the job's report as one HTML file, and return its location."""
    settings = load_job(job, overrides)
    with open_run_results(settings) as run:
        service = ReviewService(run)
        service.write_cache()
        data = build_report_data(service)
    data["overview"]["name"] = files.get_name(get_job_directory(job))
    data["job"] = {"name": get_job_name(job, settings, list(overrides)), "directoryKey": get_directory_key(job)}
    location = files.join(settings.output, "report.html")
    files.write(location, render_page(data).encode())
    return location
