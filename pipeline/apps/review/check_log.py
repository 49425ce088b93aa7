"""Records which videos were drawn as random checks, and which were already annotated at each draw.

The log is a JSON Lines file of `CheckEvent`s that is only appended to. It holds no verdicts: those are read from
`reviewed`, so a corrected or withdrawn annotation changes the precision too.
"""

import json
import logging
import threading
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.apps.review.run_results import RunResults
from pipeline.models.publication import MAIN_PUBLICATION, find_publication
from pipeline.names import normalize_name
from pipeline.storage import files, updates

type ScoredVideo = tuple[str, float]  # id, and the model's logit

_log = logging.getLogger(__name__)


class CheckEvent(NamedTuple):
    """A draw from the unannotated videos among the `accepted_count` whose logit reaches `threshold_logit`."""

    sample: str  # identifies the model's weights and the corpus
    concept: str
    threshold_logit: float
    accepted_count: int
    known: Sequence[ScoredVideo]  # annotated since the previous event of this sample and concept
    drawn: Sequence[ScoredVideo]
    is_skipped: bool = False


class CheckEntry(NamedTuple):
    logit: float
    draw: CheckEvent | None  # None if the video was annotated for another reason
    is_skipped: bool = False


type CheckSample = dict[str, CheckEntry]  # by video id, in chronological order


def _apply_event(sample: CheckSample, event: CheckEvent) -> CheckSample:
    """Return a copy of `sample` that includes `event`."""
    sample = dict(sample)
    for video_id, logit in event.known:
        sample.setdefault(video_id, CheckEntry(logit, None))
    for video_id, logit in event.drawn:
        draw = sample[video_id].draw if video_id in sample else None
        if not draw or draw.threshold_logit > event.threshold_logit:  # a new draw, and not a change to `is_skipped`
            sample.pop(video_id, None)
            draw = event
        sample[video_id] = CheckEntry(logit, draw, event.is_skipped)
    return sample


class CheckLog:
    """The log of the models of one publication. It is in the output or, if that is read-only, beside `reviewed`."""

    def __init__(self, run: RunResults) -> None:
        publication = find_publication(run.model.output, "model", run.model.key)
        self.locations = [
            run.model.output.get_path("checks", f"{publication.name if publication else MAIN_PUBLICATION}.jsonl")
        ]
        if reviewed := run.job.reviewed:
            self.locations.append(files.join(files.get_parent(reviewed), f".{files.get_name(reviewed)}.checks"))
        self._lock = threading.Lock()
        self._versions: list[files.FileVersion | None] = [None] * len(self.locations)
        self._content = b""
        self._samples: dict[str, dict[str, CheckSample]] = {}
        self.refresh_samples()

    def refresh_samples(self) -> None:
        """Read the events that any process has appended since the last call."""
        with self._lock:
            versions = [files.get_version(location) for location in self.locations]
            if versions == self._versions:
                return
            content = b"".join(map(updates.read_or_empty, self.locations))
            is_extension = content.startswith(self._content)
            samples = dict(self._samples) if is_extension else {}
            content = content[: content.rfind(b"\n") + 1]  # another process may be writing the last line
            for line in content[len(self._content) if is_extension else 0 :].splitlines():
                try:
                    event = CheckEvent(*json.loads(line))
                except ValueError, TypeError:
                    _log.warning("A damaged line of %s is ignored. Its answer counts as known.", self.locations[0])
                    continue
                by_key = dict(samples.get(normalize_name(event.concept), {}))
                by_key[event.sample] = _apply_event(by_key.pop(event.sample, {}), event)
                samples[normalize_name(event.concept)] = by_key
            self._versions, self._content, self._samples = versions, content, samples

    @property
    def version(self) -> tuple[files.FileVersion | None, ...]:
        return tuple(self._versions)

    def get_samples(self, concept: str) -> dict[str, CheckSample]:
        """Return a concept's samples by key, the most recently extended one last."""
        return self._samples.get(normalize_name(concept), {}) if self._samples else {}

    def append_events(self, events: Sequence[CheckEvent]) -> None:
        lines = "".join(json.dumps(event) + "\n" for event in events).encode()
        try:
            _append_lines(self.locations[0], lines)
        except OSError:
            if len(self.locations) == 1:
                raise
            _append_lines(self.locations[1], lines)
        self.refresh_samples()


def _append_lines(location: str, lines: bytes) -> None:
    def update_log() -> None:
        content = updates.read_or_empty(location)
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        updates.update_file(location, content, content + separator + lines)

    updates.retry_on_conflict(update_log)
