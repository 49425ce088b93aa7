"""Filler: words that comment on a video, rather than saying what is in it or which kind it is.

A logistic regression predicts them. It is fitted to the examples below, which are model-labeled and generic.
"""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import polars as pl

from pipeline.apps.concept_mining.phrases import Phrase, extract_ngrams, normalize_phrase
from pipeline.apps.concept_mining.picturable import POSITIVE_EXAMPLES, classify_texts
from pipeline.labeling.filler_words import is_filler

type FillerProbabilities = Mapping[str, float]  # by word; the listed function words of `is_filler` have no entry

_FILLER_THRESHOLD = 0.5
_CONFIDENT_FILLER_THRESHOLD = 0.85
_CONTENT_THRESHOLD = 0.25  # a word below it is never removed, even beside filler
_MIN_PADDING_COUNT = 3
_MAX_PADDED_FRACTION = 0.5  # of the core's uploaders; a phrase that more of them use is likely to be its full name

# Praise, time and sequence, effort and outcome, the video's format, its audience, and the verbs of narration.
_FILLER_EXAMPLES = """
amazing, beautiful, crazy, funny, epic, incredible, wonderful, cool, nice, cute, terrible, worst, stupid, weird,
ultimate, impressive, lovely, hilarious, greatest, brilliant, smooth, easy, simple, quick, difficult, impossible,
dope, rad, sick, huge, random, actual, proper, decent, famous, favorite, unexpected, absolutely, totally, actually,
literally, nearly, probably, quickly, slowly, suddenly, eventually, already, maybe, tonight, tomorrow, recently,
daily, monday, sunday, morning, week, month, year, minutes, seconds, latest, final, third, early, late, again, effort,
try, trying, failure, success, mistakes, improvement, result, challenge, training, exercise, rehearsal, struggle,
achievement, victory, tutorial, guide, tips, advice, course, explained, introduction, overview, demonstration,
example, technique, method, steps, secrets, ideas, test, comparison, analysis, update, summary, recap, montage, edit,
collection, series, preview, replay, timelapse, slowmo, closeup, angle, recording, scene, moment, bloopers, story,
experience, fun, stuff, beginner, expert, amateur, advanced, everybody, guys, buddy, myself, please, thanks, wow, omg,
lol, hello, managed, achieved, finished, completed, learned, tried, failed, missed, happened, started, found, showed,
arrived, reached, nailed, improved, watch, enjoy, teach, understand, believe, wait, check, doing, showing, getting,
keeps, puts, takes
"""
# The names and modifiers that distinguish one kind of thing from another, whether or not they are visible themselves.
_CONTENT_EXAMPLES = """
red, blue, green, black, white, golden, wooden, steel, glass, paper, leather, stone, sand, sea, river, air, fire,
street, road, city, country, home, indoor, underwater, solar, steam, acoustic, digital, mechanical, folk, classical,
military, medieval, wild, polar, tropical, frozen, fried, roasted, grilled, sweet, cold, long, high, double, reverse,
front, hand, head, foot, eye, power, sports, race, war, space, school, office, police, christmas, french, chinese,
indian, mexican, italian, african, brazil, egypt, texas, tokyo, madrid, vienna, john, maria, david, anna, carlos,
smith, ivan, charlie, sally, sony, nikon, toyota, jazz, salsa, tango, polka, karate, rugby, cricket, lacrosse, squat,
lunge, volley, pirouette, somersault, origami, macrame, ramen, barking, singing, running, throwing, washing, ringing,
dance, waltz, lifting, curl, speed, sprint, jump
"""


def predict_filler_probabilities(phrases: list[str]) -> FillerProbabilities:
    """Return the probability that each word of `phrases` is filler."""
    words = sorted({word for phrase in phrases for word in phrase.split() if not is_filler(word)})
    probabilities, _ = classify_texts(words, _FILLER_EXAMPLES, f"{POSITIVE_EXAMPLES},{_CONTENT_EXAMPLES}")
    return dict(zip(words, probabilities.tolist(), strict=True))


def compute_filler_penalty(phrase: Phrase, probabilities: FillerProbabilities) -> float:
    """Return a factor for the picturability of a phrase, which is under 1 if its several words are mostly filler."""
    word_probabilities = [probabilities[word] for word in phrase.words if word in probabilities]
    if len(word_probabilities) < 2:  # picturability already judges a single word, and more reliably
        return 1.0
    return min((1 - statistics.fmean(word_probabilities)) / (1 - _FILLER_THRESHOLD), 1.0)


@dataclass(frozen=True)
class _Padding:
    """A way to read a phrase as a more frequent one, its core, with probable filler at its ends."""

    phrase: Phrase
    core: Phrase
    filler_words: tuple[str, ...]  # without function words
    probability: float  # their mean


def _iterate_paddings(
    phrase: Phrase, cores: Mapping[str, Phrase], probabilities: FillerProbabilities
) -> Iterator[_Padding]:
    words = phrase.words
    for start, end in itertools.combinations(range(len(words) + 1), 2):
        core = cores.get(normalize_phrase(" ".join(words[start:end])))
        filler_words = tuple(word for word in words[:start] + words[end:] if word in probabilities)
        if core and filler_words and len(core.uploaders) > len(phrase.uploaders):
            word_probabilities = [probabilities[word] for word in filler_words]
            if (
                min(word_probabilities) >= _CONTENT_THRESHOLD
                and statistics.fmean(word_probabilities) >= _FILLER_THRESHOLD
            ):
                yield _Padding(phrase, core, filler_words, statistics.fmean(word_probabilities))


def remove_padded_phrases(phrases: list[Phrase], probabilities: FillerProbabilities) -> list[Phrase]:
    """Return `phrases` without those that only add filler to another, which matches all of their videos.

    The prediction alone would also remove names such as "line dance". So it has to be confident, or the corpus has to
    agree: the same words pad several phrases, or the same phrase has several paddings.
    """
    cores = {normalize_phrase(phrase.spellings[0]): phrase for phrase in phrases}
    # The limit on a phrase's length cuts "balance beam for beginners" to "beam for beginners".
    fragments = {normalize_phrase(word): phrase for phrase in reversed(phrases) for word in phrase.words} | cores
    paddings = [
        padding
        for phrase in phrases
        for padding in _iterate_paddings(
            phrase, fragments if any(map(is_filler, phrase.words)) else cores, probabilities
        )
    ]
    core_counts = Counter(padding.filler_words for padding in paddings)
    padding_counts = Counter(padding.core.spellings[0] for padding in paddings)

    def is_confirmed(padding: _Padding) -> bool:
        if max(core_counts[padding.filler_words], padding_counts[padding.core.spellings[0]]) >= _MIN_PADDING_COUNT:
            return True
        is_minority = len(padding.phrase.uploaders) < _MAX_PADDED_FRACTION * len(padding.core.uploaders)
        return is_minority and padding.probability >= _CONFIDENT_FILLER_THRESHOLD

    padded_names = {padding.phrase.spellings[0] for padding in paddings if is_confirmed(padding)}
    return [phrase for phrase in phrases if phrase.spellings[0] not in padded_names]


def infer_picturability_from_context(
    texts: pl.DataFrame, picturability: Mapping[str, float], probabilities: FillerProbabilities
) -> dict[str, float]:
    """Return, by word, the mean picturability of the other words that the titles put beside the same filler.

    This rates jargon that the sentence model does not know: a word in the position of picturable words is likely to
    be picturable too. An uploader who uses the word without filler contributes 0. `texts` has title and group.
    """
    ngrams = extract_ngrams(texts["title"], texts["group"], 2)
    ngrams = ngrams.select(pl.col("text").str.split_exact(" ", 1).struct.rename_fields(["left", "right"]), "group")
    ngrams = ngrams.unnest("text")
    filler = [word for word in ngrams["left"].unique() if is_filler(word)]
    filler += [word for word, probability in probabilities.items() if probability >= _FILLER_THRESHOLD]
    rows = [row for row in picturability.items() if probabilities.get(row[0], 1) < _CONFIDENT_FILLER_THRESHOLD]
    subjects = pl.DataFrame(rows, {"word": pl.String, "value": pl.Float64}, orient="row")
    usages = pl.concat(
        ngrams.filter(pl.col(context).is_in(filler)).select("group", word=word, context=context, side=pl.lit(context))
        for word, context in (("left", "right"), ("right", "left"))
    ).join(subjects, on="word")
    peer_sum = pl.sum("value").over("context", "side") - pl.sum("value").over("context", "side", "word")
    peer_count = pl.len().over("context", "side") - pl.len().over("context", "side", "word")
    usages = usages.with_columns(peer_value=peer_sum / (peer_count + 1))  # few peers are weak evidence
    totals = (
        usages.group_by("word", "group").agg(pl.col("peer_value").mean()).group_by("word").agg(pl.sum("peer_value"))
    )
    uploader_counts = ngrams.filter(pl.col("right").is_null()).group_by(word="left").len()
    return dict(totals.join(uploader_counts, on="word").select("word", pl.col("peer_value") / pl.col("len")).rows())
