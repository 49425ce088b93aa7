"""A TextCNN (Wang et al. 2017) over frozen token embeddings, trained on pseudo labels.

Two measures keep a video's pseudo label from leaking into its feature. The words of its matched concepts are masked.
And two networks are cross-fitted: each is trained on half of the uploaders, and encodes the other half. They share a
fixed output layer, which aligns their hidden layers, the features.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from tokenizers import Tokenizer
from torch import nn

from pipeline.encoders.settings import TextSettings
from pipeline.runtime.device import get_device

_HALF_PREFIXES = ("for0.", "for1.")  # of the stored tensors of the network that encodes each half
_MIN_STEPS = 40


def assign_halves(groups: np.ndarray) -> np.ndarray:
    return (groups >> 32) % 2


class TextCnn(nn.Module):
    def __init__(self, settings: TextSettings, embedding_dim: int) -> None:
        super().__init__()
        pooled_dim = settings.widths * settings.filters
        self.convolutions = nn.ModuleList(
            nn.Conv1d(embedding_dim, settings.filters, size, padding=size // 2)
            for size in range(1, settings.widths + 1)
        )
        self.pooled_norm = nn.BatchNorm1d(pooled_dim)
        self.dense = nn.Sequential(nn.Linear(pooled_dim, settings.hidden), nn.BatchNorm1d(settings.hidden), nn.ReLU())

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Map (texts, tokens, embedding_dim) to (texts, hidden)."""
        x = embeddings.transpose(1, 2).contiguous()
        # The paper normalizes before the max over time. Normalizing after it processes 1/40 of the values.
        pooled = self.pooled_norm(torch.cat([layer(x).max(2).values for layer in self.convolutions], dim=1)).relu()
        return self.dense(pooled)


def load_token_embeddings(source: str) -> dict[str, torch.Tensor]:
    """Return a transformers model's token embeddings as `table`, and its serialized `tokenizer`."""
    from transformers import AutoModel

    from pipeline.encoders.hub import load_pretrained, load_tokenizer

    table = load_pretrained(AutoModel, source, None).get_input_embeddings().weight.detach()
    tokenizer = load_tokenizer(source, None).backend_tokenizer.to_str().encode()
    return {"table": (table / table.std()).half(), "tokenizer": torch.tensor(list(tokenizer), dtype=torch.uint8)}


class TextEncoder:
    def __init__(self, settings: TextSettings, tensors: dict[str, torch.Tensor]) -> None:
        self._settings = settings
        self._tensors = tensors
        self._device = get_device()
        table = tensors["table"].float()
        self._table = torch.cat([table, table.new_zeros(1, table.shape[1])]).to(self._device)  # with a padding row
        self._tokenizer: Any = Tokenizer.from_str(tensors["tokenizer"].numpy().tobytes().decode())
        self._tokenizer.enable_truncation(settings.tokens)
        self._tokenizer.enable_padding(length=settings.tokens, pad_id=len(table))

    def _tokenize_texts(self, texts: Sequence[str]) -> torch.Tensor:
        token_ids = []
        for batch in itertools.batched(texts, 4096, strict=False):
            encodings = self._tokenizer.encode_batch_fast(list(batch), add_special_tokens=False)
            token_ids.append(torch.tensor([encoding.ids for encoding in encodings], dtype=torch.int32))
        return torch.cat(token_ids).to(self._device)

    def _build_network(self) -> TextCnn:
        return TextCnn(self._settings, self._table.shape[1]).to(self._device)

    def fit(
        self, texts: Sequence[str], labels: list[list[int]], concept_count: int, seed: int
    ) -> dict[str, torch.Tensor]:
        """Train one network, and return its weights. The result is empty without two texts and a label."""
        if len(texts) < 2 or not any(labels):
            return {}
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            network = self._build_network()
            tokens = self._tokenize_texts(texts)
            output_weight = nn.init.orthogonal_(torch.empty(concept_count, self._settings.hidden))
            output_weight = nn.functional.normalize(output_weight, dim=1).to(self._device)
            counts = torch.bincount(torch.tensor(list(itertools.chain.from_iterable(labels))), minlength=concept_count)
            bias = ((counts + 0.5) / (len(texts) + 1)).logit().to(self._device).requires_grad_()
            learning_rate = 3e-3 if self._settings.hidden < 1024 else 1e-3
            optimizer = torch.optim.Adam([*network.parameters(), bias], learning_rate)
            batch_size = int(np.clip(len(texts) // 100, 64, 512))
            batch_count = max(len(texts) // batch_size, 1)
            for _ in range(max(self._settings.epochs, math.ceil(_MIN_STEPS / batch_count))):
                for rows in torch.randperm(len(texts)).tensor_split(batch_count):
                    pairs = [(index, concept) for index, row in enumerate(rows.tolist()) for concept in labels[row]]
                    target = torch.zeros(len(rows), concept_count, device=self._device)
                    target[[index for index, _ in pairs], [concept for _, concept in pairs]] = 1
                    hidden = nn.functional.dropout(network(self._table[tokens[rows]]), 0.2)
                    optimizer.zero_grad()
                    nn.functional.binary_cross_entropy_with_logits(hidden @ output_weight.T + bias, target).backward()
                    optimizer.step()
        return {name: tensor.cpu() for name, tensor in network.state_dict().items()}

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], halves: np.ndarray) -> np.ndarray:
        """Return float32 features of shape (len(texts), hidden), which are zero for an empty text."""
        features = np.zeros((len(texts), self._settings.hidden), np.float32)
        for half, prefix in enumerate(_HALF_PREFIXES):
            weights = {
                key.removeprefix(prefix): value for key, value in self._tensors.items() if key.startswith(prefix)
            }
            rows = [row for row in np.flatnonzero(halves == half).tolist() if texts[row]]
            if weights and rows:
                network = self._build_network().eval()
                network.load_state_dict(weights)
                batches = self._tokenize_texts([texts[row] for row in rows]).split(256)
                features[rows] = torch.cat([network(self._table[batch]) for batch in batches]).cpu().numpy()
        return features


def fit_both_halves(
    settings: TextSettings, texts: list[str], labels: list[list[int]], halves: np.ndarray, concept_count: int, seed: int
) -> bytes:
    """Return the content of a safetensors file for `load`."""
    tensors = load_token_embeddings(settings.embeddings)
    encoder = TextEncoder(settings, tensors)
    for half, prefix in enumerate(_HALF_PREFIXES):
        rows = np.flatnonzero(halves != half)
        weights = encoder.fit([texts[row] for row in rows], [labels[row] for row in rows], concept_count, seed)
        tensors = tensors | {prefix + name: tensor for name, tensor in weights.items()}
    return safetensors.torch.save(tensors)


def load(settings: TextSettings, content: bytes) -> TextEncoder:
    return TextEncoder(settings, safetensors.torch.load(content))
