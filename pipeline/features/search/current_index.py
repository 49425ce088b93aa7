"""The file that names the output's search index, and the model that the index may serve."""

from typing import Any

from pipeline.models.normalizer import Normalizer
from pipeline.models.stored import StoredModel
from pipeline.storage import files

CURRENT_INDEX_FILE = "index/current.json"  # names the index's files, and the model and catalog that it is valid for


def retarget_index(stored: StoredModel, encoders: dict[str, Any]) -> list[str]:
    """Let the index serve a promoted model if its codes can rank for that model. Otherwise return a note."""
    output = stored.output
    current = files.read_json(output.get_path(CURRENT_INDEX_FILE))
    weights = stored.description["weights"]
    if not current or current["weights"] == weights:
        return []
    from pipeline.features.search.partitions import is_compatible

    model = stored.load()
    normalizer_location = output.get_path(current["folder"], current["normaliser"])
    if (
        model.linear_classifier
        and current.get("features") == [encoder["key"] for encoder in encoders.values()]
        and files.stat(normalizer_location)
        and is_compatible(Normalizer.from_bytes(files.read(normalizer_location)), model.branches[0].normalizer)
    ):
        files.write_json(output.get_path(CURRENT_INDEX_FILE), current | {"weights": weights})
        return []
    return ["The search index does not fit this model, so `search` scores every video until `webly run` rebuilds it."]
