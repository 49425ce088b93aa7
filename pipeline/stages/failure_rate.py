"""`max_failure_rate`: the limit on the share of failed videos among those that a run tries."""

import math
from dataclasses import dataclass

from pipeline.errors import format_count, format_truncated_list

DEFAULT_MAX_FAILURE_RATE = 0.25
MAX_EXAMPLES = 3
_TOLERATED_FAILURES_BY_DEFAULT = 1  # among a few new videos, one failure says nothing about the rate
_MIN_EARLY_STOP_RATE = 0.5
_MIN_EXCESS_FAILURES = 12


@dataclass(frozen=True)
class Attempts:
    """The videos that one run has tried to process. Failures that it only reuses are not counted."""

    tried_count: int = 0
    failed_count: int = 0
    examples: tuple[str, ...] = ()  # of failures, each as "id: reason"

    @property
    def failure_rate(self) -> float:
        return self.failed_count / max(self.tried_count, 1)

    def summarize_counts(self) -> dict[str, float]:
        """Return the `failures` of `run --json`."""
        return {"tried": self.tried_count, "failed": self.failed_count, "rate": self.failure_rate}

    def chain_stage(self, later: Attempts) -> Attempts:
        """Return the attempts of this stage and a `later` one, which tries the videos that succeeded in this one."""
        tried_count = max(self.tried_count, self.failed_count + later.tried_count)
        return Attempts(tried_count, self.failed_count + later.failed_count, self.examples + later.examples)

    def exceeds_limit(self, max_failure_rate: float | None) -> bool:
        """Return whether the run fails under the job's `max_failure_rate`, which is None for the default."""
        if max_failure_rate is not None:
            return self.failure_rate > max_failure_rate
        return self.failed_count > _TOLERATED_FAILURES_BY_DEFAULT and self.failure_rate > DEFAULT_MAX_FAILURE_RATE

    def justifies_early_stop(self, max_failure_rate: float | None) -> bool:
        """Return whether the failures exceed both half and the limit by at least four standard deviations."""
        excess_count = self.failed_count - max(max_failure_rate or 0, _MIN_EARLY_STOP_RATE) * self.tried_count
        return excess_count >= max(2 * math.sqrt(self.tried_count), _MIN_EXCESS_FAILURES)

    def describe_failures(self) -> str:
        examples = format_truncated_list(self.examples[:MAX_EXAMPLES])
        counts = f"{self.failed_count:,} of {format_count(self.tried_count, 'video[s]')}"
        return f"{counts} failed" + (f", such as {examples}." if examples else ".")

    def describe_exceeded_limit(self, max_failure_rate: float | None, outcome: str) -> str:
        """Return the error message of a run that `exceeds_limit`. `outcome` says what became of the run's work."""
        limit = DEFAULT_MAX_FAILURE_RATE if max_failure_rate is None else max_failure_rate
        sufficient_limit = math.ceil(20 * self.failed_count / self.tried_count) / 20
        return (
            f"{self.describe_failures()} That is {self.failure_rate:.1%} of those tried in this run, and "
            f"max_failure_rate is {limit:g}. {outcome} Fix the cause and run with --retry-failed, or accept such "
            f"failures with max_failure_rate={sufficient_limit:g}."
        )
