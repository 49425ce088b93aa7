"""The Markdown card of a model, rendered from the metadata that its run wrote beside it."""

import re
from typing import Any

ABOUT_FILE = "about.json"  # in a model's directory; describes its training data and its metrics

WEBLY_USAGE = "```sh\nwebly predict MODEL_DIRECTORY video.mp4 --moments\n```"
ONNX_USAGE = """It runs on the CPU without webly or PyTorch, on Linux or macOS with Python 3.11 or later.
In this directory:

```sh
pip install -r requirements.txt    # onnxruntime, PyAV and NumPy
python predict.py video.mp4 more_videos/ --top 3 --moments --json
```

```python
from predict import Predictor

with Predictor() as predictor:
    results = predictor.predict("video.mp4")
```

`webly predict` also accepts this directory. `onnx/` holds the encoders, and `webly_runtime/` the code that samples
and scores videos as in training."""

# As stated by the publishers.
_LICENSES = {
    "google/siglip2-base-patch16-224": "Apache-2.0",
    "microsoft/xclip-base-patch32": "MIT",
    "openai/whisper-tiny": "Apache-2.0",
    "timm/vgg16.tv_in1k": "BSD-3-Clause",
    "facebook/dinov2-small": "Apache-2.0",
}
_METRIC_LABELS = {
    "map": "mAP",
    "map_seconds": "mAP over seconds",
    "temporal_map": "mAP of moments, at IoU 0.5",
    "precision_at_10": "Precision of a concept's best 10",
    "label_precision": "Precision of the pseudo labels",
    "held_out_agreement": "mAP against held-out pseudo labels, which is not an accuracy",
}


def escape_markdown(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|!#&])", r"\\\1", " ".join(str(value).split()))


def format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def _describe_annotations(about: dict[str, Any]) -> str:
    if "annotations" not in about:  # an earlier release recorded only the total
        return f"Annotated pairs: {about['marks']:,}."
    counts = about["annotations"]
    timed = f", of which {counts['timed']:,} apply to an interval of a video" if counts["timed"] else ""
    return f"Annotations: {counts['right']:,} right and {counts['wrong']:,} wrong{timed}."


def _describe_data(about: dict[str, Any]) -> str:
    if not about.get("training_videos"):
        return "The training data was not recorded. Run the model's job again, and then `bundle`."
    return (
        f"The model was trained with the method `{about['method']}` on {about['training_videos']:,} of a corpus's "
        f"{about['videos']:,} videos. The labels were {about['labels']}, and so are noisy. "
        f"{_describe_annotations(about)}"
    )


def _format_metrics(about: dict[str, Any]) -> str:
    """Return a table of the metrics beside their baselines, or an empty string if there is no metric."""
    baselines = about.get("baselines", {})
    columns = [about.get("metrics", {}), baselines.get("chance", {}), baselines.get("zero_shot", {})]
    rows = [
        [label, *(_format_number(values.get(name), ".3f") for values in columns)]
        for name, label in _METRIC_LABELS.items()
        if name in columns[0]
    ]
    return format_table(["", "Value", "Chance", "Zero-shot"], rows) if rows else ""


def _describe_quality(about: dict[str, Any]) -> str:
    if "map" not in about.get("metrics", {}):
        summary = "**The model was not measured against ground truth.** Check it on your videos before relying on it."
    else:
        videos = f"{about['tests']:,} test videos" if about["tests"] else "the **training** videos (none were held out)"
        summary = f"Measured against the job's ground truth, on {videos}. Results may be worse on other kinds of video."
    paragraphs = [summary, _format_metrics(about), *map(escape_markdown, about.get("evaluation_notes", []))]
    return "\n\n".join(filter(None, paragraphs))


def _describe_concepts(names: list[str], about: dict[str, Any]) -> str:
    """Return the table of concepts, after a count of those for which nothing was learned."""
    fallback = "zero-shot classifier" if about.get("has_zero_shot") else "no better than chance"
    learned_labels = {True: "yes", False: f"**nothing**: {fallback}", None: ""}
    records = [about.get("concepts", {}).get(name, {}) for name in names]
    rows = [
        [
            escape_markdown(name),
            _format_number(record.get("matches"), ","),
            learned_labels[record.get("learned")],
            *(_format_number(record.get(key), ".2f") for key in ("ap", "chance_ap", "zero_shot_ap")),
        ]
        for name, record in zip(names, records, strict=True)
    ]
    table = format_table(["Concept", "Pseudo labels", "Learned", "AP", "Chance AP", "Zero-shot AP"], rows)
    not_learned_count = sum(record.get("learned") is False for record in records)
    if not not_learned_count:
        return table
    return f"Nothing was learned for {not_learned_count:,} of the {len(names):,} concepts.\n\n{table}"


def _describe_encoder(origin: dict[str, Any], weight_names: list[str]) -> tuple[str, str]:
    """Return the weights and the license of one modality."""
    if "settings" not in origin:
        return f"Imported features of {origin['width']} values", "That of the model that produced them"
    if not weight_names:
        return escape_markdown(origin["settings"]["encoder"].rpartition("/")[2]), "The job's files: ask their owner"
    repositories = [name.rpartition("/")[0] or name for name in weight_names]
    licenses = [
        _LICENSES.get(name, f"Not recorded: ask the publisher of {escape_markdown(name)}") for name in repositories
    ]
    return ", ".join(map(escape_markdown, weight_names)), ", ".join(licenses)


def render_model_card(
    description: dict[str, Any], about: dict[str, Any], weight_names: dict[str, list[str]], usage: str = WEBLY_USAGE
) -> str:
    """Return Markdown. `weight_names` lists the downloaded weights of each modality."""
    encoders = [
        [escape_markdown(name), *_describe_encoder(origin, weight_names.get(name, []))]
        for name, origin in description["encoders"].items()
    ]
    sections = {
        "# A webly model": f"This model scores videos for the concepts below, and needs no network access.\n\n{usage}",
        "## Data": _describe_data(about),
        "## Measured quality": _describe_quality(about),
        "## Encoders and their licenses": format_table(["Modality", "Weights", "License"], encoders),
        "## Concepts": _describe_concepts(description["concepts"], about),
    }
    return "\n\n".join(f"{heading}\n\n{text}" for heading, text in sections.items()) + "\n"
