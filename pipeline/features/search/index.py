"""Candidate retrieval: scan the segments' codes, rescore the top segments exactly, and read their videos."""

import functools
import math
import mmap
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import faiss
import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.features.search import partitions
from pipeline.models.model import Model
from pipeline.models.normalizer import Normalizer
from pipeline.models.timeline import Features, Segments, Timeline
from pipeline.storage import files, migrations

_CANDIDATES_PER_HIT = 20

type _Probes = tuple[np.ndarray, np.ndarray]  # (queries, probes) scores and ids of the inverted lists to scan
type _Selection = list[tuple[_Partition, np.ndarray]]  # indices of segments or videos within each partition


class _Partition:
    def __init__(self, locations: dict[str, str], feature_dim: int) -> None:
        self._locations = locations
        self._dtype = partitions.get_vector_dtype(feature_dim)
        self._is_remote = files.is_uri(locations["codes"])
        if self._is_remote:
            self.codes = faiss.deserialize_index(np.frombuffer(files.read(locations["codes"]), np.uint8))
        else:
            self.codes = faiss.read_index(locations["codes"])

    @functools.cached_property
    def _vectors(self) -> Any:
        location = self._locations["vectors"]
        if self._is_remote:
            return files.open_file(location)
        with open(location, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)  # a query reads scattered rows, so readahead would multiply its I/O
        return np.frombuffer(mapping, self._dtype)

    @functools.cached_property
    def videos(self) -> pa.Table:
        open_file = files.open_file if self._is_remote else pa.memory_map
        return migrations.migrate_index_names(pa.ipc.open_file(open_file(self._locations["names"])).read_all())

    @functools.cached_property
    def id_hashes(self) -> pl.Series:
        """The 64-bit hashes of the ids, which are several times faster to search than the strings."""
        return pl.Series(self.videos["id"]).hash()

    @functools.cached_property
    def segments(self) -> Segments:
        """One segment for each row of the codes."""
        times = self.videos["times"].combine_chunks()
        offsets = np.from_dlpack(times.offsets)  # `to_numpy` imports pandas, which is slow
        return Segments(np.diff(offsets).astype(int) // 2, np.from_dlpack(times.values).reshape(-1, 2))

    def scan_codes(self, queries: np.ndarray, depth: int, probes: _Probes | None) -> tuple[np.ndarray, np.ndarray]:
        """Return (queries, depth) approximate scores and their rows, which are padded with -1."""
        depth = min(depth, self.codes.ntotal)
        if probes is None:
            return self.codes.search(queries, depth)
        list_scores, list_ids = probes
        self.codes.nprobe = list_ids.shape[1]
        return self.codes.search_preassigned(queries, depth, list_ids, list_scores)

    def read_vectors(self, rows: np.ndarray) -> np.ndarray:
        if not self._is_remote:
            return self._vectors.take(rows)
        size = self._dtype.itemsize
        with ThreadPoolExecutor(32) as pool:
            records = pool.map(functools.partial(self._vectors.read_at, size), (rows * size).tolist())
            return np.frombuffer(b"".join(records), self._dtype)


class SearchIndex:
    def __init__(self, output: str, description: dict[str, Any], model: Model) -> None:
        """`description` is the content of `CURRENT_INDEX_FILE`."""
        directory = files.join(output, description["folder"])
        self._normalizer = Normalizer.from_bytes(files.read(files.join(directory, description["normaliser"])))
        self._direction_scale = partitions.compute_direction_scale(self._normalizer, model.branches[0].normalizer)
        self._probe_fraction = description.get("scanned_share", 1)
        thread_count = faiss.omp_get_max_threads()
        self._pool = ThreadPoolExecutor(thread_count, initializer=faiss.omp_set_num_threads, initargs=(1,))

        def open_partition(file_names: dict[str, str]) -> _Partition:
            locations = {kind: files.join(directory, name) for kind, name in file_names.items()}
            return _Partition(locations, len(self._direction_scale))

        self._partitions = list(self._pool.map(open_partition, description["segments"]))

    def _find_top_segments(self, directions: np.ndarray, depth: int) -> _Selection:
        """Return the segments that are among the top `depth` by approximate inner product with any direction."""
        queries = partitions.pad_columns(directions * self._direction_scale)
        probes = None
        if self._probe_fraction < 1:
            codes = self._partitions[0].codes  # all partitions have the same coarse quantizer
            probes = codes.quantizer.search(queries, round(self._probe_fraction * codes.nlist))
        results = list(self._pool.map(lambda partition: partition.scan_codes(queries, depth, probes), self._partitions))
        all_scores = np.hstack([scores for scores, _ in results])
        thresholds = np.sort(all_scores, axis=1)[:, [-min(depth, all_scores.shape[1])]]
        top_rows = [np.unique(rows[(scores >= thresholds) & (rows >= 0)]) for scores, rows in results]
        return list(zip(self._partitions, top_rows, strict=True))

    def _read_features(self, segments: _Selection) -> Features:
        vectors = np.concatenate([partition.read_vectors(rows) for partition, rows in segments])
        return partitions.dequantize_features(self._normalizer, vectors)

    def _read_timeline(self, videos: _Selection) -> Timeline:
        selection = [(partition, partition.segments.get_rows(indices)) for partition, indices in videos]
        counts = np.concatenate([partition.segments.counts[indices] for partition, indices in videos])
        segments = Segments(counts, np.concatenate([partition.segments.times[rows] for partition, rows in selection]))
        features = self._read_features(selection)
        means = {name: segments.average_by_video(values) for name, values in features.items()}
        return Timeline(segments.counts, segments.times, means, features)

    def _locate_videos(self, video_ids: Iterable[str]) -> pl.DataFrame:
        """Return the `partition` and the index within it (`video`) of each of `video_ids` that is in the index."""
        requested = pl.Series(list(video_ids), dtype=pl.String).hash().implode()
        masks = [partition.id_hashes.is_in(requested) for partition in self._partitions]
        tables = [mask.arg_true().to_frame("video") for mask in masks]
        return pl.concat(table.select(partition=index, video="video") for index, table in enumerate(tables))

    def _locate_segments(self, segments: _Selection) -> pl.DataFrame:
        """Return the `partition` and the `video` of each segment."""
        videos = [partition.segments.first_rows.searchsorted(rows, side="right") - 1 for partition, rows in segments]
        partition_indices = np.repeat(np.arange(len(videos)), list(map(len, videos)))
        return pl.DataFrame({"partition": partition_indices, "video": np.concatenate(videos)})

    def _group_videos(self, videos: pl.DataFrame) -> _Selection:
        grouped = videos.sort("partition", "video").group_by("partition", maintain_order=True).agg("video")
        return [(self._partitions[index], np.array(indices)) for index, indices in grouped.iter_rows()]

    def _read_names(self, videos: _Selection) -> pl.DataFrame:
        tables = (
            partition.videos.select(["id", "title"]).take(pl.Series(indices).to_arrow())
            for partition, indices in videos
        )
        return pl.DataFrame(pa.concat_tables(tables))

    def find_candidates(
        self,
        directions: np.ndarray,
        score: Callable[[Features], np.ndarray],
        top: int,
        required_ids: Collection[str] = (),
    ) -> tuple[pl.DataFrame, Timeline]:
        """Return the ids, titles and segments of the videos with the best segments: enough to contain the `top`.

        The videos of `required_ids` are included regardless of their scores.
        """
        segments = self._find_top_segments(directions, depth=(500 + 5 * top) * (3 if len(directions) > 1 else 1))
        candidates = self._locate_segments(segments).with_columns(score=score(self._read_features(segments)))
        candidates = candidates.group_by("partition", "video").max().top_k(2 * top + 20, by="score").drop("score")
        if required_ids:
            candidates = pl.concat([candidates, self._locate_videos(required_ids)], how="vertical_relaxed").unique()
        selection = self._group_videos(candidates)
        return self._read_names(selection), self._read_timeline(selection)

    def find_candidates_among(
        self, direction: np.ndarray, video_ids: pl.Series, top: int
    ) -> tuple[pl.DataFrame, Timeline]:
        """Return the ids, titles and segments of enough of `video_ids` to contain their `top` along `direction`.

        The scan's depth grows with the share of other videos. Where that would cost more, all of `video_ids` are read.
        """
        segment_count = sum(partition.codes.ntotal for partition in self._partitions)
        depth = _CANDIDATES_PER_HIT * top * math.ceil(segment_count / len(video_ids))
        while depth < len(video_ids):
            videos = self._locate_segments(self._find_top_segments(direction[None], depth)).unique()
            videos = videos.sort("partition", "video")
            found_ids = self._read_names(self._group_videos(videos))["id"]
            requested_ids = video_ids.filter(video_ids.is_in(found_ids.implode()))  # hashes only the short series
            videos = videos.filter(found_ids.is_in(requested_ids.implode()))
            if len(videos) >= top:
                break
            depth *= 4
        else:
            videos = self._locate_videos(video_ids)
        selection = self._group_videos(videos) or [(self._partitions[0], np.empty(0, int))]
        return self._read_names(selection), self._read_timeline(selection)

    def read_video_features(self, video_id: str) -> Features | None:
        """Return the mean features of a video, or None if it is not in the index."""
        for partition in self._partitions:
            index = partition.videos["id"].index(video_id).as_py()
            if index >= 0:
                return self._read_timeline([(partition, np.array([index]))]).means
        return None
