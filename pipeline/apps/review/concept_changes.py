"""Validates an edit that the user requests, and computes the concepts that result from it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from pipeline.errors import InputError, format_truncated_list
from pipeline.features.search.query import parse_query
from pipeline.labeling.exact import split_name
from pipeline.labeling.words import split_words
from pipeline.names import normalize_name
from pipeline.readers.concept_editing import ConceptChange
from pipeline.readers.concepts import (
    MAX_CONCEPT_COUNT,
    MAX_NAME_LENGTH,
    Concept,
    index_concept_names,
    list_known_names,
    split_phrases,
)

PHRASE_NOUNS = {"synonyms": "synonym", "exclude": "exclusion", "former_names": "former name"}


class ConceptEdit(BaseModel):
    """A request's body. static/concepts.d.ts says which fields each action reads."""

    action: Literal["add", "remove", "rename", "describe", "group", "addPhrases", "removePhrase"] = "add"
    concept: str = ""
    concepts: list[str] = []
    column: Literal["synonyms", "exclude", "former_names"] = "synonyms"
    text: str = ""
    keeps_synonym: bool = Field(True, alias="keepsSynonym")


def _clean_text(text: str) -> str:
    """Return `text` on one line, with single spaces."""
    cleaned = " ".join(text.split())
    if any(ord(character) < 32 or 0xD800 <= ord(character) <= 0xDFFF for character in cleaned):
        raise InputError("The text has a control character. Type it again without that character.")
    return cleaned


def _find_concepts(concepts: Sequence[Concept], names: Sequence[str]) -> list[int]:
    """Return the index of each of `names`."""
    indices = index_concept_names(concepts)
    if unknown_names := [name for name in names if normalize_name(name) not in indices]:
        raise InputError(f"The job has no concept {format_truncated_list(unknown_names)}. Reload the page.")
    return [indices[normalize_name(name)] for name in names]


def _check_phrase(text: str, noun: str) -> None:
    if len(text) > MAX_NAME_LENGTH:
        raise InputError(f"The {noun} has {len(text):,} characters. Shorten it to at most {MAX_NAME_LENGTH}.")
    if not split_words(text):
        raise InputError(f"The {noun} needs at least one letter or digit.")


def _parse_name(text: str, others: Sequence[Concept]) -> str:
    """Return `text` as the name of a concept beside `others`."""
    name = _clean_text(text)
    _check_phrase(name, "name")
    if (index := index_concept_names(others).get(normalize_name(name))) is not None:
        existing = others[index].name
        if normalize_name(existing) == normalize_name(name):
            raise InputError(f"The job already has the concept '{existing}'.")
        raise InputError(f"'{name}' is a former name of '{existing}'. Remove it from that concept's page first.")
    query = parse_query(name, list_known_names(others))
    if len(query.terms) > 1 or query.signs[0] < 0:
        raise InputError(
            f"'{name}' is a query with the operator and, or or not, so it cannot be a concept. "
            "Choose a name without an operator, or join its words with hyphens."
        )
    if "|" in name:
        raise InputError("A name cannot contain '|', which separates the concepts in a cell of a table.")
    return name


def _rename_concept(concept: Concept, others: Sequence[Concept], edit: ConceptEdit) -> Concept:
    name = _parse_name(edit.text, others)
    if normalize_name(name) == normalize_name(concept.name):
        return dataclasses.replace(concept, name=name)
    if normalize_name(name) in map(normalize_name, concept.exclude):
        raise InputError(f"'{name}' is an exclusion of '{concept.name}'. Remove the exclusion first.")
    former_names = [former for former in concept.former_names if normalize_name(former) != normalize_name(name)]
    synonyms = [synonym for synonym in concept.synonyms if normalize_name(synonym) != normalize_name(name)]
    if edit.keeps_synonym and split_name(concept.name) not in map(split_name, (name, *synonyms)):
        synonyms.append(" ".join(split_phrases(concept.name, "synonyms")))
    return dataclasses.replace(concept, name=name, synonyms=tuple(synonyms), former_names=(*former_names, concept.name))


def _add_phrases(concept: Concept, others: Sequence[Concept], edit: ConceptEdit) -> Concept:
    """Add the phrases that the concept does not have yet."""
    if edit.column == "former_names":
        raise InputError("A concept gets a former name when it is renamed.")
    noun = PHRASE_NOUNS[edit.column]
    opposite_column = "exclude" if edit.column == "synonyms" else "synonyms"
    opposites = set(map(normalize_name, getattr(concept, opposite_column)))
    known = set(map(normalize_name, (concept.name, *getattr(concept, edit.column))))
    phrases = list(map(_clean_text, split_phrases(edit.text, edit.column))) or [""]
    new_phrases = []
    for phrase in phrases:
        _check_phrase(phrase, noun)
        if normalize_name(phrase) in opposites:
            raise InputError(f"'{phrase}' cannot be both a synonym and an exclusion of '{concept.name}'.")
        if normalize_name(phrase) not in known:
            known.add(normalize_name(phrase))
            new_phrases.append(phrase)
    if not new_phrases:
        raise InputError(f"'{concept.name}' already has {format_truncated_list(phrases)} as its name or as {noun}.")
    return _replace_phrases(concept, edit.column, [*getattr(concept, edit.column), *new_phrases])


def _replace_phrases(concept: Concept, column: str, phrases: Sequence[str]) -> Concept:
    changes: dict[str, Any] = {column: tuple(phrases)}
    return dataclasses.replace(concept, **changes)


def _remove_phrase(concept: Concept, others: Sequence[Concept], edit: ConceptEdit) -> Concept:
    old_phrases = getattr(concept, edit.column)
    phrases = [phrase for phrase in old_phrases if normalize_name(phrase) != normalize_name(edit.text)]
    if len(phrases) == len(old_phrases):
        raise InputError(f"'{concept.name}' has no {PHRASE_NOUNS[edit.column]} '{edit.text}'. Reload the page.")
    return _replace_phrases(concept, edit.column, phrases)


def _describe_concept(concept: Concept, others: Sequence[Concept], edit: ConceptEdit) -> Concept:
    return dataclasses.replace(concept, description=_clean_text(edit.text))


def _remove_concept(concept: Concept, others: Sequence[Concept], edit: ConceptEdit) -> None:
    if not others:
        raise InputError(f"'{concept.name}' is the job's only concept. Add another one before you remove it.")


_SINGLE_CONCEPT_ACTIONS: dict[str, Callable[[Concept, Sequence[Concept], ConceptEdit], Concept | None]] = {
    "rename": _rename_concept,
    "addPhrases": _add_phrases,
    "removePhrase": _remove_phrase,
    "describe": _describe_concept,
    "remove": _remove_concept,
}


def compute_change(concepts: Sequence[Concept], edit: ConceptEdit) -> ConceptChange:
    """Return the change that `edit` makes. Raises InputError if it is invalid or changes nothing."""
    if edit.action == "add":
        if len(concepts) >= MAX_CONCEPT_COUNT:
            raise InputError(f"A job may have at most {MAX_CONCEPT_COUNT:,} concepts. Remove one first.")
        return ConceptChange(concepts, {}, Concept(_parse_name(edit.concept, concepts)))
    results: dict[int, Concept | None]
    if edit.action == "group":
        group = normalize_name(_clean_text(edit.text))
        results = {
            index: dataclasses.replace(concepts[index], group=group)
            for index in _find_concepts(concepts, edit.concepts)
        }
    else:
        [index] = _find_concepts(concepts, [edit.concept])
        others = [*concepts[:index], *concepts[index + 1 :]]
        results = {index: _SINGLE_CONCEPT_ACTIONS[edit.action](concepts[index], others, edit)}
    replaced = {index: concept for index, concept in results.items() if concept != concepts[index]}
    if not replaced:
        raise InputError("This edit would change nothing.")
    return ConceptChange(concepts, replaced)
