"""Metrics together with the baselines that they are shown beside."""

from dataclasses import dataclass, field

MIN_LABEL_COUNT = 3  # a metric based on fewer labels is not reported


@dataclass(frozen=True)
class Measurement:
    """The keys are metric names, or concept names for per-concept AP."""

    values: dict[str, float] = field(default_factory=dict)
    chance: dict[str, float] = field(default_factory=dict)
    zero_shot: dict[str, float] = field(default_factory=dict)

    def __or__(self, other: Measurement) -> Measurement:
        return Measurement(self.values | other.values, self.chance | other.chance, self.zero_shot | other.zero_shot)

    @property
    def baselines(self) -> dict[str, dict[str, float]]:
        """`chance` and `zero_shot` in the form of `run --json`, for the names in `values` only."""
        return {
            kind: {name: baseline[name] for name in self.values if name in baseline}
            for kind, baseline in (("chance", self.chance), ("zero_shot", self.zero_shot))
        }

    def select_metric(self, name: str, new_name: str) -> Measurement:
        """Return the metric `name` with its baselines, under `new_name`. The result is empty if it is absent."""
        fields = (self.values, self.chance, self.zero_shot)
        return Measurement(*({new_name: values[name]} if name in values else {} for values in fields))
