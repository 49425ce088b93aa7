"""Serves `webly history` and `webly promote` to the app."""

from typing import Annotated

from fastapi import Body

from pipeline.apps.commands.history import history, promote
from pipeline.apps.review.service import PageData
from pipeline.apps.review.session import ReviewSession
from pipeline.errors import InputError, WeblyError


class HistoryHandlers:
    """A public method handles one route. static/models.d.ts has the JSON schema."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._job_file, *self._overrides = session.run_args

    def get_history(self) -> PageData:
        """Return the job's models, newest first, and the key of the one that the app shows."""
        models = history(self._job_file, *self._overrides)[::-1]
        return {"models": models, "displayedModel": self._session.service.run.model.key}

    def promote_model(self, model: Annotated[str, Body(embed=True, max_length=64)]) -> PageData:
        """Make `model` current, and respond once the app has loaded it."""
        session = self._session
        if session.status["isRunning"]:
            raise InputError("A model cannot be promoted during retraining. Promote it when the run has ended.")
        try:
            result = promote(self._job_file, model, *self._overrides)
        except InputError:
            raise
        except WeblyError as error:
            raise InputError(f"Model {model} was not promoted. {error} Try again when that run has ended.") from None
        notes = result["notes"]
        try:
            session.reload_results()
        except WeblyError as error:  # such as a model of other features, which only `predict` can use
            notes.append(f"The app cannot load this model, and still shows {session.service.run.model.key}. {error}")
        return {"model": result["model"], "previous": result["previous"], "notes": notes}
