"""Sentence embeddings, computed without padding, and with int8 weights where the CPU supports them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch

from pipeline.encoders import int8, kernels
from pipeline.encoders.hub import load_pretrained, load_tokenizer
from pipeline.errors import InputError
from pipeline.labeling.words import clean_texts, split_camel_case
from pipeline.runtime.device import get_device

_MAX_TEXT_TOKENS = 64
_CPU_BATCH_TOKENS = 512  # small enough for a batch to stay in the cache
_GPU_BATCH_TOKENS = 16_384
# Quantization uses this text to find the channels with large activations.
_CALIBRATION_TEXT = "How to play the cello, part 2 (live 2014) | Receta fácil de pollo | Новая игра | 可爱的猫"
_MAX_TITLE_CHARACTERS = 400  # the tokenizer truncates well before this
_FILE_EXTENSION = r"(?i)\.(?:wav|aiff?|flac|mp3|ogg|m4a|mp4|mov|avi|mkv|webm|wmv|flv|mpe?g|jpe?g|png)$"
_DIGITS_AND_PUNCTUATION = r"[^\p{L}\p{M}]+"


@functools.cache
def _load_model(model_name: str, setting: str) -> tuple[Any, Any, int]:
    """Return the tokenizer, the model and its feature dimension."""
    from transformers import AutoModel

    try:
        tokenizer = load_tokenizer(model_name, None)
        model = load_pretrained(AutoModel, model_name, None)
    except (InputError, OSError, ValueError) as error:
        raise InputError(f"{setting}: '{model_name}' cannot be loaded: {str(error).splitlines()[0]}") from error
    model = model.eval().to(get_device())
    feature_dim = model.config.hidden_size
    if model.device.type == "cpu" and kernels.get_weight_limit() is not None:
        model = int8.quantize_model(model, {}, torch.tensor(tokenizer([_CALIBRATION_TEXT])["input_ids"]))
    return tokenizer, model, feature_dim


def _batch_by_length(token_ids: list[list[int]], max_tokens: int) -> Iterator[list[int]]:
    """Yield batches of the indices of texts that have the same number of tokens."""
    indices_by_length = defaultdict(list)
    for index, ids in enumerate(token_ids):
        indices_by_length[len(ids)].append(index)
    for length, indices in indices_by_length.items():
        yield from map(list, itertools.batched(indices, max_tokens // max(length, 1), strict=False))


def embed_sentences(model_name: str, texts: Sequence[str], setting: str = "matcher.model") -> np.ndarray:
    """Return unit vectors of shape (text_count, feature_dim). `setting` is the job key that errors name."""
    tokenizer, model, feature_dim = _load_model(model_name, setting)
    vectors = np.zeros((len(texts), feature_dim), np.float32)
    if not texts:
        return vectors
    token_ids = tokenizer(list(texts), truncation=True, max_length=_MAX_TEXT_TOKENS)["input_ids"]
    max_tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS
    with torch.inference_mode():
        for batch in _batch_by_length(token_ids, max_tokens):
            hidden_states = model(torch.tensor([token_ids[index] for index in batch], device=model.device))[0]
            vectors[batch] = torch.nn.functional.normalize(hidden_states.sum(1)).cpu().numpy()
    return vectors


def normalize_titles(titles: pl.Series) -> list[str]:
    """Return the words of titles, which are often file names: `12_FastKnocks.wav` becomes `Fast Knocks`."""
    titles = clean_texts(titles.str.slice(0, _MAX_TITLE_CHARACTERS)).str.replace(_FILE_EXTENSION, "")
    return [split_camel_case(title).strip() for title in titles.str.replace_all(_DIGITS_AND_PUNCTUATION, " ")]


def embed_titles(model_name: str, titles: pl.Series) -> np.ndarray:
    """Return unit vectors of shape (title_count, feature_dim), and zeros for a title without words."""
    texts = normalize_titles(titles)
    vectors = embed_sentences(model_name, texts, setting="features.text.embeddings")
    vectors[np.array([not text for text in texts], bool)] = 0
    return vectors
