"""Word matching of titles with 100-word descriptions, against a Python loop with a dictionary of phrases."""

import functools
import re

import numpy as np
import polars as pl
import Stemmer

from benchmarks.timing import SMOKE_SIZE, run_webly, time_call, time_on_all_cores
from pipeline.labeling.exact import WordMatcher
from pipeline.readers.concepts import Concept

_VOCABULARY_SIZE = 100_000
_CHUNK_SIZE = 25_000
_stem = functools.cache(Stemmer.Stemmer("english").stemWord)


@functools.cache
def _generate_vocabulary():
    generator = np.random.default_rng(0)
    syllables = [
        c + v for c in ["", *"bcdfghklmnprstvw", "st", "tr", "ch"] for v in ("a", "e", "i", "o", "u", "an", "er", "it")
    ]
    syllables = np.array(syllables)
    lengths = 1 + (np.log10(np.arange(_VOCABULARY_SIZE) + 1) / 1.6).astype(int)  # common words are short
    return pl.Series(["".join(syllables[generator.integers(len(syllables), size=length)]) for length in lengths])


@functools.cache
def generate_names(count):
    """Return `count` names of one to three words of medium frequency."""
    generator = np.random.default_rng(1)
    words = _generate_vocabulary()
    drawn = [words.gather(generator.integers(1000, 30_000, generator.choice([1, 2, 2, 3]))) for _ in range(2 * count)]
    return list(dict.fromkeys(" ".join(phrase) for phrase in drawn))[:count]


def _write_chunk(directory, row_count, number):
    generator = np.random.default_rng(number)
    words = _generate_vocabulary()

    def generate_text(length):
        ranks = np.exp(generator.random(row_count * length) * np.log(_VOCABULARY_SIZE)).astype(int) - 1  # Zipf's law
        return words.gather(ranks).reshape((row_count, length)).arr.join(" ")

    concept_names = pl.Series(generate_names(4716)).gather(generator.integers(4716, size=row_count))
    link = pl.Series(np.where(generator.random(row_count) < 0.3, " https://example.org/watch?v=1", ""))
    columns = {
        "title": (generate_text(6) + " - " + concept_names).str.to_titlecase(),
        "description": generate_text(50) + ". " + generate_text(50) + link,
    }
    pl.DataFrame({"id": [f"{number}-{row}" for row in range(row_count)]} | columns).write_parquet(
        directory / f"{number}.parquet"
    )


@functools.cache
def _index_phrases(count):
    phrases_by_first_stem = {}
    for concept, name in enumerate(generate_names(count)):
        stems = [_stem(word) for word in name.split()]
        phrases_by_first_stem.setdefault(stems[0], []).append((stems, concept))
    return phrases_by_first_stem


def _match_with_dictionary(count, path):
    phrases_by_first_stem = _index_phrases(count)
    matches = []
    word = re.compile(r"\w+")
    for row, (_, title, description) in enumerate(pl.read_parquet(path).iter_rows()):
        stems = [_stem(token) for token in word.findall(f"{title} {description}".lower())]
        for index, first in enumerate(stems):
            for phrase, concept in phrases_by_first_stem.get(first, ()):
                if stems[index : index + len(phrase)] == phrase:
                    matches.append((row, concept))
    return len(matches)


@functools.cache
def _create_matcher(count):
    return WordMatcher([Concept(name) for name in generate_names(count)])


def _match_with_webly(count, path):
    return len(_create_matcher(count)(pl.read_parquet(path).drop("id")))


def _time_in_process(function, items, warm_up=()):
    return time_call(list, map(function, items))


def run_benchmark(directory, size):
    time_function = time_on_all_cores if size > SMOKE_SIZE else _time_in_process
    chunk_size = min(int(1_000_000 * size), _CHUNK_SIZE)
    chunks = range(max(int(1_000_000 * size) // _CHUNK_SIZE, 1))
    time_function(functools.partial(_write_chunk, directory, chunk_size), chunks)
    paths = [directory / f"{number}.parquet" for number in chunks]
    video_count = len(chunks) * chunk_size
    baseline_seconds, seconds, seconds_with_239 = (
        time_function(functools.partial(function, count), paths, warm_up=paths[:1])
        for function, count in ((_match_with_dictionary, 4716), (_match_with_webly, 4716), (_match_with_webly, 239))
    )
    result = {
        "ratio": baseline_seconds / seconds,
        "videos_per_s": video_count / seconds,
        "baseline_videos_per_s": video_count / baseline_seconds,
    }
    result["slowdown_from_239_concepts"] = seconds / seconds_with_239
    if size <= SMOKE_SIZE:
        return result
    pl.scan_parquet(paths).sink_parquet(directory / "metadata.parquet")
    (directory / "concepts.txt").write_text("\n".join(generate_names(4716)))
    (directory / "job.yaml").write_text("metadata: metadata.parquet\nconcepts: concepts.txt\n")
    catalog, labels = (
        run_webly("run", directory / "job.yaml", "--until", stage).seconds for stage in ("catalog", "labels")
    )
    return result | {"catalog_command_s": catalog, "labels_command_s": labels}
