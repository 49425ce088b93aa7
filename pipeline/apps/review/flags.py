"""Decides which concepts need attention, and why. docs/review.md lists the conditions."""

from typing import Any

import numpy as np
import polars as pl

from pipeline.apps.review.precision import MIN_PRECISION
from pipeline.errors import format_count

MIN_AP = 0.5
_LOW_QUALITY_QUANTILE = 0.25
_QUALITY_LIMIT_RANGE = (0.7, 0.9)  # a quality below the first is always low, and one above the second never
_MIN_MATCHES = 5  # with fewer, a synonym is suggested, and the titles are not judged
_MIN_MATCH_FRACTION = 1 / 3  # of the title matches that are right, or that the model accepts

type Summary = dict[str, Any]  # `Concept` of static/types.d.ts


def find_low_qualities(qualities: np.ndarray) -> list[bool]:
    """Return whether each of a model's qualities is low enough for a flag, if nothing was measured."""
    return (qualities < np.clip(np.quantile(qualities, _LOW_QUALITY_QUANTILE), *_QUALITY_LIMIT_RANGE)).tolist()


def _has_failed_check(summary: Summary) -> bool:
    """Return whether this model's precision is too low, or an earlier one's was and no check has replaced that."""
    results = (summary["precision"], summary["earlierPrecision"])
    return any(result and result["high"] < MIN_PRECISION for result in results)


def _describe_title_problem(summary: Summary, examples: pl.DataFrame) -> str | None:
    """Return the evidence that most title matches are wrong: their annotations if there are enough, or their scores."""
    verdicts = examples.filter("matched", pl.col("verdict") != 0)["verdict"]
    if len(verdicts) >= _MIN_MATCHES:
        match_count, right_count = len(verdicts), int((verdicts > 0).sum())
        evidence = f"of {match_count:,} annotated videos whose title matches it, {right_count:,} showed it"
    else:
        match_count, right_count = summary.get("matchCount", 0), summary.get("acceptedMatchCount", 0)
        evidence = f"of {match_count:,} videos whose title matches it, {right_count:,} scored 50% or more"
    return evidence if match_count >= _MIN_MATCHES and right_count < _MIN_MATCH_FRACTION * match_count else None


def choose_flag(summary: Summary, is_new: bool) -> str | None:
    """Return the concept's warning, if any. A measurement takes precedence over the model's own estimate."""
    if "quality" not in summary:
        return "not trained yet" if is_new else "no classifier"
    if _has_failed_check(summary):
        return "low precision"
    if summary["ap"] is not None:
        return "weak" if summary["ap"] < MIN_AP else None
    is_precise = summary["precision"] and summary["precision"]["hasPassed"]
    return "weak" if summary["isLowQuality"] and not is_precise else None


def _explain_flag(summary: Summary) -> str:
    match summary["flag"]:
        case "not trained yet":
            return "It was added after the last training. Retrain to get its classifier."
        case "no classifier":
            return "It has no positive example. Annotate a few videos as right, or add a synonym."
        case "low precision" if summary["precision"] and summary["precision"]["high"] < MIN_PRECISION:
            return f"It failed its check: its precision is under {MIN_PRECISION:.0%}."
        case "low precision":
            return "It failed its check under an earlier model. Check its precision again to see whether that holds."
        case _ if summary["ap"] is not None:
            return f"Its true AP is under {MIN_AP}. Answer a few questions."
        case _:
            return "Its own scores predict a low quality. Answer a few questions."


def list_advice(summary: Summary, examples: pl.DataFrame) -> list[str]:
    """Return the likely causes of the flag in `summary`, any problem with its titles, and what to do about them."""
    sentences = [_explain_flag(summary)] if summary["flag"] else []
    match_count = summary.get("matchCount")
    if evidence := _describe_title_problem(summary, examples):
        sentences.append(
            f"Its titles are a problem: {evidence}. "
            "If they use the name in another sense, add an exclusion or a description."
        )
    elif summary["flag"] and match_count == 0:
        sentences.append("No title matches it, so it relies on its name and annotations. Add a description or synonym.")
    elif summary["flag"] and match_count and match_count < _MIN_MATCHES:
        sentences.append(f"Only {format_count(match_count, 'title[s] [matches|match]')} it. A synonym may add more.")
    return sentences
