"""Builds the data that the offline report embeds: the app's responses, for as many examples as fit."""

import base64
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl

from pipeline.apps.review.annotation_store import VERDICT_NAMES, Verdicts
from pipeline.apps.review.previews import STRIP_DECODER_COUNT, PreviewRenderer
from pipeline.apps.review.run_results import RunResults
from pipeline.apps.review.service import PageData, ReviewService
from pipeline.data.catalog.rows import gather_rows
from pipeline.media.sampling import InvalidVideoError
from pipeline.names import normalize_name
from pipeline.readers.annotations import annotation_file

# For any corpus, these limits keep the page under 50 MB, and the time to write it to about a minute.
_MAX_EXAMPLES = 60_000
_MAX_IMAGES = 10_000
_MAX_IMAGE_BYTES = 20e6
_DECODING_TIMEOUT_SECONDS = 45.0

_Interval = tuple[str, float | None, float | None]  # video id, start and end


def _read_thumbnails(run: RunResults, row_ids: set[int]) -> dict[int, bytes]:
    """Return the thumbnails that extraction stored, by row id."""
    thumbnails: dict[int, bytes] = {}
    for features in run.model_features.features.values():
        missing_ids = pl.Series(sorted(row_ids - thumbnails.keys()), dtype=pl.Int64)
        images = gather_rows(features.artifact.get_locations(), missing_ids, ["thumbnail"])["thumbnail"]
        thumbnails |= {row_id: image for row_id, image in zip(missing_ids, images, strict=True) if image}
    return thumbnails


def _render_images(service: ReviewService, intervals: list[_Interval]) -> dict[_Interval, bytes]:
    """Return frame strips, within the time and size limits. An interval that is not decoded gets a thumbnail."""
    rows = service.videos.filter(pl.col("id").is_in([video_id for video_id, _, _ in intervals]))
    videos = {video["id"]: video for video in rows.to_dicts()}
    deadline = time.monotonic() + _DECODING_TIMEOUT_SECONDS

    def render_strip(interval: _Interval) -> bytes | None:
        video_id, start, end = interval
        with contextlib.suppress(InvalidVideoError, OSError):
            return renderer.render_strip(videos[video_id], start, end) if time.monotonic() < deadline else None
        return None

    renderer = PreviewRenderer(service.run.catalog)
    with contextlib.closing(renderer), ThreadPoolExecutor(STRIP_DECODER_COUNT) as pool:
        strips = dict(zip(intervals, pool.map(render_strip, intervals), strict=True))
    row_ids = {interval: videos[interval[0]]["place"] for interval in intervals}
    thumbnails = _read_thumbnails(service.run, {row_ids[interval] for interval in intervals if not strips[interval]})
    images = {}
    total_bytes = 0
    for interval, strip in strips.items():
        image = strip or thumbnails.get(row_ids[interval], b"")
        total_bytes += len(image)
        if image and total_bytes < _MAX_IMAGE_BYTES:
            images[interval] = image
    return images


def _attach_images(service: ReviewService, pages: list[PageData]) -> list[str]:
    """Return base64 images, and set each card's `imageIndex`. Cards early in their section have priority."""
    ranked_cards = [item for page in pages for section in page["sections"].values() for item in enumerate(section)]
    cards = [card for _, card in sorted(ranked_cards, key=lambda item: item[0])]
    intervals = [(card["id"], card["start"], card["end"]) for card in cards]
    images = _render_images(service, list(dict.fromkeys(intervals))[:_MAX_IMAGES])
    indices = {interval: index for index, interval in enumerate(images)}
    for card, interval in zip(cards, intervals, strict=True):
        card["imageIndex"] = indices.get(interval)
    return [base64.b64encode(image).decode() for image in images.values()]


def _describe_annotations(service: ReviewService, all_verdicts: dict[int, Verdicts]) -> dict[str, Any]:
    """Return the state of `reviewed`, with which a saved file is later merged. Times are Unix milliseconds."""
    location = service.run.job.reviewed
    names = {normalize_name(name): name for name in service.concept_names}
    log = annotation_file.read_log(location) if location else {}
    return {
        "rowCount": annotation_file.count_rows(service.run.pair_files.get_table("reviewed")) if location else 0,
        "verdicts": [
            [video_id, service.concept_names[concept], VERDICT_NAMES[verdict]]
            for concept, verdicts in all_verdicts.items()
            for video_id, verdict in zip(service.get_videos(list(verdicts))["id"], verdicts.values(), strict=True)
        ],
        "times": [
            [video_id, names[name], entry.time * 1000] for (video_id, name), entry in log.items() if name in names
        ],
    }


def build_report_data(service: ReviewService) -> dict[str, Any]:
    concept_count = len(service.concept_names)
    section_size = int(np.clip(_MAX_EXAMPLES // (4 * concept_count), 1, 18))
    verdicts = service.store.read_verdicts()
    reviewed = _describe_annotations(service, verdicts)
    pages = [service.build_concept_page(concept, verdicts[concept], section_size) for concept in range(concept_count)]
    images = _attach_images(service, pages) if service.run.job.has_videos else []
    return {"overview": service.build_overview(), "pages": pages, "images": images, "reviewed": reviewed}
