"""The review app's latency on a million videos and 4,716 concepts.

The baseline finds one concept's best videos by an exact scan. `ratio` compares its time with the slowest kind of page.
"""

import collections
import json
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

import numpy as np
import polars as pl
import psutil

import pipeline
from benchmarks import synthetic
from benchmarks.timing import SMOKE_SIZE, run_webly, time_call

CONCEPTS = [f"c{index}" for index in (0, 3, 12, 40, 130, 400, 900)]


def write_job(directory, size):
    job = synthetic.write_job(directory, int(100_000 * size), int(900_000 * size))
    labels = pl.read_csv(directory / "labels.csv").group_by("id").agg(pl.col("concept").str.join(" "))
    words = pl.Series(np.random.default_rng(0).zipf(1.3, len(labels)))
    titles = labels.select("id", title=pl.format("A video of {} and word{}, as it was uploaded", "concept", words))
    titles.write_parquet(directory / "titles.parquet")
    settings = "metadata: titles.parquet\nfeatures: {text: false}"
    job.write_text(job.read_text().replace("truth: records", settings))
    run_webly("run", job)
    return job


class _Client:
    """Sends requests to a running app, and records the wall and server CPU seconds of each by its label."""

    def __init__(self, url, pid):
        self._url = url
        self._server = psutil.Process(pid)
        self.samples = collections.defaultdict(list)

    def get_cpu_seconds(self):
        return sum(self._server.cpu_times()[:2])

    def send_request(self, label, route, body=None, **query):
        """Return the response of the API's `route`, or for an empty `route` that of the HTML page."""
        url = self._url.replace("/?", f"/api/{route}?") if route else self._url
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}&{urllib.parse.urlencode(query)}", data, headers)
        start_cpu = self.get_cpu_seconds()
        start_time = time.perf_counter()
        try:
            with urllib.request.urlopen(request) as response:
                content = response.read()
        except urllib.error.HTTPError as error:
            raise SystemExit(f"The request '{label}' failed with {error.code}: {error.read().decode()}") from None
        self.samples[label].append((time.perf_counter() - start_time, self.get_cpu_seconds() - start_cpu))
        return json.loads(content) if route else content

    def wait_until_idle(self):
        """Wait for the work that the app does in the background after it loads a model."""
        while self._server.cpu_percent(interval=0.5) > 0:
            pass


def _review_concept(send_request, concept):
    """Send each request of a review of `concept`, and undo its changes."""
    send_request("html", "")
    send_request("status", "status")
    model = send_request("overview", "overview")["modelKey"]
    send_request("questions", "questions")
    [question, *_] = send_request("concept_questions", "questions", concept=concept)["questions"]
    pair = {"id": question["id"], "concept": concept}
    checks = send_request("random_checks", "questions", concept=concept, only_checks=True)["questions"]
    send_request("timeline", "timeline", **pair)
    send_request("explanation", "explanation", **pair)
    for check in checks:
        send_request("check_draw", "checks", {"id": check["id"], "concept": concept, "draw_key": check["drawKey"]})
    answered_pairs = [pair, *({"id": check["id"], "concept": concept} for check in checks)]
    for answered_pair in answered_pairs:
        send_request("annotation", "annotations", answered_pair | {"verdict": "right"})

    points = send_request("concept", "concept", concept=concept)["curve"]["points"]
    send_request("threshold", "threshold", concept=concept)
    target = {"model": model, "concept": concept}
    saving = send_request("threshold_save", "threshold", target | {"threshold": points[len(points) // 2][0]})
    removal = send_request("threshold_removal", "threshold/remove", target)
    for change in (removal, saving):
        send_request("threshold_undo", "threshold/undo", change)
    send_request("history", "history")

    for label, offset in (("", 0), ("_next_page", 24)):
        send_request(f"title_search{label}", "find", text=f"{concept} uploaded", concept=concept, offset=offset)
        send_request(f"content_search{label}", "search", text=concept, concept=concept, offset=offset)
    send_request("file_name_search", "find", text=f"{question['id']}.mp4")

    send_request("concept_list", "concepts")
    send_request("concept_source", "concepts/source")
    edit = {"action": "addPhrases", "concept": concept, "column": "synonyms", "text": "word7"}
    send_request("edit_preview", "concepts/preview", edit)
    send_request("edit_undo", "concepts/undo", {"editId": send_request("edit", "concepts", edit)["editId"]})
    for answered_pair in answered_pairs:
        send_request("annotation_removal", "annotations", answered_pair | {"verdict": None})


def time_pages(job, concepts=CONCEPTS):
    """Return the seconds until the app first responds, and by kind of request its timings in milliseconds."""
    start_time = time.monotonic()
    command = [sys.executable, "-m", "pipeline", "review", job, "--no-open", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as app:
        try:
            client = _Client(app.stdout.readline().strip(), app.pid)
            client.send_request("status", "status")
            startup_seconds = time.monotonic() - start_time
            client.wait_until_idle()
            for concept in concepts:
                _review_concept(client.send_request, concept)
        finally:
            app.terminate()
    timings = {}
    for label, samples in client.samples.items():
        wall_ms, cpu_ms = 1000 * np.array(samples).T
        medians = {"median_ms": np.median(wall_ms).item(), "median_cpu_ms": np.median(cpu_ms).item()}
        timings[label] = medians | {"max_ms": wall_ms.max().item(), "max_cpu_ms": cpu_ms.max().item()}
    return startup_seconds, timings


def run_benchmark(directory, size):
    job = write_job(directory, size)
    startup_seconds, timings = time_pages(job, CONCEPTS if size > SMOKE_SIZE else CONCEPTS[:2])
    pages = {f"{label}_ms": timing["median_ms"] for label, timing in timings.items()}
    scan_ms = 1000 * time_call(pipeline.searcher(job, exact=True).search, "c3", 24)
    return {"ratio": scan_ms / max(pages.values()), "baseline_ms": scan_ms, "first_start_s": startup_seconds} | pages
