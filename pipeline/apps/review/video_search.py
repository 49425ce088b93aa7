"""The request handlers of the search page. static/search.d.ts has the JSON schema."""

import re
from typing import Annotated

import polars as pl
from fastapi import Query

from pipeline.apps.review.annotation_store import Verdicts
from pipeline.apps.review.service import PageData, ReviewService
from pipeline.apps.review.session import ReviewSession, Text
from pipeline.apps.review.title_search import TitleSearcher
from pipeline.names import normalize_name

_PAGE_SIZE = 24
_COUNT_LIMIT = 10_000  # title matches beyond the offset; counting all would be slow for common words
_OPERATOR_WORD = re.compile(r"(?:^| )(?:and|or|not)(?: |$)")

Offset = Annotated[int, Query(ge=0, le=10**9)]


def _read_verdicts(service: ReviewService, concept_name: str) -> Verdicts:
    return service.refresh_verdicts()[service.get_concept_index(concept_name)] if concept_name else {}


class SearchHandlers:
    """`concept` selects the verdicts that the results show, and has no effect on their order."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._title_searcher: tuple[int, TitleSearcher] | None = None  # with the digest of the texts that it holds
        self._get_title_searcher(session.service)

    def _get_title_searcher(self, service: ReviewService) -> TitleSearcher:
        catalog = service.run.catalog
        if not self._title_searcher or self._title_searcher[0] != catalog.totals.text_digest:
            self._title_searcher = catalog.totals.text_digest, TitleSearcher(service.videos, catalog.alias_rows)
        return self._title_searcher[1]

    def find_by_title(self, text: Text, concept: Text = "", offset: Offset = 0) -> PageData:
        """Return a page of the videos that `text` identifies, or whose id and title have all its words."""
        service = self._session.service
        matches = self._get_title_searcher(service).find_videos(text, offset + _COUNT_LIMIT)
        row_ids = matches.row_ids.slice(offset, _PAGE_SIZE)
        return {
            "count": len(matches.row_ids),
            "isCountExact": matches.is_complete,
            "examples": service.build_cards(row_ids.to_frame(), _read_verdicts(service, concept)),
            "isReference": matches.is_reference,
            "hasOperators": _OPERATOR_WORD.search(normalize_name(text)) is not None,
        }

    def search_by_content(self, text: Text, concept: Text = "", offset: Offset = 0) -> PageData:
        """Return the best videos, each with its best moment, from the first to one page beyond `offset`.

        Annotations, retraining and the depth of an index scan all change the ranking between two requests, so a slice
        of it could skip or repeat videos. The page instead appends those that it does not show yet.
        """
        service = self._session.service
        searcher = self._session.get_searcher()
        annotations = service.annotations.refresh_snapshot().annotations
        count = offset + _PAGE_SIZE
        hits = searcher.search_distinct_videos(
            text, count + 1, service.run.scanner.feature_store.has_times, annotations
        )
        rows = service.videos.select("id", "place").filter(pl.col("id").is_in([hit["id"] for hit in hits]))
        row_ids = dict(rows.iter_rows())
        # The searcher is loaded later than `service`, so it has the videos that another run has added since.
        shown_hits = [hit for hit in hits[:count] if hit["id"] in row_ids]
        rows = pl.Series("place", [row_ids[hit["id"]] for hit in shown_hits], pl.Int64).to_frame()
        cards = service.build_cards(rows, _read_verdicts(service, concept))
        for card, hit in zip(cards, shown_hits, strict=True):
            card |= {key: hit.get(key) for key in ("score", "start", "end")}
        return {"examples": cards, "hasMore": len(hits) > count, "isIndexed": searcher.index is not None}
