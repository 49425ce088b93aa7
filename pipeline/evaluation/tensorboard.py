"""Training curves and metrics for TensorBoard."""

import tempfile
from pathlib import Path

from pipeline.storage import files
from pipeline.storage.metadata import EvaluationMetadata


def write_events(directory: str, curve: list[dict[str, float]], evaluation: EvaluationMetadata) -> None:
    from tensorboardX import SummaryWriter

    stages = {point["stage"]: point for point in evaluation["selection_curve"]}
    with tempfile.TemporaryDirectory() as temporary_directory:
        with SummaryWriter(temporary_directory) as writer:
            for point in curve:
                for name, value in (stages.get(point["stage"], {}) | point).items():
                    if name not in ("epoch", "stage"):
                        writer.add_scalar(f"training/{name}", value, int(point["epoch"]))
            for name, value in evaluation["metrics"].items():
                writer.add_scalar(f"metrics/{name}", value)
        content = next(Path(temporary_directory).iterdir()).read_bytes()
    files.write(files.join(directory, "events.out.tfevents.0.webly"), content)
