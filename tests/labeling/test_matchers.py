import random

import polars as pl
import pytest

import pipeline
from pipeline.labeling.exact import WordMatcher
from pipeline.labeling.masking import mask_concept_words
from pipeline.labeling.tokens import tokenize_texts
from pipeline.labeling.words import split_camel_case, split_words
from pipeline.readers.concepts import Concept
from tests.support.projects import export_table


def compute_confidence(concept, title, description=None, others=()):
    concepts = [concept if isinstance(concept, Concept) else Concept(concept), *map(Concept, others)]
    texts = pl.DataFrame(
        {"title": [title], "description": [description]}, dict.fromkeys(("title", "description"), pl.String)
    )
    return max(WordMatcher(concepts)(texts).filter(concept=0)["confidence"].sum(), 0)


@pytest.mark.parametrize(
    ("concept", "title", "matches"),
    [
        ("cat", "Two CATS", True),
        ("cat", "category theory", False),
        ("animal", "an animation", False),
        ("playingCello", "She plays the cello", True),
        ("playing cello", "cello for sale", False),
        ("playing cello", "#PlayingCello", True),
        ("playing cello", "#playingcello", True),
        ("making a cake", "cake making", True),
        ("café", "CAFE tour", True),
        ("cat", "see https://example.org/cat", False),
        ("div", "<div>hello</div>", False),
        ("rock & roll", "rock &amp; roll", True),
        ("amp", "rock &amp; roll", False),
        ("Mercury (planet)", "Mercury at dawn", True),
        ("The Who", "who is the best", False),
        ("The Who", "The Who live", True),
        ("大熊猫", "可爱的大熊猫视频", True),
        ("大熊猫", "大猫和熊", False),
        ("C++", "Learn C++11 fast", True),
        ("C++", "Vitamin C, (c) 2020, C# and C+", False),
        ("C++", "学习C++教程", True),
        ("C#", "#c# for beginners", True),
        ("C#", "C#教程", True),
        ("C#", "C++ and vitamin C #health", False),
        ("C", "C++, C#, C#7 and C/C++", True),
        ("C", "C++, C# and C#7", False),
        ("F# minor", "Sonata in F♯ minor", True),
        ("A+", "a cat", False),
        ("A+", "I got an A+!", True),
        ("Disney+", "Disney songs", False),
        ("Disney", "New on Disney+", True),
        ("dog", "cat+dog", True),
        ("cat", "cat+dog", True),
        ("cat", "#cat#dog", True),
        ("playing cello", "music#PlayingCello#live", True),
        ("archery", "ArcheryFastShooting", True),
        ("archery", "“FastArchery” at home", True),
        ("archery", "archery2019", True),
        ("archery", "2019ARCHERY", True),
        ("archery", "fastarchery, then FastArchery", True),
        ("fast shooting", "ArcheryFastShooting", True),
        ("race", "BMXRace", True),
        ("café", "CaféTour", True),
        ("YouTube", "MyYouTubeChannel", True),
        ("Youtube", "on YouTube", True),
        ("iPhone", "iPhone6 and MyCat", True),
        ("McDonald", "Old McDonald", True),
        ("basketball", "BasketBall", True),
        ("tube", "MyYouTubeChannel on YouTube", False),
        ("station", "PlayStation4", False),
        ("phone", "iPhone", False),
        ("Donald", "OldMcDonald", False),
        ("cat", "xQ3bCatZ9kW", False),
        (Concept("jaguar", exclude=("test drive",)), "JaguarTestDrive", False),
        (Concept("cat", synonyms=("kitten",)), "kittens", True),
        (Concept("jaguar", exclude=("test drive",)), "Jaguar test drive", False),
        (Concept("jaguar", exclude=("test drive",)), "Drive past a jaguar: a test", True),
    ],
)
def test_a_title_matches_a_concept(concept, title, matches):
    assert (compute_confidence(concept, title) > 0) == matches


def test_a_qualifier_is_needed_where_it_disambiguates_two_concepts():
    assert not compute_confidence("Mercury (planet)", "Mercury the element", others=["Mercury (element)"])
    assert compute_confidence("Mercury (planet)", "the planet Mercury", others=["Mercury (element)"])


def test_a_signed_concept_keeps_its_mentions_from_the_plain_one():
    assert not compute_confidence("Notepad", "Notepad++ tips", others=["Notepad++"])


@pytest.mark.parametrize("seed", range(3))
def test_tokens_hold_the_words_of_the_whole_text(seed):
    generator = random.Random(seed)
    texts = ["".join(generator.choices(["c", "F", "cat", "7", "猫", "+", "#", " "], k=8)) for _ in range(2000)]
    texts = [text for text in texts if split_camel_case(text) == text]
    tokens = tokenize_texts(pl.Series(texts))
    for text, start, end in zip(texts, tokens.offsets, tokens.offsets[1:], strict=False):
        assert [
            word for index in tokens.ids[start:end] for word in split_words(tokens.vocabulary[index])
        ] == split_words(text), text


def test_mentions_phrases_and_titles_increase_confidence():
    assert (
        compute_confidence("cat", "cat cat")
        > compute_confidence("cat", "cat")
        > compute_confidence("cat", None, "cat")
        > 0
    )
    assert compute_confidence("red car", "red car") > compute_confidence("red car", "car painted red") > 0


@pytest.mark.parametrize("seed", range(5))
def test_a_concept_matches_exactly_when_all_its_words_are_there(seed):
    generator = random.Random(seed)
    words = [f"w{n}x" for n in range(30)]
    names = list({" ".join(sorted(generator.sample(words, generator.randint(1, 3)))) for _ in range(60)})
    fields = {
        name: [generator.choices(words, k=generator.randint(0, 8)) for _ in range(200)] for name in ("title", "tags")
    }
    texts = pl.DataFrame(
        {name: [generator.choice([" ", ", ", "\n", " — "]).join(t) for t in f] for name, f in fields.items()}
    )
    expected = {
        (row, index)
        for row in range(200)
        for index, name in enumerate(names)
        if set(name.split()) <= {*fields["title"][row], *fields["tags"][row]}
    }
    assert set(WordMatcher(list(map(Concept, names)))(texts).select("row", "concept").rows()) == expected


def test_masking_removes_the_words_of_the_video_labels():
    concepts, texts = (
        [Concept("playingCello", ("violoncello",)), Concept("dog")],
        ["Dogs play #PlayingCello violoncellos+ now"],
    )
    assert mask_concept_words(pl.DataFrame({"title": texts}), [[0]], concepts, 10) == ["dogs now"]


@pytest.fixture
def run_labels(tmp_path):
    def run_labels(concepts, columns, *overrides):
        count = len(next(iter(columns.values())))
        pl.DataFrame({"id": [f"{n:03d}" for n in range(count)]} | columns).write_csv(tmp_path / "metadata.csv")
        (tmp_path / "concepts.txt").write_text("\n".join(concepts))
        (job := tmp_path / "job.yaml").write_text("metadata: metadata.csv\nconcepts: concepts.txt\n")
        notes = pipeline.run(job, *overrides, until="labels")["notes"]
        return {
            (int(name), concept): value for name, concept, value in export_table(job, "labels", *overrides).rows()
        }, notes

    return run_labels


def test_transcripts_and_ocr_use_the_well_mm_weights(run_labels):
    columns = {
        "title": ["x"] * 3,
        "description": ["cat", "", ""],
        "transcript": ["", "cat", ""],
        "ocr": ["", "", "cat"],
    }
    confidences, notes = run_labels(["cat", "yak"], columns)
    assert [confidences[row, "cat"] / confidences[0, "cat"] for row in range(3)] == pytest.approx([1, 0.5, 0.05])
    assert notes[1:] == ["1 concept matched no training video and gets no classifier: 'yak'."]


def test_topics_find_videos_that_use_related_words_without_its_name(run_labels):
    generator = random.Random(0)
    filler = [" ".join(f"w{generator.randrange(500)}x" for _ in range(4)) for _ in range(200)]
    titles = ["bow strings sonata", *(f"cello bow strings sonata {text}" for text in filler[:12]), *filler[12:]]
    confidences, _ = run_labels(["cello"], {"title": titles}, "matcher.method=topic")
    assert sorted(row for row, _ in confidences) == list(range(13))


def test_embeddings_find_videos_that_mean_a_concept(run_labels):
    titles = ["My puppy", "Driving my new automobile", "How to file your taxes", "My dog", "A car"]
    titles += ["Chocolate cake recipe", "Piano lesson one", "Weather forecast for Monday", "Knitting a scarf"]
    titles += ["Моя собака", "Mi perro"]
    confidences, _ = run_labels(["dog", "car"], {"title": titles}, "matcher.method=embedding")
    assert confidences.keys() == {(0, "dog"), (1, "car"), (3, "dog"), (4, "car"), (9, "dog"), (10, "dog")}


def test_real_titles(shared, tmp_path):
    metrics = pipeline.run(shared / "data/titles/job.yaml", f"output={tmp_path}", until="labels")["metrics"]
    assert metrics["label_f1"] >= 0.22 and metrics["label_precision"] >= 0.475


def test_the_default_model_does_not_affect_the_word_matching_key(run_labels, tmp_path):
    run_labels(["cat"], {"title": ["cat"]})
    run_labels(["cat"], {"title": ["cat"]}, "matcher.model=sentence-transformers/all-mpnet-base-v2")
    assert len(list(tmp_path.glob("*/labels/*"))) == 1
