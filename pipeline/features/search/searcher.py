"""Ranking of a corpus's videos or moments with a model, through the index or else by an exact scan."""

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from pipeline.data.catalog.rows import gather_rows
from pipeline.data.feature_store.annotations import Annotations
from pipeline.data.feature_store.sampling import VideoSubset
from pipeline.data.feature_store.store import FeatureStore
from pipeline.encoders import prompts
from pipeline.encoders.settings import EncoderSettings
from pipeline.encoders.spec import EncoderSpec
from pipeline.errors import InputError, format_suggestion
from pipeline.features.search.query import Query, parse_query
from pipeline.features.search.terms import TermScorer, TextTerm
from pipeline.models import pooling
from pipeline.models.model import Model, compute_probabilities
from pipeline.models.thresholds import compute_threshold_logits
from pipeline.models.timeline import Features, Timeline
from pipeline.runtime.settings import Resources
from pipeline.storage import files

if TYPE_CHECKING:
    from pipeline.features.search.index import SearchIndex

_SCAN_BATCH_SIZE = 4096  # segments
_REFERENCE_VIDEO_COUNT = 1000  # over which the cosines to a free text are standardized
_MAX_DEPTH_FACTOR = 256  # the index scans 5 segments per hit, so this suffices for videos of 1,280 segments
_TEXT_ENCODER_LOCK = threading.Lock()  # so that concurrent queries load the encoder once

type _Batch = tuple[pl.DataFrame, Timeline]
type _HitScorer = Callable[[pl.DataFrame, Timeline], pl.DataFrame]  # returns a row with a `score` for each hit
type _QueryScorer = Callable[[Query, TermScorer, Annotations, pl.DataFrame, Timeline], pl.DataFrame]


def _score_videos(
    query: Query, scorer: TermScorer, annotations: Annotations, rows: pl.DataFrame, timeline: Timeline
) -> pl.DataFrame:
    logits = annotations.apply_to_videos(rows["id"], timeline, scorer.score_videos(timeline))
    return rows.with_columns(score=query.compute_probability(logits))


def _score_moments(
    query: Query, scorer: TermScorer, annotations: Annotations, rows: pl.DataFrame, timeline: Timeline
) -> pl.DataFrame:
    """A query of one concept uses its threshold. Any other query has none, and uses 0.5."""
    offset = 0.0
    if len(query.terms) == len(query.required_concepts) == 1:
        name = scorer.model.concepts[query.required_concepts[0]]
        offset = compute_threshold_logits(scorer.model.thresholds, [name])[0]
    logits = annotations.apply_to_segments(rows["id"], timeline, scorer.score_segments(timeline) - offset)
    probabilities = query.compute_probability(logits).clip(1e-300, 1 - 1e-15)
    moments = pooling.find_moments(timeline, (np.log(probabilities) - np.log1p(-probabilities))[:, None])
    times = moments.select(pooling.round_seconds(pl.col("start", "end")))
    scores = compute_probabilities(moments["logit"].to_numpy() + offset)
    return rows[moments["video"]].with_columns(score=scores).hstack(times)


def _score_best_moments(
    query: Query, scorer: TermScorer, annotations: Annotations, rows: pl.DataFrame, timeline: Timeline
) -> pl.DataFrame:
    moments = _score_moments(query, scorer, annotations, rows, timeline)
    return moments.sort("score", descending=True, maintain_order=True).unique("id", keep="first")


@functools.lru_cache(256)
def _embed_text(settings: EncoderSettings, text: str) -> np.ndarray:
    with _TEXT_ENCODER_LOCK:
        return prompts.embed_texts(settings, [text])[0]


@dataclass(frozen=True)
class Searcher:
    """Holds a job's model and index, so that they are loaded once for many queries."""

    model: Model
    corpus: FeatureStore
    index: SearchIndex | None
    annotations: Annotations
    resources: Resources
    new_names: dict[str, str] = field(default_factory=dict)  # of the model's concepts that the job has renamed

    @functools.cached_property
    def _text_encoder(self) -> tuple[str, EncoderSettings, np.ndarray] | None:
        """The first modality whose encoder embeds text, its settings, and its features for a sample of videos."""
        for name, origin in self.model.encoders.items():
            spec = (
                EncoderSpec.from_metadata(EncoderSettings(**origin["settings"]), origin["facts"])
                if "settings" in origin
                else None
            )
            if spec and spec.reads_text:
                return name, spec.settings, self._read_reference_features(name)
        return None

    @functools.cached_property
    def _paths(self) -> pl.DataFrame:
        """The id and path of each video file. Imported features have none."""
        if not any("settings" in origin for origin in self.model.encoders.values()):
            return pl.DataFrame(schema={"id": pl.String, "path": pl.String})
        return self.corpus.catalog.get_all_rows().filter("live", "present").select("id", "path")

    def _read_reference_features(self, modality: str) -> np.ndarray:
        """Return the features of the first shards. Videos are assigned to shards at random, so these are a sample."""
        batches: list[np.ndarray] = []
        for shard in self.corpus.select_modalities([modality]).list_shards("all"):
            batches.append(shard.read_features()[1][modality])
            if sum(map(len, batches)) >= _REFERENCE_VIDEO_COUNT:
                break
        return np.concatenate(batches)

    def _embed_term(self, text: str) -> TextTerm:
        if not self._text_encoder:
            hint = format_suggestion(text, self.model.concepts)
            raise InputError(f"The model has no concept '{text}', and no encoder that reads free text.{hint}")
        modality, settings, features = self._text_encoder
        return TextTerm.fit(modality, _embed_text(settings, text), features)

    def _scan_corpus(self) -> Iterator[_Batch]:
        for shard in self.corpus.list_shards("all"):
            rows, timeline = shard.read_timeline()
            for batch in timeline.split_batches(_SCAN_BATCH_SIZE):
                yield rows[batch].select("id", "place"), timeline[batch]

    def _rank_hits(
        self, score_hits: _HitScorer, find_candidates: Callable[[SearchIndex], _Batch], top: int, excluded_ids: set[str]
    ) -> list[dict[str, Any]]:
        hits = None
        for rows, timeline in [find_candidates(self.index)] if self.index else self._scan_corpus():
            batch_hits = score_hits(rows, timeline).filter(~pl.col("id").is_in(excluded_ids))
            hits = batch_hits if hits is None else pl.concat([hits, batch_hits])
            hits = hits.top_k(top, by=["score", "id"], reverse=[False, True])
        if hits is None:
            return []
        if not self.index:
            hits = hits.sort("place", maintain_order=True)
            hits = hits.hstack(gather_rows(self.corpus.catalog.texts.get_locations(), hits["place"], ["title"])).drop(
                "place"
            )
        paths = self._paths.filter(pl.col("id").is_in(hits["id"].implode()))
        locations = {video_id: self.corpus.catalog.format_path(path) for video_id, path in paths.iter_rows()}
        records = hits.sort("score", "id", descending=[True, False]).to_dicts()
        return [{"id": hit["id"], "title": hit["title"], "path": locations.get(hit["id"])} | hit for hit in records]

    def _parse_query(self, text: str) -> Query:
        return parse_query(text, [self.new_names.get(name, name) for name in self.model.concepts])

    def _prepare_query(self, text: str, annotations: Annotations) -> tuple[Query, TermScorer, Annotations]:
        """Return the parsed query, the scorer of its terms, and the annotations with one column per term."""
        concepts = self.model.concepts
        query = self._parse_query(text)
        terms = [self._embed_term(term) if isinstance(term, str) else term for term in query.terms]
        term_concepts = [None if isinstance(term, str) else concepts[term] for term in query.terms]
        return query, TermScorer(self.model, terms), annotations.select_concepts(term_concepts)

    def can_score(self, text: str) -> bool:
        """Return whether every term of a query is a concept, or else an encoder reads free text."""
        terms = self._parse_query(text).terms
        return all(isinstance(term, int) for term in terms) or self._text_encoder is not None

    def score_segments(self, text: str, video_id: str, timeline: Timeline, annotations: Annotations) -> np.ndarray:
        """Return the (segments,) probabilities of a query, for the `timeline` of one video."""
        query, scorer, term_annotations = self._prepare_query(text, annotations)
        logits = term_annotations.apply_to_segments(pl.Series([video_id]), timeline, scorer.score_segments(timeline))
        return query.compute_probability(logits)

    def search(
        self, text: str, top: int = 20, moments: bool = False, annotations: Annotations | None = None
    ) -> list[dict[str, Any]]:
        """Return the best hits, without the videos that are annotated as wrong for a concept that the query requires.

        `annotations` replaces those that were read when the searcher was created.
        """
        return self._search_with(
            _score_moments if moments else _score_videos, text, top, annotations or self.annotations
        )

    def search_distinct_videos(
        self, text: str, top: int, moments: bool, annotations: Annotations
    ) -> list[dict[str, Any]]:
        """Return the hits of `search`, but with `moments` only the best one of each video."""
        score_hits = _score_best_moments if moments else _score_videos
        hits = self._search_with(score_hits, text, top, annotations)
        depth = top
        # The index's best segments may all belong to a few long videos.
        while self.index and moments and len(hits) < top and depth < _MAX_DEPTH_FACTOR * top:
            depth *= 4
            hits = self._search_with(score_hits, text, depth, annotations)
        return hits[:top]

    def _search_with(
        self, score_query: _QueryScorer, text: str, top: int, annotations: Annotations
    ) -> list[dict[str, Any]]:
        concepts = self.model.concepts
        query, scorer, term_annotations = self._prepare_query(text, annotations)
        required_annotations = term_annotations.select_concepts([concepts[term] for term in query.required_concepts])
        rejected_ids = set(required_annotations.verdicts.filter(~pl.col("is_right"))["id"])

        def find_candidates(index: SearchIndex) -> _Batch:
            # The index ignores annotations, which can move a video into or out of the top ranks.
            annotated_ids = set(term_annotations.list_videos()["id"])
            return index.find_candidates(
                query.combine_directions(scorer.compute_directions()),
                lambda features: query.compute_probability(scorer.compute_logits(features)),
                top + len(annotated_ids),
                required_ids=annotated_ids - rejected_ids,
            )

        score_hits = functools.partial(score_query, query, scorer, term_annotations)
        return self._rank_hits(score_hits, find_candidates, top, rejected_ids)

    def like(self, video: str, top: int = 20) -> list[dict[str, Any]]:
        """Return the videos most similar to `video`: a file, or an id in the corpus, which is then excluded."""
        normalizer = self.model.branches[-1].normalizer
        video_id, features = self._load_features(video)
        x = normalizer(features)[0]
        if not x.any():
            raise InputError(f"The video '{video_id}' has no features.")

        def compute_cosines(other_features: Features) -> np.ndarray:
            others = normalizer(other_features)
            return (others @ x / (np.linalg.norm(others, axis=1) * np.linalg.norm(x)).clip(1e-20)).astype(np.float64)

        return self._rank_hits(
            lambda rows, timeline: rows.with_columns(score=compute_cosines(timeline.means)),
            lambda index: index.find_candidates(x[None], compute_cosines, top + 1),
            top,
            {video_id},
        )

    def _load_features(self, video: str) -> tuple[str, Features]:
        """Return the id and the mean features of `video`, from the index, from its file or from the corpus."""
        if self.index and (features := self.index.read_video_features(video)):
            return video, features
        if files.stat(video):
            return video, self._extract_features(video)
        rows = self.corpus.catalog.resolve_ids(pl.Series([video])).filter("live")
        if not len(rows):
            raise InputError(f"'{video}' is neither the id of a video in the corpus nor a file.")
        return self.corpus.catalog.get_all_rows().join(rows, on="place")["id"].item(), VideoSubset.from_store(
            self.corpus, rows
        ).read_features()

    def _extract_features(self, location: str) -> Features:
        from pipeline.features.extraction.inference import extract_videos
        from pipeline.runtime.device import limit_torch_resources

        with limit_torch_resources(self.resources):
            video = next(extract_videos(self.model, [location], quiet=True))
        if video.error:
            raise InputError(f"{location}: {video.error}.")
        return video.timeline.means
