"""A trained model and its directory, which holds safetensors weights and a JSON description."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pipeline.errors import InputError
from pipeline.models.fusion import Fusion
from pipeline.models.kernel import KernelClassifier, LocalizedSvm
from pipeline.models.linear import CompetingClassifier, LinearClassifier, SoftmaxClassifier
from pipeline.models.normalizer import Normalizer
from pipeline.models.pooling import Pooling
from pipeline.models.timeline import Features, Timeline
from pipeline.storage import files
from pipeline.storage.schema import dump_record, load_record

FORMAT_VERSION = 3
DESCRIPTION_FILE = "model.json"


class Classifier(Protocol):
    """To be saved, a classifier must be a dataclass whose fields are arrays declared with `stored_field`."""

    def compute_logits(self, x: np.ndarray) -> np.ndarray: ...


# The keys are stored in the description.
CLASSIFIER_TYPES: dict[str, type] = {
    "linear": LinearClassifier,
    "competing": CompetingClassifier,
    "rivals": SoftmaxClassifier,
    "kernel": KernelClassifier,
    "localised": LocalizedSvm,
}


def compute_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the sigmoid in float64, so that large logits keep their order."""
    return np.exp(-np.logaddexp(0.0, -logits.astype(np.float64)))


def select_top_concepts(logits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (videos, count) columns with the highest log-odds, in descending order, and those log-odds."""
    count = min(count, logits.shape[1])
    columns = np.argpartition(logits, -count, axis=1)[:, -count:]
    order = np.argsort(-np.take_along_axis(logits, columns, 1), axis=1, kind="stable")
    columns = np.take_along_axis(columns, order, 1)
    return columns, np.take_along_axis(logits, columns, 1)


@dataclass(frozen=True)
class Branch:
    """A classifier with its normalizer. A trained model has one; an adapted model adds a second to the source's."""

    normalizer: Normalizer
    classifier: Classifier
    columns: np.ndarray  # the concepts that it scores, ascending
    # The part of a linear classifier's weight that the concepts' names contribute. Only explanations read it.
    name_weight: np.ndarray | None = None

    def select_concepts(self, concepts: np.ndarray, gain: np.ndarray, columns: np.ndarray) -> Branch:
        """Return the linear branch of `concepts` only, as the model's `columns`, with log-odds multiplied by `gain`."""
        assert isinstance(self.classifier, LinearClassifier)
        name_weight = self.name_weight
        if name_weight is not None:
            name_classifier = dataclasses.replace(self.classifier, weight=name_weight)
            name_weight = name_classifier.select_concepts(concepts, gain).weight
        return Branch(self.normalizer, self.classifier.select_concepts(concepts, gain), columns, name_weight)


@dataclass(frozen=True)
class Model:
    concepts: list[str]
    branches: tuple[Branch, ...]
    fusion: Fusion | None = None
    encoders: dict[str, Any] = dataclasses.field(default_factory=dict)  # by modality, the origin of its features
    pooling: Pooling = dataclasses.field(default_factory=Pooling.from_weight)
    thresholds: Mapping[str, float | None] = dataclasses.field(default_factory=dict)  # not saved; see `thresholds.py`

    @property
    def feature_dims(self) -> dict[str, int]:
        return {name: dim for branch in self.branches for name, dim in branch.normalizer.feature_dims.items()}

    @property
    def linear_classifier(self) -> LinearClassifier | None:
        """The classifier, if the model consists of a single linear one."""
        classifier = self.branches[0].classifier
        is_single = len(self.branches) == 1 and not self.fusion
        return classifier if is_single and isinstance(classifier, LinearClassifier) else None

    def compute_logits(self, features: Features) -> np.ndarray:
        """Return (rows, concepts) log-odds from raw features."""
        outputs = [branch.classifier.compute_logits(branch.normalizer(features)) for branch in self.branches]
        return self.combine_branches(outputs)

    def combine_branches(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return (rows, concepts) log-odds from those of each branch."""
        logits = outputs[0]
        if len(outputs) > 1:
            logits = np.zeros((len(logits), len(self.concepts)), np.float32)
            for branch, output in zip(self.branches, outputs, strict=True):
                logits[:, branch.columns] += output
        return self.fusion.compute_logits(logits) if self.fusion else logits

    def compute_concept_logits(self, features: Features, concepts: np.ndarray) -> np.ndarray:
        """Return the log-odds of `concepts` only. A linear model does not compute those of the others."""
        if self.linear_classifier:
            classifier = self.linear_classifier.select_concepts(concepts, np.ones(len(concepts), np.float32))
            return classifier.compute_logits(self.branches[0].normalizer(features))
        return self.compute_logits(features)[:, concepts]

    def score_videos(self, timeline: Timeline) -> np.ndarray:
        """Return (videos, concepts) log-odds, which for long videos are pooled over the segments."""
        return self.pooling.score_videos(timeline, self.compute_logits)

    def score_segments(self, timeline: Timeline) -> np.ndarray:
        return self.pooling.score_segments(timeline, self.compute_logits)

    def save(self, directory: str) -> str:
        """Write the model, and return the name of its weights file.

        The description names the weights file and is written last, so a crash leaves the previous model intact.
        """
        import safetensors.numpy
        import xxhash

        type_names = {classifier_type: name for name, classifier_type in CLASSIFIER_TYPES.items()}
        tensors = _dump_tensors("fusion", self.fusion) if self.fusion else {}
        if self.pooling.segment_weight:
            tensors |= _dump_tensors("pooling", self.pooling)
        branches = []
        for index, branch in enumerate(self.branches):
            scalars, arrays = branch.normalizer.to_tensors(str(index))
            tensors |= arrays | _dump_tensors(str(index), branch.classifier)
            tensors[f"{index}.columns"] = branch.columns
            if branch.name_weight is not None:
                tensors[f"names.{index}"] = branch.name_weight
            branches.append({"scorer": type_names[type(branch.classifier)], "normalisation": scalars})
        content = safetensors.numpy.save({name: np.array(array, order="C") for name, array in tensors.items()})
        weights_file = f"weights-{xxhash.xxh3_64_hexdigest(content)}.safetensors"
        files.write(files.join(directory, weights_file), content)
        description = {
            "format": FORMAT_VERSION,
            "weights": weights_file,
            "modalities": self.feature_dims,
            "branches": branches,
            "fusion": bool(self.fusion),
            "encoders": self.encoders,
            "concepts": self.concepts,
        }
        files.write_json(files.join(directory, DESCRIPTION_FILE), description)
        for name in files.list_files(directory, recursive=False):
            if name != weights_file and re.fullmatch(r"weights-[0-9a-f]{16}\.safetensors", name):
                files.delete_file(files.join(directory, name))
        return weights_file

    @classmethod
    def load(cls, directory: str) -> Model:
        description = read_description(directory)
        return cls.from_tensors(description, read_tensors(directory, description))

    @classmethod
    def from_tensors(cls, description: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Model:
        branches = []
        for index, branch in enumerate(description["branches"]):
            normalizer = Normalizer.from_tensors(str(index), branch["normalisation"], tensors)
            classifier = _load_tensors(str(index), CLASSIFIER_TYPES[branch["scorer"]], tensors)
            branches.append(Branch(normalizer, classifier, tensors[f"{index}.columns"], tensors.get(f"names.{index}")))
        fusion = _load_tensors("fusion", Fusion, tensors) if description["fusion"] else None
        pooling = _load_tensors("pooling", Pooling, tensors) if "pooling.share" in tensors else Pooling.from_weight()
        return cls(description["concepts"], tuple(branches), fusion, description["encoders"], pooling)


def _dump_tensors(prefix: str, record: Any) -> dict[str, np.ndarray]:
    """Return the arrays of `record` under their names in the weights file."""
    return {f"{prefix}.{name}": array for name, array in dump_record(record).items()}


def _load_tensors(prefix: str, record_type: type, tensors: Mapping[str, np.ndarray]) -> Any:
    stored = {name.partition(".")[2]: array for name, array in tensors.items() if name.startswith(f"{prefix}.")}
    return load_record(record_type, stored)


def read_tensors(directory: str, description: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the arrays in the weights file that `description` names."""
    import safetensors.numpy  # An ONNX bundle includes this module, and runs without these libraries.
    import xxhash

    try:
        content = files.read(files.join(directory, description["weights"]))
    except FileNotFoundError:
        content = b""
    if xxhash.xxh3_64_hexdigest(content) not in description["weights"]:
        raise InputError(f"The weights of the model in {directory} are missing or damaged. Run its job again.")
    return safetensors.numpy.load(content)


def read_description(directory: str) -> dict[str, Any]:
    """Return the description of a saved model, without reading its weights."""
    description = files.read_json(files.join(directory, DESCRIPTION_FILE)) if files.is_directory(directory) else None
    if not isinstance(description, dict) or "weights" not in description:
        raise InputError(f"There is no model in {directory}. A finished run writes one to OUTPUT/model.")
    if description["format"] > FORMAT_VERSION:
        raise InputError(f"The model in {directory} was saved by a newer webly. Upgrade webly to use it.")
    return description
