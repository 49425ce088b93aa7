"""Boolean queries over concepts and free text, with the operators `and`, `or` and `not`."""

import re
from dataclasses import dataclass

import numpy as np

from pipeline.errors import InputError
from pipeline.names import normalize_name

_MAX_TERMS = 16
_MAX_CHARACTERS = 10_000
_OPERATOR = re.compile(r" (and|or) ")


@dataclass(frozen=True)
class Query:
    """A disjunction of clauses, each of which is a conjunction of terms."""

    terms: list[int | str]  # a concept index of the model, or free text
    signs: np.ndarray  # (terms,) -1 for a negated term, else 1
    clauses: np.ndarray  # (terms,) the index of each term's clause

    @property
    def required_concepts(self) -> list[int]:
        """The concepts that every result must show."""
        terms = zip(self.terms, self.signs, strict=True)
        return [term for term, sign in terms if isinstance(term, int) and sign > 0 and not self.clauses.any()]

    def compute_probability(self, logits: np.ndarray) -> np.ndarray:
        """Return the probability that the query is true, from (rows, terms) log-odds, assuming independent terms."""
        log_probabilities = -np.logaddexp(0.0, -logits.astype(np.float64) * self.signs)
        probability = np.zeros(len(logits))
        for clause in np.unique(self.clauses):
            probability += (1 - probability) * np.exp(log_probabilities[:, self.clauses == clause].sum(axis=1))
        return probability

    def combine_directions(self, term_directions: np.ndarray) -> np.ndarray:
        """Return the vectors to search the index with, from the (terms, feature_dim) gradients of the terms."""
        directions = []
        for clause in np.unique(self.clauses):
            signed = (term_directions * self.signs[:, None])[self.clauses == clause]
            directions.append(signed.sum(axis=0))
            if (
                len(signed) > 1
            ):  # a conjunction's best results may also be extreme in one term, and barely meet the rest
                directions += [*(signed.sum(axis=0) + 2 * signed), *signed]
        return np.array(directions)


def _parse_term(tokens: list[str], concept_indices: dict[str, int]) -> tuple[int | str, int, int]:
    """Return the first term, its sign and its token count. The longest concept name takes precedence."""
    for count in range(len(tokens), 0, -2):
        phrase = " ".join(tokens[:count])
        if phrase in concept_indices:
            return concept_indices[phrase], 1, count
        if (name := phrase.removeprefix("not ")) in concept_indices:
            return concept_indices[name], -1, count
    return tokens[0].removeprefix("not "), -1 if tokens[0].startswith("not ") else 1, 1


def parse_query(text: str, concepts: list[str]) -> Query:
    """`and` binds more tightly than `or`. Between two free-text terms it is part of the text, unless `not` follows."""
    concept_indices = {normalize_name(name): index for index, name in enumerate(concepts)}
    tokens = ["and", *_OPERATOR.split(normalize_name(text[:_MAX_CHARACTERS]))]
    if len(tokens) > 2 * _MAX_TERMS or len(text) > _MAX_CHARACTERS:
        raise InputError(
            f"The query is too long: expected at most {_MAX_TERMS} terms and {_MAX_CHARACTERS:,} characters."
        )
    terms: list[int | str] = []
    signs = []
    starts_clause = []
    while tokens:
        operator = tokens[0]
        term, sign, token_count = _parse_term(tokens[1:], concept_indices)
        tokens = tokens[1 + token_count :]
        if term == "":
            raise InputError("The query is empty.")
        if terms and isinstance(terms[-1], str) and isinstance(term, str) and operator == "and" and sign > 0:
            terms[-1] += f" and {term}"
        else:
            terms.append(term)
            signs.append(sign)
            starts_clause.append(operator == "or")
    return Query(terms, np.array(signs), np.cumsum(starts_clause))
