"""Which stored artifacts a stage may reuse, and the counts of what it computes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CachePolicy:
    forced_stages: frozenset[str] = frozenset()  # recomputed unconditionally
    retry_failed: bool = False  # retry permanent failures too, and not only transient ones
    read_only: bool = False  # retry nothing, and accept artifacts of earlier revisions

    def is_forced(self, stage: str) -> bool:
        return stage in self.forced_stages or stage.partition(".")[0] in self.forced_stages

    def is_outdated(self, stored_revision: int, current_revision: int) -> bool:
        """Return whether an artifact has to be recomputed because its stage has another revision."""
        return stored_revision != current_revision and not self.read_only


@dataclass
class StageStats:
    """The counts are of videos, or 0 and 1 for a single result such as a model."""

    computed_count: int = 0
    reused_count: int = 0
    failed_count: int = 0
    reason: str = ""  # why the stage has work to do; empty if it has none
    precision: str | None = None  # the numeric precision of the features that are computed so far

    @classmethod
    def for_single_result(cls, reason: str) -> StageStats:
        return cls(computed_count=1, reason=reason) if reason else cls(reused_count=1)
