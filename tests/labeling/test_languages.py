import polars as pl
import pytest

from pipeline.labeling.exact import WordMatcher
from pipeline.readers.concepts import Concept, read_concepts


def find_matching_rows(name, texts):
    return set(WordMatcher([Concept(name)])(texts).filter(pl.col("confidence") > 0)["row"])


@pytest.mark.parametrize(
    ("concept", "title", "language", "matches"),
    [
        ("игра", "Лучшие ИГРЫ", None, True),
        ("игра", "Доволен игрой", "en", True),
        ("игра", "Новый игрок", "ru", False),
        ("Lied", "Hips Don't Lie", None, False),
        ("Lied", "Hips Don't Lie", "de", False),
        ("Lied", "Schönes Lied", None, True),
        ("Lied", "Schöne Lieder", "de-DE", True),
        ("Lied", "Schöne Lieder", "German", True),
        ("Lied", "Lieder für Kinder", None, True),
        ("lie", "Lies and more lies", None, True),
        ("lie", "He lied to me", None, True),
        ("lie", "Ein Lied für dich", None, False),
        ("fried rice", "How to fry rice", None, True),
        ("cheval", "Les chevaux du roi", None, True),
        ("canción", "Canciones para dormir", None, True),
        ("gato", "Gatos", "es", True),
        ("car", "La cara del sol", "es", False),
        ("game", "Gaming mit Freunden", "de", True),
    ],
)
def test_words_are_stemmed_in_the_language_of_the_text(concept, title, language, matches):
    texts = pl.DataFrame({"title": ["Nothing", title], "language": pl.Series([None, language], dtype=pl.String)})
    assert find_matching_rows(concept, texts) == ({1} if matches else set())


@pytest.mark.parametrize("columns", [["title"], ["title", "language"]])
def test_real_titles_in_many_languages(shared, columns):
    texts = pl.read_csv(shared / "data/formats/titles-multilingual.csv").select(columns)
    expected_rows = texts["title"].str.contains(r"(?i)\bигр(а|ы|е|у|ой|ам|ами|ах)?\b").arg_true()
    assert len(expected_rows) >= 26
    assert find_matching_rows("игра", texts) == set(expected_rows)
    assert not find_matching_rows("Lied", texts)


def test_a_concept_may_have_a_description(tmp_path):
    (tmp_path / "concepts.csv").write_text("concept,description\ncat,a small pet\ndog,\n")
    assert [concept.description for concept in read_concepts(str(tmp_path / "concepts.csv"))] == ["a small pet", ""]
