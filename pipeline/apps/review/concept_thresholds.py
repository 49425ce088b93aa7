"""Saves and removes one concept's threshold in the app, and undoes those changes."""

import secrets
import threading
from collections.abc import Callable
from typing import Annotated, NamedTuple

from fastapi import Body

from pipeline.apps.review import curves
from pipeline.apps.review.curves import ThresholdState
from pipeline.apps.review.service import PageData, ReviewService
from pipeline.apps.review.session import ReviewSession, Text
from pipeline.errors import InputError
from pipeline.evaluation.curves import CALIBRATION

Name = Annotated[str, Body()]


def _get_model_concept(service: ReviewService, concept: str) -> str:
    """Return the model's spelling of a concept's name."""
    column = service.columns[service.get_concept_index(concept)]
    if column is None:
        raise InputError(f"The model does not score '{concept}', so it has no threshold. Retrain first.")
    return service.run.model_concepts[column]


class _Change(NamedTuple):
    model: str
    name: str
    before: ThresholdState
    after: ThresholdState


class ThresholdHandlers:
    """A public method handles one route. `model` is the key of the model that the page shows."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._lock = threading.Lock()
        self._changes: dict[str, _Change] = {}  # by change id

    def _get_service(self, model: str) -> ReviewService:
        service = self._session.service
        if model != service.run.model.key:
            raise InputError(f"This threshold is for model {model}, which has been replaced. Reload the page.")
        return service

    def _apply_change(self, service: ReviewService, concept: str, write_state: Callable[[str], object]) -> PageData:
        """Call `write_state` with the model's name of `concept`, and return the `changeId` with which to undo that."""
        name = _get_model_concept(service, concept)
        change_id = secrets.token_hex(8)
        with self._lock:
            before = curves.read_threshold_state(service.run, name)
            write_state(name)
            after = curves.read_threshold_state(service.run, name)
            self._changes[change_id] = _Change(service.run.model.key, name, before, after)
            service.reload_thresholds()
        return {"changeId": change_id}

    def get_threshold(self, concept: Text) -> PageData:
        """Return `SavedThreshold` of static/models.d.ts."""
        service = self._session.service
        record = curves.read_threshold_state(service.run, _get_model_concept(service, concept)).record
        return {
            "isSaved": record is not None,
            "target": (record or {}).get("target"),
            "isRefitMeasured": service.run.statistics.basis != CALIBRATION,
        }

    def save_threshold(self, model: Name, concept: Name, threshold: Annotated[float, Body()]) -> PageData:
        """Save the point of the concept's curve that is nearest to `threshold`."""
        service = self._get_service(model)
        all_curves = service.get_curves()
        return self._apply_change(
            service, concept, lambda name: curves.save_concept_threshold(service.run, all_curves, name, threshold)
        )

    def remove_threshold(self, model: Name, concept: Name) -> PageData:
        service = self._get_service(model)
        return self._apply_change(
            service, concept, lambda name: curves.write_threshold_state(service.run, name, ThresholdState())
        )

    def undo_change(self, change_id: Annotated[str, Body(embed=True, alias="changeId")]) -> PageData:
        """Restore the state before a change, unless the threshold has been changed again since."""
        with self._lock:
            if not (change := self._changes.get(change_id)):
                raise InputError(
                    "This change of a threshold is already undone, or was made before the app was restarted. "
                    "Choose the threshold on its curve instead."
                )
            service = self._get_service(change.model)
            if curves.read_threshold_state(service.run, change.name) != change.after:
                raise InputError(
                    f"The threshold of '{change.name}' has been changed since, and an undo would lose that change. "
                    "Choose the threshold on its curve instead."
                )
            curves.write_threshold_state(service.run, change.name, change.before)
            del self._changes[change_id]
            service.reload_thresholds()
        return {}
