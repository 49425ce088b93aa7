"""The state and the request handlers of a running review app."""

import contextlib
import dataclasses
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import Query

from pipeline.apps.review.annotation_store import Verdicts
from pipeline.apps.review.error_responses import describe_failure
from pipeline.apps.review.previews import PreviewRenderer
from pipeline.apps.review.run_results import RunResults
from pipeline.apps.review.service import PageData, ReviewService
from pipeline.errors import WeblyError
from pipeline.features.search.searcher import Searcher
from pipeline.readers.concepts import Concept, get_former_name_identity
from pipeline.storage.hashing import hash_to_key

_PAGE_SIZE = 24

Text = Annotated[str, Query(max_length=2000)]


class ReviewSession:
    """A public method handles one route. Retraining replaces `service` at any time, so a handler reads it once."""

    def __init__(
        self, name: str, run_args: list[str], load_run: Callable[[], RunResults], load_searcher: Callable[[], Searcher]
    ) -> None:
        """`run_args` are the arguments with which `webly run` retrains the job."""
        self._name = name
        self.run_args = run_args
        self._load_run = load_run
        self._load_searcher = load_searcher
        self._searcher: Searcher | None = None
        self._searcher_lock = threading.Lock()
        self._preloaders: list[Callable[[], object]] = []
        self.skipped: set[tuple[str, int]] = set()  # concept name and row id
        self._training_process: subprocess.Popen | None = None
        self.lock = threading.Lock()
        self.status: dict[str, Any] = {"isRunning": False, "message": "", "error": None}
        self._reload_results()
        self.previews = PreviewRenderer(self.service.run.catalog)
        if self.service.run.job.has_videos:
            self.previews.start_decoders()

    def _reload_results(self) -> None:
        service = ReviewService(self._load_run())
        service.write_cache()
        service.build_overview()  # fills its caches before the first request
        self.model = service.run.model.load()
        self._discard_searcher()
        self.service = service
        self._start_preloading(self._preloaders)

    def _start_preloading(self, preloaders: Sequence[Callable[[], object]]) -> None:
        def run_preloaders() -> None:
            for preloader in preloaders:
                with contextlib.suppress(WeblyError, OSError):  # the request that needs the result reports the error
                    preloader()

        threading.Thread(target=run_preloaders, daemon=True).start()

    def register_preloaders(self, *preloaders: Callable[[], object]) -> None:
        """Call `preloaders` in the background, now and for each new model, so that no first request waits for them."""
        self._preloaders += preloaders
        self._start_preloading(preloaders)

    def get_searcher(self) -> Searcher:
        """Return the job's searcher, with the thresholds that the app shows."""
        with self._searcher_lock:
            searcher = self._searcher or self._load_searcher()
            if searcher.model.thresholds != (thresholds := self.service.thresholds):
                model = dataclasses.replace(searcher.model, thresholds=thresholds)
                searcher = dataclasses.replace(searcher, model=model)
            self._searcher = searcher
            return searcher

    def _discard_searcher(self) -> None:
        with self._searcher_lock:
            self._searcher = None

    def reload_results(self) -> None:
        """Show the job's current model."""
        with self.lock:
            self._reload_results()

    def replace_concepts(self, concepts: list[Concept]) -> None:
        """Show `concepts` with the same model. The caller holds `lock`."""
        old_concepts = self.service.run.pair_files.concepts
        if concepts != old_concepts:
            self.service = self.service.replace_concepts(concepts)
            if get_former_name_identity(concepts) != get_former_name_identity(old_concepts):
                self._discard_searcher()

    def close(self) -> None:
        self.previews.close()
        if self._training_process:
            self._training_process.terminate()

    def get_overview(self) -> PageData:
        return self.service.build_overview() | {"name": self._name, "status": self.status}

    def get_status(self) -> PageData:
        job = self.service.run.job
        return self.status | {"outboxKey": hash_to_key(job.output, job.reviewed)}

    def get_concept_page(self, concept: Text) -> PageData:
        service = self.service
        index = service.get_concept_index(concept)
        return service.build_concept_page(index, service.refresh_verdicts()[index], _PAGE_SIZE)

    def _retrain_model(self) -> None:
        try:
            model_key = self.service.run.model.key
            # Failed videos do not prevent training, so they must not keep the app from loading the new model.
            command = [sys.executable, "-P", "-m", "pipeline", "run", *self.run_args, "max_failure_rate=1"]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
            self._training_process = process
            for line in process.stderr or ():
                self.status["message"] = line.strip()
            if process.wait():
                raise WeblyError(self.status["message"].removeprefix("error: ") or "The run was interrupted.")
            self.status["message"] = "Scoring the videos with the new model"
            with self.lock:
                self._reload_results()
            self.status["unchangedModelKey"] = model_key if self.service.run.model.key == model_key else None
        except Exception as error:
            self.status["error"] = describe_failure(error)
        self.status["isRunning"] = False

    def start_retraining(self) -> dict[str, Any]:
        """Run the job in the background. Annotations that are made meanwhile are used by the next run."""
        with self.lock:
            if not self.status["isRunning"]:
                self.status = {"isRunning": True, "message": "Starting", "error": None}
                threading.Thread(target=self._retrain_model, daemon=True).start()
        return self.status


def _read_verdicts(service: ReviewService, concept_name: str) -> Verdicts:
    return service.refresh_verdicts()[service.get_concept_index(concept_name)] if concept_name else {}
