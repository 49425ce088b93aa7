"""Formats predictions for a terminal. An ONNX bundle includes this module."""

import re
from typing import Any


def sanitize_text(text: str) -> str:
    """Replace control characters, since titles and file names are untrusted and may hold escape sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def format_interval(moment: dict[str, Any]) -> str:
    if moment.get("start") is None:
        return "whole video"
    return "-".join("{}:{:02}".format(*divmod(round(moment[name]), 60)) for name in ("start", "end"))


def _format_decision(concept: dict[str, Any]) -> str:
    if "threshold" not in concept:
        return ""
    if concept["threshold"] is None:
        return " (no: it has no threshold)"
    return f" ({'yes' if concept['is_positive'] else 'no'}: threshold {concept['threshold']:.3f})"


def print_predictions(results: list[dict[str, Any]]) -> None:
    for result in results:
        remark = result.get("error") or result.get("note")
        print(sanitize_text(result["video"] + (f" ({remark})" if remark else "")))
        for concept in result["concepts"]:
            intervals = ", ".join(map(format_interval, concept.get("moments", [])[:3]))
            name = sanitize_text(concept["concept"]) + _format_decision(concept)
            print(f"  {concept['score']:.3f}  {name}  {intervals}".rstrip())
