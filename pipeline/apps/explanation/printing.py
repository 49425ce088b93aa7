"""Formats an explanation for a terminal."""

from typing import Any

from pipeline.apps.prediction_text import format_interval, sanitize_text
from pipeline.apps.printing import print_table

_MAX_TITLE_LENGTH = 60
_LABEL_SOURCES = {"text": "Its text", "labels": "The `labels` file", "noise": "The simulated noise"}
_TERM_DESCRIPTIONS = {
    "baseline": "the score of the mean training video",
    "name": "how well the content fits the concept's name",
    "title": "titles label the training videos, and are not scored",
    "annotation": "overrides the model's score",
}


def _describe_term(term: str, value: float, result: dict[str, Any]) -> str:
    if term in result["missing_modalities"]:
        return "missing"
    if term == "name" and not value:
        return ""
    return _TERM_DESCRIPTIONS.get(term, "learned from the labels")


def list_terms(result: dict[str, Any]) -> list[tuple[str, float, str]]:
    """Return the name, value and description of each contribution. That of an annotation is listed unless it is 0."""
    terms = [(term, value) for term, value in result["contributions"].items() if term != "annotation" or value]
    return [(term, value, _describe_term(term, value, result)) for term, value in terms]


def describe_label(result: dict[str, Any]) -> str:
    """Return sentences on the video's pseudo label for the concept, and on its role in training."""
    label = result["pseudo_label"]
    if not label["source"]:
        return "The model was trained by another job."
    verb = "gives" if label["matched"] else "does not give"
    sentences = [f"{_LABEL_SOURCES[label['source']]} {verb} it the pseudo label '{result['concept']}'."]
    if label["representative"]:
        sentences.append(f"Its duplicate {label['representative']} replaces it in training.")
    if label["kept"] is not None:
        sentences.append(
            f"Training {'kept' if label['kept'] else 'rejected'} the example (weight {label['weight']:.2f})."
        )
    elif result["split"] == "test" and not label["representative"]:
        sentences.append("It is a test video, so training did not use it.")
    return " ".join(sentences)


def _format_labels(neighbor: dict[str, Any]) -> str:
    kept = [name for name in neighbor["labels"] if name not in neighbor["rejected"]]
    return ", ".join([*kept, *(f"{name} (rejected)" for name in neighbor["rejected"])])


def print_explanation(result: dict[str, Any]) -> None:
    print(sanitize_text(f"{result['id']} scores {result['score']:.3f} for '{result['concept']}'."))
    if result["title"]:
        print(sanitize_text(f"Title: {result['title']}"))
    print(sanitize_text(describe_label(result)))
    if result["annotation"]:
        print(f"It is annotated as {result['annotation']}. The model alone scores it {result['model_score']:.3f}.")
    if moment := result["moment"]:
        print(f"Best moment: {format_interval(moment)}, with score {moment['score']:.3f}.")
    print()
    rows = [[term, round(value, 3) + 0.0, description] for term, value, description in list_terms(result)]
    print_table(["term", "contribution", ""], rows)
    if result["neighbors"]:
        print("\nNearest training examples:")
        rows = [
            [
                neighbor["similarity"],
                neighbor["id"],
                _format_labels(neighbor),
                (neighbor["title"] or "")[:_MAX_TITLE_LENGTH],
            ]
            for neighbor in result["neighbors"]
        ]
        print_table(["similarity", "id", "labels", "title"], rows)
