"""Renders frame strips and clips of the job's videos in a pool of decoder processes."""

import functools
import os
import queue
from typing import Any

from pipeline.data.catalog.catalog import Catalog
from pipeline.media.decoder_process import DecoderProcess
from pipeline.media.hub_excerpts import download_excerpt_files
from pipeline.media.sampling import Excerpt

STRIP_DECODER_COUNT = min(max(os.cpu_count() or 1, 2), 8)
_CLIP_DECODER_COUNT = 2  # a separate pool, so that a clip never waits for a page of strips
_TIMEOUT_SECONDS = 20
_STRIP_FRAME_COUNT = 3
_STRIP_FRAME_PIXELS = 192
_CLIP_PIXELS = 640


class PreviewRenderer:
    """The methods take `video`, a row of the catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        decoder_count = _CLIP_DECODER_COUNT + STRIP_DECODER_COUNT
        self._decoders = [DecoderProcess("pyav", _TIMEOUT_SECONDS) for _ in range(decoder_count)]
        self._clip_pool = queue.LifoQueue[DecoderProcess]()
        self._strip_pool = queue.LifoQueue[DecoderProcess]()
        for index, decoder in enumerate(self._decoders):
            (self._clip_pool if index < _CLIP_DECODER_COUNT else self._strip_pool).put(decoder)
        self._render_cached = functools.lru_cache(512)(self._render_excerpt)

    def start_decoders(self) -> None:
        for decoder in self._decoders:
            decoder.start_process()

    def _render_excerpt(self, excerpt: Excerpt) -> bytes:
        excerpt = download_excerpt_files(excerpt)
        pool = self._strip_pool if excerpt.still_count else self._clip_pool
        decoder = pool.get()
        try:
            return decoder.render_excerpt(excerpt)
        finally:
            pool.put(decoder)

    def render_strip(self, video: dict[str, Any], start: float | None, end: float | None) -> bytes:
        location, _ = self._catalog.get_media_locations(video["path"], None)
        return self._render_cached(Excerpt(location, start, end, _STRIP_FRAME_PIXELS, _STRIP_FRAME_COUNT))

    def render_clip(self, video: dict[str, Any], start: float, end: float) -> bytes:
        location, audio_location = self._catalog.get_media_locations(video["path"], video["sound"])
        return self._render_cached(Excerpt(location, start, end, _CLIP_PIXELS, audio_location=audio_location))

    def close(self) -> None:
        for decoder in self._decoders:
            decoder.close()
