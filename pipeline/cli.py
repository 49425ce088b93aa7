"""The `webly` command line."""

import atexit
import contextlib
import functools
import gc
import io
import json
import logging
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.filesize import decimal as format_size
from typer import Argument, Option

import pipeline
from pipeline.apps import printing
from pipeline.apps.explanation.printing import print_explanation
from pipeline.apps.prediction_text import print_predictions
from pipeline.errors import VERBOSE_ENV_VAR, FailureRateError, InputError, WeblyError, format_count, format_error
from pipeline.names import is_override
from pipeline.progress import format_duration

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

Job = Annotated[str, Argument(description="The job file.", metavar="JOB", show_default=False)]
Model = Annotated[str, Argument(description="A model directory: OUTPUT/model or a bundle.", metavar="MODEL")]
Overrides = Annotated[list[str] | None, Argument(description="Override job keys.", metavar="[KEY=VALUE]...")]
Json = Annotated[bool, Option("--json", description="Print the result as one JSON document.")]
Until = Annotated[str | None, Option(metavar="STAGE", description="Stop after this stage.")]
Force = Annotated[list[str] | None, Option(metavar="STAGE", description="Recompute this stage.")]
RetryFailed = Annotated[bool, Option("--retry-failed", description="Retry the videos that failed in earlier runs.")]
TrustCode = Annotated[bool, Option("--trust-code", description="Allow the model to run custom encoder code.")]
Verbose = Annotated[bool, Option("--verbose", "-v", description="Show each stage's log, Ray's logs and tracebacks.")]


def _print_result(result: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    if isinstance(result, dict):
        printing.print_notes(result.get("notes", []))
    print(json.dumps(result, indent=1)) if as_json else print_text(result)
    sys.stdout.flush()  # in a log of both streams, the result precedes any error


def _run_command(command: Callable[[], Any], as_json: bool, print_result: Callable[[Any], None]) -> Any:
    """Call `command`, and print and return its result. Any `notes` in it go to standard error."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # only the result may reach standard output
            result = command()
    except KeyboardInterrupt:
        print("Interrupted. Completed work is saved; run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None
    except FailureRateError as error:
        if "output" in error.result and (as_json or error.result["stages"]):
            _print_result(error.result, as_json, print_result)
        raise
    _print_result(result, as_json, print_result)
    return result


def _set_verbose(is_verbose: bool) -> None:
    if is_verbose:
        os.environ[VERBOSE_ENV_VAR] = "1"
        logging.getLogger("pipeline").setLevel(logging.INFO)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        import importlib.metadata

        print(f"webly {importlib.metadata.version('webly')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, description="Print the version and exit.")
    ] = False,
) -> None:
    """Learn video concept classifiers from web videos and their titles, with no manual labels."""


@app.command()
def init(
    videos: Annotated[
        str,
        Argument(
            description="A directory, glob or hf://datasets/OWNER/NAME of videos or tar shards, or a file of URLs.",
            metavar="VIDEOS",
        ),
    ],
    concepts: Annotated[str | None, Option(metavar="FILE", description="A file with one concept per line.")] = None,
    metadata: Annotated[str | None, Option(metavar="FILE", description="A table of the videos' titles.")] = None,
    job: Annotated[str, Option(metavar="FILE", description="The job file to write.")] = "job.yaml",
) -> None:
    """Write a commented job file."""
    result = pipeline.init(videos, concepts, metadata, job)
    printing.print_notes(result["notes"])
    source = (
        format_count(result["archives"], "archive[s]")
        if result["archives"]
        else format_count(result["videos"], "URL[s]" if result["source"] == "urls" else "video[s]")
    )
    print(f"Wrote {job}: {source} and {format_count(result['concepts'], 'concept[s]')}.")
    may_have_titles = any(result[name] for name in ("metadata", "sidecars", "archives", "tables"))
    if result["source"] == "videos" and not may_have_titles:
        print("The videos have no .info.json files beside them, so their file names are used as titles.")
    next_args = ["run", job] if concepts else ["suggest", job, "--write", "concepts.csv"]
    print(f"Next: webly {shlex.join(next_args)}")


@app.command()
def suggest(
    job: Job,
    overrides: Overrides = None,
    top: Annotated[int, Option(metavar="N", description="The number of concepts to list.")] = 20,
    write: Annotated[str | None, Option(metavar="FILE", description="Save the list as a concepts file.")] = None,
    as_json: Json = False,
) -> None:
    """Suggest concepts from the phrases in the titles."""
    args = [job, *(overrides or [])]
    _run_command(lambda: pipeline.suggest(*args, top=top, write=write), as_json, printing.print_suggestions)
    if write:
        print(
            f"Wrote {write}. Edit it, check that the job's `concepts` points to it, and run the job.", file=sys.stderr
        )


@app.command()
def run(
    job: Job,
    overrides: Overrides = None,
    until: Until = None,
    force: Force = None,
    retry_failed: RetryFailed = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compute the results that are missing or out of date."""
    start_time = time.monotonic()
    args = [job, *(overrides or [])]
    options = {"until": until, "force": force or (), "retry_failed": retry_failed}
    _set_verbose(verbose)
    result = _run_command(lambda: pipeline.run(*args, **options), as_json, printing.print_run_summary)
    if not as_json:
        duration = format_duration(time.monotonic() - start_time)
        hint = "" if until else f" Next: {shlex.join(['webly', 'review', *args])}"
        print(f"Done in {duration}. The results are in {result['output']}.{hint}")


@app.command()
def status(job: Job, overrides: Overrides = None, until: Until = None, as_json: Json = False) -> None:
    """Show what a run would compute, and why."""
    _run_command(lambda: pipeline.status(job, *overrides or [], until=until), as_json, printing.print_status)


_TABLES = "labels, scores, timeline, moments, thresholds, dataset, queue, selection, features, duplicates or failures"
_FORMATS = "A .csv, .jsonl or .parquet file. For a dataset with its clips, a directory or a .tar file."


@app.command()
def export(
    job: Job,
    what: Annotated[str, Argument(description=f"The table: {_TABLES}.", metavar="WHAT")],
    file: Annotated[str, Argument(description=_FORMATS, metavar="FILE")],
    overrides: Overrides = None,
    top: Annotated[
        int | None, Option(metavar="K", description="Keep K scores per video or segment, or K questions per concept.")
    ] = None,
    all_videos: Annotated[bool, Option("--all", description="Score every video, not only the test videos.")] = False,
    precision: Annotated[
        float | None, Option(metavar="P", description="The precision that `thresholds` must reach, such as 0.9.")
    ] = None,
    save: Annotated[
        bool, Option("--save", description="Store the thresholds with the model, and fit them for each new one.")
    ] = False,
) -> None:
    """Write results as one table."""
    options = {"top": top, "all": all_videos, "precision": precision, "save": save}
    row_count = pipeline.export(job, what, file, *overrides or [], **options)
    print(f"Wrote {format_count(row_count, 'row[s]')} to {file}.")


@app.command()
def predict(
    model: Model,
    videos: Annotated[list[str], Argument(description="Video files, directories or globs.", metavar="VIDEO...")],
    top: Annotated[
        int | None, Option(ge=1, metavar="K", description="Concepts per video. Default: 5, or 20 with --json.")
    ] = None,
    trust_code: TrustCode = False,
    moments: Annotated[bool, Option("--moments", description="Add each concept's time intervals.")] = False,
    cpu: Annotated[bool, Option("--cpu", description="Use the CPU even if there is a GPU.")] = False,
    as_json: Json = False,
) -> None:
    """Predict the top concepts of new videos."""
    options = {"top": top or (20 if as_json else 5), "trust_code": trust_code, "moments": moments, "cpu": cpu}
    results = _run_command(lambda: pipeline.predict(model, *videos, **options), as_json, print_predictions)
    if results and all("error" in result for result in results):
        raise InputError(f"No video could be read. {results[0]['video']}: {results[0]['error']}.")


@app.command()
def bundle(
    model: Model,
    directory: Annotated[str, Argument(description="The directory to create.", metavar="DIRECTORY")],
    trust_code: TrustCode = False,
    onnx: Annotated[
        bool, Option("--onnx", description="Write ONNX graphs and a script that runs without webly or PyTorch.")
    ] = False,
) -> None:
    """Package a model with its encoders and a model card, for offline prediction."""
    size = format_size(pipeline.bundle(model, directory, trust_code, onnx)["bytes"])
    print(f"Wrote {directory} ({size}). Its README.md is the model card.")


@app.command()
def search(
    job: Job,
    words: Annotated[
        list[str] | None,
        Argument(description="Concepts or free text, with `and`, `or` and `not`.", metavar="TEXT [KEY=VALUE]..."),
    ] = None,
    like: Annotated[str | None, Option(metavar="VIDEO", description="Find videos similar to this id or file.")] = None,
    top: Annotated[int, Option(ge=1, metavar="N", description="The number of results.")] = 20,
    exact: Annotated[bool, Option("--exact", description="Score every video instead of using the index.")] = False,
    moments: Annotated[bool, Option("--moments", description="Rank time intervals instead of whole videos.")] = False,
    as_json: Json = False,
) -> None:
    """Rank the videos by concepts, by free text, or by similarity to a video."""
    overrides = [word for word in words or [] if is_override(word)]
    query = " ".join(word for word in words or [] if word not in overrides) or None
    options = {"like": like, "top": top, "exact": exact, "moments": moments}
    _run_command(lambda: pipeline.search(job, query, *overrides, **options), as_json, printing.print_search_hits)


@app.command()
def explain(
    job: Job,
    video: Annotated[str, Argument(description="A video's id, file name or path.", metavar="ID")],
    concept: Annotated[str | None, Argument(description="Default: its top concept.", metavar="CONCEPT")] = None,
    overrides: Overrides = None,
    neighbors: Annotated[int, Option(ge=0, metavar="N", description="The number of training examples to list.")] = 5,
    as_json: Json = False,
) -> None:
    """Show why a video has its score: the terms that sum to it, and the nearest training examples."""
    args = [job, video, concept, *(overrides or [])]
    _run_command(lambda: pipeline.explain(*args, neighbors=neighbors), as_json, print_explanation)


@app.command()
def review(
    job: Job,
    overrides: Overrides = None,
    port: Annotated[
        int | None, Option(ge=0, le=65535, metavar="N", description="The port. Default: 8741, or else a free one.")
    ] = None,
    open_browser: Annotated[bool, Option("--open/--no-open", description="Open the app in a browser.")] = True,
) -> None:
    """Start a local web app to annotate examples and retrain."""
    with contextlib.suppress(KeyboardInterrupt):
        pipeline.review(job, *overrides or [], port=port, open_browser=open_browser)


@app.command()
def report(job: Job, overrides: Overrides = None) -> None:
    """Write an offline HTML report with each concept's metrics and examples."""
    print(f"Wrote {pipeline.report(job, *overrides or [])}. Open it in a browser.")


@app.command()
def compare(
    job: Job,
    variants: Annotated[
        list[str], Argument(description="The values to try. Every combination runs.", metavar="KEY=A,B...")
    ],
    csv: Annotated[
        str | None, Option(metavar="FILE", description="The table to write. Default: OUTPUT/compare.csv.")
    ] = None,
    metrics: Annotated[str | None, Option(metavar="A,B", description="The metrics to show.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run variants of a job on its stored features, and print their metrics."""
    _set_verbose(verbose)
    metric_names = metrics.split(",") if metrics else None
    print_result = functools.partial(printing.print_comparison, requested_metrics=metric_names)
    _run_command(lambda: pipeline.compare(job, *variants, csv=csv), as_json, print_result)


@app.command()
def history(job: Job, overrides: Overrides = None, as_json: Json = False) -> None:
    """List the job's models, with their dates, metrics and changed settings."""
    _run_command(lambda: pipeline.history(job, *overrides or []), as_json, printing.print_history)


@app.command()
def promote(
    job: Job,
    model: Annotated[str, Argument(description="A key from `history`, or a unique prefix of it.", metavar="MODEL")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Make a stored model current: roll back, or accept a model that was held back."""
    _run_command(lambda: pipeline.promote(job, model, *overrides or []), as_json, printing.print_promotion)


@app.command()
def clean(
    job: Job,
    overrides: Overrides = None,
    yes: Annotated[bool, Option("--yes", description="Remove unused content features without asking.")] = False,
    as_json: Json = False,
) -> None:
    """Remove the results that the job no longer uses, and compact small shards."""

    def confirm_removal(items: list[dict[str, Any]]) -> bool:
        printing.print_clean_items(items)
        return typer.confirm("The job does not use these results. Remove them permanently?", err=True)

    consent = yes or (confirm_removal if sys.stdin.isatty() else False)
    _run_command(lambda: pipeline.clean(job, *overrides or [], yes=consent), as_json, printing.print_clean_summary)


@app.command()
def fetch(
    dataset: Annotated[str, Argument(description="The dataset's name: youtube8m.", metavar="DATASET")],
    directory: Annotated[str, Argument(description="The directory or URI to write to.", metavar="DIRECTORY")],
    release: Annotated[int, Option(description="The release year: 2018 or 2017.")] = 2018,
    split: Annotated[list[str] | None, Option(description="train, validate or test. Default: the first two.")] = None,
    level: Annotated[str, Option(description="The feature level: video or frame.")] = "video",
    share: Annotated[str, Option(metavar="X/Y", description="Download only part X of Y of the files.")] = "1/1",
    mirror: Annotated[str, Option(description="The server: us, eu, asia, or a URL.")] = "us",
    lookup: Annotated[bool, Option(description="Look up the videos' YouTube ids.")] = True,
    as_json: Json = False,
) -> None:
    """Download a release of YouTube-8M. Run it again to resume."""
    options = {"release": release, "splits": split, "level": level, "share": share, "mirror": mirror, "lookup": lookup}
    _run_command(lambda: pipeline.fetch(dataset, directory, **options), as_json, printing.print_fetch_summary)


@app.command()
def submit(
    job: Job,
    address: Annotated[
        str, Option(metavar="URL", description="The cluster's dashboard, such as http://127.0.0.1:8265.")
    ],
    overrides: Overrides = None,
    until: Until = None,
    force: Force = None,
    retry_failed: RetryFailed = False,
    wait: Annotated[bool, Option(description="Stream the log, and exit with the job's status.")] = True,
    install: Annotated[bool | None, Option(description="Install dependencies. Default: if any is missing.")] = None,
) -> None:
    """Run a job on a Ray cluster. The token comes from RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."""
    options = {"until": until, "force": force or (), "retry_failed": retry_failed, "wait": wait, "install": install}
    result = pipeline.submit(job, *overrides or [], address=address, **options)
    if not wait:
        print(result["id"])
    raise typer.Exit(result["status"] or 0)


@app.command()
def demo(
    directory: Annotated[str, Argument(description="The directory to create.", metavar="DIRECTORY")] = "demo",
) -> None:
    """Generate a small corpus of videos, and run the whole pipeline on it."""
    start_time = time.monotonic()
    print("The demo's videos, sounds and titles are generated. The encoders are the real, pretrained ones.", flush=True)
    result = _run_command(lambda: pipeline.demo(directory), False, printing.print_run_summary)
    program = [sys.executable, "-m", "webly"] if sys.argv[0].endswith(".py") else [os.path.relpath(sys.argv[0])]
    next_command = shlex.join([*program, "search", result["job"], result["concept"], "--moments"])
    duration = format_duration(time.monotonic() - start_time)
    print(f"Test mAP {result['metrics']['map']:.3f} on generated videos, in {duration}.")
    if moment := result["moment"]:
        interval = f"from {moment['start']:g} to {moment['end']:g} s"
        print(f"A moment in the long video: {result['concept']} {interval}, with score {moment['score']:.2f}.")
    print(f"Open {result['report']} in a browser. Next: {next_command}")


def _skip_final_collection() -> None:
    """Shorten a quick command's exit. PyTorch may load Triton, which would report its uncollected objects as leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def main() -> None:
    gc.set_threshold(100_000)  # importing PyTorch and transformers creates about a million long-lived objects
    atexit.register(_skip_final_collection)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Ray is stopped and the lease is released
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # titles may have characters outside the terminal's encoding
    printing.configure_logging(verbose=bool(os.environ.get(VERBOSE_ENV_VAR)))
    try:
        app(prog_name="webly")
    except Exception as error:
        if os.environ.get(VERBOSE_ENV_VAR):
            raise
        from pipeline.storage.files import redact_credentials

        message = format_error(error)
        if not isinstance(error, WeblyError | OSError):
            last_line = message.strip().rpartition("\n")[2]
            message = f"{type(error).__name__}: {last_line} (set {VERBOSE_ENV_VAR}=1 for the traceback)"
        print(f"error: {printing.sanitize_text(redact_credentials(message))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
