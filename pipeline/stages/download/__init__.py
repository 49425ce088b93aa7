"""The download stage: fetches the videos of the job's `urls` that the output lacks."""

import dataclasses
import urllib.request
from dataclasses import dataclass

import polars as pl

from pipeline.data.catalog.cache_policy import StageStats
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.inventory import check_mapped_headers
from pipeline.errors import FailureRateError, format_count
from pipeline.readers.source import Listing
from pipeline.readers.urls.store import FAILED, OK, RETRY, DownloadRecord, DownloadStore, convert_records
from pipeline.readers.urls.url_source import UrlSource
from pipeline.stages.download import transfer
from pipeline.stages.download.selection import UrlSelection, can_apply_budget, select_urls
from pipeline.stages.failure_rate import MAX_EXAMPLES, Attempts
from pipeline.stages.stage import Context, StagePlan
from pipeline.storage.hashing import hash_strings
from pipeline.storage.output import Writer

STAGE = "download"
_MIN_MERGED_RECORDS = 2000  # the journal is merged at this size, or at a twentieth of the pending URLs


@dataclass(frozen=True)
class _Downloads:
    """The state of the selected rows of the list."""

    source: UrlSource
    # The list's and the records' columns; `is_stored`, whether the output has the video; and `current_attempt_key`.
    rows: pl.DataFrame
    stored_video_keys: set[str]


type DownloadPlan = StagePlan[UrlSelection, _Downloads]


def _read_downloads(context: Context, source: UrlSource, selection: UrlSelection) -> _Downloads:
    job = context.job
    rows = source.read_rows().filter(pl.col("id").is_in(selection.ids.implode()))
    _, video_keys = source.store.list_videos()
    is_stored = pl.col("video_key").is_in(pl.Series(list(video_keys), dtype=pl.String).implode()).fill_null(False)
    if job.keep_missing:  # a download that was deleted to free space is not needed while its features are kept
        kept_ids = Catalog.load(context.output, job).get_all_rows().filter("kept")["id"]
        is_stored |= pl.col("id").is_in(kept_ids.implode()) & pl.col("status").eq_missing(OK)
    prefix = f"{job.allow_private_urls} {float(job.download.max_megabytes)} "
    attempt_keys = pl.Series(hash_strings((prefix + rows["request_url"]).to_list())).cast(pl.String)
    return _Downloads(source, rows.with_columns(is_stored=is_stored, current_attempt_key=attempt_keys), video_keys)


def _select_pending(context: Context, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the rows to try. A permanent failure is retried once its credentials or the job's limits change."""
    policy = context.policy
    if policy.read_only:
        is_final = pl.col("status") != OK
    else:
        is_final = (pl.col("status") == FAILED) & (pl.col("attempt_key") == pl.col("current_attempt_key"))
    should_retry = policy.retry_failed or policy.is_forced(STAGE)
    return rows.filter(~pl.col("is_stored"), ~is_final.fill_null(False) | should_retry)


def _build_plan(context: Context, selection: UrlSelection, downloads: _Downloads, stats: StageStats) -> DownloadPlan:
    job = context.job
    notes = downloads.source.url_list.format_notes()
    if job.budget and not can_apply_budget(context, downloads.source):
        notes.append("`urls` has no titles to choose by, so `budget` applies only after every video is downloaded.")
    if stats.failed_count:
        subject = format_count(stats.failed_count, "URL[s]")
        notes.append(f"{subject} could not be downloaded. `webly export JOB failures FILE` gives the reasons.")
        if not job.allow_private_urls and urllib.request.getproxies().keys() & {"http", "https", "all"}:
            notes.append("The environment's proxy is used only with `allow_private_urls: true`.")
    return StagePlan(selection, (), {STAGE: stats}, notes, work=downloads)


def plan_stage(context: Context) -> DownloadPlan:
    job = context.job
    source = job.source
    assert isinstance(source, UrlSource)
    context.output.checksum(source.list_location, "urls")  # raises if the file is missing
    if job.columns:
        check_mapped_headers(job, Listing("", {}))
    selection = select_urls(context, source)
    downloads = _read_downloads(context, source, selection)
    pending_count = len(_select_pending(context, downloads.rows))
    stored_count = int(downloads.rows["is_stored"].sum())
    failed_count = len(downloads.rows) - pending_count - stored_count
    reason = "URLs are new, or failed before" if pending_count else ""
    plan = _build_plan(context, selection, downloads, StageStats(pending_count, stored_count, failed_count, reason))
    if pending_count and not context.policy.read_only:
        plan.notes.append("The stages after `download` count only the videos that are downloaded so far.")
    return dataclasses.replace(plan, blocks_later_stages=not stored_count and not context.policy.read_only)


def _download_pending(context: Context, downloads: _Downloads, pending: pl.DataFrame, writer: Writer) -> None:
    store = downloads.source.store
    # Sorting by a hash spreads each host over the batches. Retries come last, so that they cannot exhaust a host's
    # allowance of failures before its new URLs are tried.
    rows = pending.unique("url_key", keep="first").sort(
        pl.col("status").is_in([FAILED, RETRY]).fill_null(False), "url_key"
    )
    rows = rows.with_columns(attempt_key="current_attempt_key")
    unmerged_records: list[DownloadRecord] = []
    with context.timings.track_task(STAGE, len(rows)) as advance:
        for records in transfer.download_urls(context, store, rows, downloads.stored_video_keys):
            advance(len(records))
            unmerged_records += records
            if len(unmerged_records) >= max(_MIN_MERGED_RECORDS, len(rows) // 20):
                store.merge_records(writer, convert_records(unmerged_records))
                unmerged_records = []
    store.merge_records(writer, convert_records(unmerged_records))


def _share_failures(store: DownloadStore, rows: pl.DataFrame, writer: Writer) -> pl.DataFrame:
    """Return `rows`, in which a URL that left its video to another URL has the failure of that one."""
    is_waiting = ~pl.col("is_stored") & pl.col("status").eq_missing(OK)
    failures = rows.filter(pl.col("status") != OK).select("video_key", "status", "reason").unique("video_key")
    shared = rows.filter(is_waiting).drop("status", "reason").join(failures, on="video_key")
    store.merge_records(writer, shared.select(convert_records([]).columns))
    return rows.update(shared.select("id", "status", "reason"), on="id")


def _count_attempts(rows: pl.DataFrame) -> Attempts:
    failures = rows.filter(~pl.col("is_stored"))
    examples = (
        f"{video_id}: {reason}" for video_id, reason in failures.select("id", "reason").head(MAX_EXAMPLES).rows()
    )
    return Attempts(len(rows), len(failures), tuple(examples))


def execute_stage(context: Context, plan: DownloadPlan, writer: Writer) -> DownloadPlan:
    downloads = plan.work
    assert downloads
    store = downloads.source.store
    store.merge_records(writer)  # those of a killed run
    pending = _select_pending(context, downloads.rows)
    rows = downloads.rows
    if len(pending):
        _download_pending(context, downloads, pending, writer)
        rows = _share_failures(store, _read_downloads(context, downloads.source, plan.result).rows, writer)
    is_reported = pl.col("reason").is_not_null() & (~pl.col("is_stored") | (pl.col("status") == OK))
    store.write_failures(rows.filter(is_reported).select("id", pl.lit(STAGE).alias("stage"), "reason"), writer)

    attempts = _count_attempts(rows.join(pending, on="id", how="semi", maintain_order="left"))
    stored_count = int(rows["is_stored"].sum())
    new_count = attempts.tried_count - attempts.failed_count
    stats = StageStats(new_count, stored_count - new_count, len(rows) - stored_count, plan.stats[STAGE].reason)
    plan = _build_plan(context, plan.result, downloads, stats)
    if not stored_count:
        counts = {"computed": 0, "reused": 0, "failed": stats.failed_count}
        raise FailureRateError(
            f"No video could be downloaded: {_count_attempts(rows).describe_failures()} "
            "Fix the cause, and run with --retry-failed.",
            {"stages": {STAGE: counts}, "notes": plan.notes, "failures": attempts.summarize_counts()},
        )
    return dataclasses.replace(plan, attempts=attempts, work=None)
