"""Running the download workers, in this process or on Ray."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import polars as pl

from pipeline.data.catalog.sharded_artifact import ShardEntry
from pipeline.encoders.settings import EncoderSettings
from pipeline.encoders.spec import EncoderSpec, compute_encoder_key
from pipeline.media.sampling import Pictures, Sampling
from pipeline.readers.urls.coordinator import Coordinator
from pipeline.readers.urls.store import DownloadRecord, DownloadStore
from pipeline.stages.stage import Context

MAX_IN_PROCESS_URLS = 1000
_BATCH_SIZE = 64
_ASSUMED_SECONDS_PER_REQUEST = 5  # so a host's rate keeps this many times as many threads busy
_HOST_PATTERN = r"://([^/?#]*)"


def _load_sampling(settings: EncoderSettings) -> Sampling:
    from pipeline.encoders.encoder import load_encoder

    return load_encoder(settings).sampling


def find_resolution(context: Context) -> int:
    """Return the short side, in pixels, that no encoder has to enlarge. An encoder without a manifest is loaded."""
    job = context.job
    if job.download.resolution:
        return job.download.resolution
    samplings = []
    unknown_encoders = []
    for name, settings in job.features.items():
        key = compute_encoder_key(context.output.checksum, name, settings)
        metadata = context.output.open_artifact(f"features/{name}/{key}", ShardEntry).metadata
        if "sampling" in metadata:
            samplings.append(EncoderSpec.from_metadata(settings, metadata).sampling)
        else:
            unknown_encoders.append(settings)
    use_ray = not context.executor.should_run_in_process(is_small=True)
    samplings += context.executor.map_items(_load_sampling, unknown_encoders, use_ray)
    sizes = (sampling.resize for sampling in samplings if isinstance(sampling, Pictures))
    return max((size if isinstance(size, int) else min(size) for size in sizes), default=1)


def download_urls(
    context: Context, store: DownloadStore, rows: pl.DataFrame, stored_video_keys: set[str]
) -> Iterator[list[DownloadRecord]]:
    """Yield batches of committed records for `rows`, which have url, request_url, url_key and attempt_key."""
    from pipeline.readers.urls import addresses
    from pipeline.readers.urls.worker import THREAD_COUNT, DownloadRequest, DownloadWorker

    job = context.job
    settings = job.download
    resolution = find_resolution(context)
    requests = itertools.starmap(DownloadRequest, rows.select("request_url", "url_key", "attempt_key").iter_rows())
    batches = list(map(list, itertools.batched(requests, _BATCH_SIZE, strict=False)))
    use_ray = not context.executor.should_run_in_process(len(rows) <= MAX_IN_PROCESS_URLS)
    # Further tasks would only wait for their turn, on nodes that an autoscaler added for them.
    host_counts = rows["url"].str.extract(_HOST_PATTERN).value_counts()["count"]
    total_rate = settings.requests_per_second * len(rows) / host_counts.to_numpy().max()
    max_task_count = math.ceil(total_rate * _ASSUMED_SECONDS_PER_REQUEST / THREAD_COUNT)
    with contextlib.ExitStack() as stack:
        arguments = settings.requests_per_second, stored_video_keys
        if use_ray:
            coordinator = stack.enter_context(context.executor.share_object(Coordinator, *arguments))
        else:
            coordinator = Coordinator(*arguments)
        address_policy = None if job.allow_private_urls else addresses.is_public_address
        worker = DownloadWorker(store, coordinator, address_policy, resolution, settings.max_megabytes * 1e6)
        yield from context.executor.map_items(worker, batches, use_ray, max_task_count=max_task_count)
