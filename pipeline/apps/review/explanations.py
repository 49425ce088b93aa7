"""Serves `webly explain` to the app: `Explanation` in static/models.d.ts."""

import threading
from typing import Any

from pipeline.apps.explanation.explainer import Explainer
from pipeline.apps.explanation.printing import describe_label, list_terms
from pipeline.apps.review.run_results import RunResults
from pipeline.apps.review.service import PageData
from pipeline.apps.review.session import ReviewSession, Text

_NEIGHBOR_COUNT = 6  # fills the rows of a grid with two or three columns


class ExplanationHandlers:
    """Holds the `Explainer` of the displayed model, which is slow to open for a large corpus."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._lock = threading.Lock()
        self._cached: tuple[Any, Explainer] | None = None  # with the model and catalog that it is of

    def _get_explainer(self, run: RunResults) -> Explainer:
        key = run.model.key, run.catalog.totals.state_digest
        with self._lock:
            if not self._cached or self._cached[0] != key:
                self._cached = key, Explainer(run)
            return self._cached[1]

    def preload_explainer(self) -> None:
        """Explain one score, which opens the index or else reads the training examples."""
        service = self._session.service
        for row_id in service.candidates.examples["place"].head(1):
            self._get_explainer(service.run).explain_score(row_id, None, service.annotations.snapshot.annotations)

    def get_explanation(self, id: Text, concept: Text = "") -> PageData:
        """Return why a video has its score for `concept`, or for its top concept if that is empty."""
        service = self._session.service
        explainer = self._get_explainer(service.run)
        column = explainer.find_column(service.get_model_name(concept)) if concept else None
        annotations = service.annotations.refresh_snapshot().annotations
        result = explainer.explain_score(service.get_video(id)["place"], column, annotations, _NEIGHBOR_COUNT)
        fields = {name: result[name] for name in ("model", "score", "annotation", "moment", "neighbors", "notes")}
        return fields | {
            "concept": concept or result["concept"],  # the model has the former name of a renamed concept
            "modelScore": result["model_score"],
            "terms": list_terms(result),
            "labelText": describe_label(result),
        }
