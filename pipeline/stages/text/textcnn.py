"""Text features from the paper's TextCNN, which is fitted to the pseudo labels once and then reused."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.data.catalog.fitted_artifact import FittedArtifact
from pipeline.data.catalog.rows import gather_rows, read_rows
from pipeline.data.catalog.shard_planning import ShardInputs
from pipeline.data.catalog.sharded_artifact import ShardTask, ShardWriteResult, commit_shards, create_vector_rows
from pipeline.encoders.settings import TextSettings
from pipeline.errors import InputError
from pipeline.readers.concepts import Concept
from pipeline.readers.metadata import BASIC_TEXT_FIELDS
from pipeline.stages.stage import Context, FeaturePlan, StagePlan
from pipeline.storage.artifact import ManifestEntry, read_bytes
from pipeline.storage.hashing import combine_hashes, hash_to_key
from pipeline.storage.output import Writer
from pipeline.training.settings import TEXT

VERSION = 1
STAGE = f"features.{TEXT}"
_MAX_FITTING_VIDEOS = 200_000
_MAX_IN_PROCESS_VIDEOS = 20_000
_UNFITTED = "to be fitted"  # the network's identity before it is fitted; nothing is stored under that key


@functools.lru_cache(1)
def _load_encoder(settings: TextSettings, location: str) -> Callable[[list[str], np.ndarray], np.ndarray]:
    from pipeline.encoders.textcnn import load

    return load(settings, read_bytes(location))


@dataclass(frozen=True)
class _TextCnnWorker:
    settings: TextSettings
    concepts: list[Concept]
    text_locations: dict[str, str]  # by shard
    label_locations: dict[str, str]

    def _read_inputs(self, rows: pl.DataFrame) -> tuple[list[str], list[list[int]], np.ndarray]:
        """Return the masked text, the concept indices and the fold of each of the catalog's `rows`."""
        from pipeline.encoders.textcnn import assign_halves
        from pipeline.labeling.masking import mask_concept_words

        labels = gather_rows(self.label_locations, rows["place"], ["concept"])["concept"].to_list()
        texts = gather_rows(self.text_locations, rows["place"], list(BASIC_TEXT_FIELDS))
        masked_texts = mask_concept_words(texts, labels, self.concepts, self.settings.tokens)
        return masked_texts, labels, assign_halves(rows["group"].to_numpy())

    def fit_networks(self, seed: int, rows: pl.DataFrame) -> bytes:
        from pipeline.encoders.textcnn import fit_both_halves

        texts, labels, folds = self._read_inputs(rows)
        order = np.argsort(rows["id_hash"].to_numpy())  # makes the result independent of the sharding
        texts = [texts[index] for index in order]
        labels = [labels[index] for index in order]
        try:
            return fit_both_halves(self.settings, texts, labels, folds[order], len(self.concepts), seed)
        except (OSError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(
                f"features.text.embeddings: '{self.settings.embeddings}' cannot be loaded: {cause}"
            ) from error

    def encode_shard(self, network_location: str, task: ShardTask) -> ShardWriteResult:
        texts, _, folds = self._read_inputs(read_rows(task.catalog_source)[task.row_indices])
        return task.write(create_vector_rows(TEXT, _load_encoder(self.settings, network_location)(texts, folds)))


def _open_network(context: Context) -> tuple[str, FittedArtifact]:
    """Return the network's key and its artifact."""
    settings = context.job.text
    assert settings and context.labels
    identity = settings.model_dump() | {"embeddings": context.output.checksum.identify_model(settings.embeddings)}
    key = hash_to_key(VERSION, identity, context.labels.key, context.job.seed)
    return key, FittedArtifact(context.catalog, context.output.open_artifact(f"fitted/{key}", ManifestEntry))


def _plan_features(context: Context, network_key: str, network: FittedArtifact, is_fitted: bool) -> FeaturePlan:
    catalog = context.catalog
    labels = context.labels
    assert labels and context.job.text

    def identify_shard(shard: str) -> object:
        entry = catalog.shards[shard]
        label_file = labels.get_entry(shard).file_name
        return entry.text_digest, entry.train_digest, entry.test_digest, label_file, shard in labels.tasks

    def hash_rows(shard: str) -> np.ndarray:
        rows = catalog.get_shard_rows(shard)
        return combine_hashes(rows["text"].to_numpy(), rows["group"].to_numpy(), labels.read_digests(shard))

    key = hash_to_key(network_key, network.identity if is_fitted else _UNFITTED)
    features = context.plan_rows(STAGE, key, ShardInputs(identify_shard, hash_rows))
    if is_fitted:
        features.artifact.update_metadata(width=context.job.text.hidden)
    return StagePlan({TEXT: features}, [features.artifact, network.artifact], {STAGE: features.stats})


def plan_stage(context: Context) -> FeaturePlan:
    network_key, network = _open_network(context)
    refit_reason = network.get_stale_reason(STAGE, context.policy)
    plan = _plan_features(context, network_key, network, is_fitted=not refit_reason)
    plan.stats[STAGE].reason = refit_reason or plan.stats[STAGE].reason
    return plan


def execute_stage(context: Context, plan: FeaturePlan, writer: Writer) -> FeaturePlan:
    assert context.job.text and context.labels
    network_key, network = _open_network(context)
    label_locations = context.labels.artifact.get_locations()
    worker = _TextCnnWorker(context.job.text, context.concepts, context.catalog.texts.get_locations(), label_locations)

    def fit_networks(rows: pl.DataFrame) -> bytes:
        fit = functools.partial(worker.fit_networks, context.job.seed)
        in_process = len(rows) < _MAX_IN_PROCESS_VIDEOS
        [weights] = context.executor.map_on_device(fit, [rows.select("place", "id_hash", "group")], in_process, cpus=16)
        return weights

    if refit_reason := network.get_stale_reason(STAGE, context.policy):
        with context.timings.track_task("fitting the TextCNN", 1, "networks"):
            network.fit(_MAX_FITTING_VIDEOS, "safetensors", fit_networks, writer)
        plan = _plan_features(context, network_key, network, is_fitted=True)
        plan.stats[STAGE].reason = refit_reason if plan.result[TEXT].tasks else ""
    features = plan.result[TEXT]
    if features.tasks:
        encode = functools.partial(worker.encode_shard, network.location)
        in_process = features.stats.computed_count < _MAX_IN_PROCESS_VIDEOS
        with context.timings.track_task(STAGE, features.stats.computed_count) as advance:
            results = context.executor.map_on_device(encode, list(features.tasks.values()), in_process)
            commit_shards([features], results, writer, advance)
    features.stats.precision = "float32"
    return plan
