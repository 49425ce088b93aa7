"""Resumable passes over the data."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pipeline.training.distributed import DistributedContext


@dataclass(frozen=True)
class Callbacks:
    """Every worker calls these at the same points."""

    on_progress: Callable[[int, int], None] = lambda completed, planned: None
    # Receives the state after a pass: tensors, arrays, numbers, strings, lists and dicts, equal on all workers.
    on_checkpoint: Callable[[dict[str, Any]], None] = lambda state: None


@dataclass
class IntervalTimer:
    """Expires on all workers together, by the clock of rank 0."""

    seconds: float
    context: DistributedContext
    start_time: float = field(default_factory=time.monotonic)

    def restart_if_expired(self) -> bool:
        """Return whether `seconds` have elapsed. Every worker must call this at the same points."""
        is_expired = self.context.broadcast_from_rank_zero(lambda: time.monotonic() - self.start_time >= self.seconds)
        if is_expired:
            self.start_time = time.monotonic()
        return is_expired


@dataclass
class PassRunner:
    """Holds the whole training state. A pass whose result was restored from a checkpoint is skipped."""

    state: dict[str, Any]
    callbacks: Callbacks
    planned: int
    completed: int = 0

    def run_once(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, or the result that the state already holds under `name`."""
        if name not in self.state:
            self.state[name] = function(*arguments)
            self.callbacks.on_checkpoint(self.state)
        self.completed += 1
        self.callbacks.on_progress(min(self.completed, self.planned - 1), self.planned)
        return self.state[name]
