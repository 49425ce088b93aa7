"""The adapt stage: fits classifiers for this job's domain from a source job's model and a few trusted labels."""

import dataclasses
import functools
import io
from typing import Any

import numpy as np
import polars as pl

from pipeline.data.feature_store.sampling import VideoSubset, sample_videos
from pipeline.data.feature_store.store import FeatureStore
from pipeline.errors import InputError, format_truncated_list
from pipeline.models.kernel import KernelClassifier, LocalizedSvm
from pipeline.models.linear import LinearClassifier
from pipeline.models.model import Branch, Classifier, Model
from pipeline.models.stored import StoredModel, store_model
from pipeline.readers.annotations.pairs import find_job_concepts, find_model_columns
from pipeline.stages.adapt import solvers
from pipeline.stages.adapt.solvers import AdaptationData
from pipeline.stages.stage import Context, ModelPlan
from pipeline.storage.artifact import Artifact, ManifestEntry, read_bytes, write_bytes
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Writer

VERSION = 1
_REVISION = 2
_MAX_SVM_TARGET_VIDEOS = 10_000
_MAX_IN_PROCESS_KERNEL_SIZE = 2e7  # videos squared; a smaller problem is solved before Ray's workers have started
_SVMS_ENTRY = "machines"


def _compute_key(context: Context, source: StoredModel) -> str | None:
    job = context.job
    assert job.adapt and context.labels
    inputs = context.feature_store.get_training_identity(context.labels)
    # Only `auto` reads the test videos, as unlabeled data.
    unlabeled = context.feature_store.get_identity("test") if job.adapt.method == "auto" else 0
    if inputs is None or unlabeled is None:
        return None
    inputs += [context.annotation_key, job.seed]
    settings = job.adapt.model_dump(exclude={"source", "source_output"})
    return hash_to_key(VERSION, [inputs, unlabeled], source.key, settings)


def _open_svm_cache(context: Context, source: StoredModel) -> Artifact[ManifestEntry]:
    """The source domain's SVMs are cached, so that new target labels require solving only the small problems."""
    settings = context.job.model_dump(include={"adapt": {"kernel", "cost", "gamma", "source_videos"}})
    key = hash_to_key(VERSION, source.key, context.concept_names, settings)
    return context.output.open_artifact(f"fitted/{key}", ManifestEntry)


def plan_stage(context: Context) -> ModelPlan:
    assert context.source_job
    if source := context.source_job.model:
        return context.plan_model("adapt", _compute_key(context, source), _REVISION, [_open_svm_cache(context, source)])
    return context.plan_model("adapt", None, _REVISION)


def _fit_svm_classifier(context: Context, data: AdaptationData, source: StoredModel, methods: list[str]) -> Classifier:
    domains, weights = solvers.load_domains(data)
    if data.settings.method == "lsvm":
        return LocalizedSvm(domains.x, domains.cost * weights, np.array(domains.gamma), np.array(domains.beta))
    cache = _open_svm_cache(context, source)
    source_svms = dict(np.load(io.BytesIO(read_bytes(cache.get_location(_SVMS_ENTRY))))) if cache.entries else {}
    use_ray = len(domains.x) ** 2 * len(methods) > 10 * _MAX_IN_PROCESS_KERNEL_SIZE
    task_count = min(context.executor.acquire_capacity().cpus, len(methods)) if use_ray else 1
    tasks = [dict(list(enumerate(methods))[start::task_count]) for start in range(task_count)]
    solutions: dict[int, Any] = {}
    fit_svms = functools.partial(solvers.fit_svms, data, dict(source_svms))
    for task_solutions, new_source_svms in context.executor.map_items(fit_svms, tasks, use_ray):
        solutions |= task_solutions
        source_svms |= new_source_svms
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **source_svms)
    cache.put_entry(_SVMS_ENTRY, write_bytes(cache.directory, _SVMS_ENTRY, "npz", buffer.getvalue()))
    # An SVM's score is not a logit. Doubling it puts the margins at probabilities of 0.12 and 0.88.
    coefficients = 2 * np.array([solutions[index][0] for index in sorted(solutions)], np.float32)
    bias = 2 * np.array([solutions[index][1] for index in sorted(solutions)], np.float32)
    if not domains.gamma:
        return LinearClassifier(coefficients @ domains.x, bias)
    is_support = coefficients.any(axis=0)
    return KernelClassifier(domains.x[is_support], coefficients[:, is_support], bias, np.array(domains.gamma))


def _select_methods(data: AdaptationData, source: StoredModel, source_columns: np.ndarray) -> list[str]:
    """Return a method for each concept in `data`. `source_columns` is -1 for a concept that the source lacks."""
    from pipeline.training.adaptation.methods import select_method

    stats = source.artifact.metadata["concepts"]
    quality = np.nan_to_num(np.array(stats["agreement"], float))
    positive_counts = data.target.build_weight_matrix(data.concepts).sum(axis=0)
    methods = []
    for count, column in zip(positive_counts, source_columns, strict=True):
        if column < 0:
            methods.append("target")
        elif data.settings.method == "rule":
            methods.append(select_method(count, stats["kept"][column], quality[column] > quality.mean(), data.settings))
        else:
            methods.append(data.settings.method)
    return methods


def _sample_domains(context: Context, source: StoredModel, store: FeatureStore, pairs: pl.DataFrame) -> AdaptationData:
    from pipeline.training.adaptation import auto

    settings = context.job.adapt
    assert settings and context.source_job
    source_store = context.source_job.feature_store.select_modalities(store.features)
    # An example that the source's training rejected gets weight 0, and so is neither a positive nor a negative.
    examples = source.read_selection()
    concept_indices = find_job_concepts(pl.Series(source.description["concepts"]), context.concepts)
    examples = examples.hstack(source_store.catalog.resolve_ids(examples["id"])).with_columns(
        concept=concept_indices.gather(examples["concept"]), weight=pl.col("weight") * pl.col("kept")
    )
    examples = examples.drop_nulls("concept")
    is_auto = settings.method == "auto"
    source_size = min(settings.source_videos, auto.MAX_SOURCE_VIDEOS) if is_auto else settings.source_videos
    target_size = auto.MAX_TARGET_VIDEOS if is_auto else _MAX_SVM_TARGET_VIDEOS
    source_videos = sample_videos(source_store.list_usable_videos("train"), source_size, examples.filter("kept"))
    source_subset = VideoSubset.from_store(source_store, source_videos, examples)
    target = VideoSubset.from_store(store, sample_videos(store.list_usable_videos("train"), target_size, pairs), pairs)
    concepts = np.sort(target.examples["concept"].unique().to_numpy())
    return AdaptationData(settings, source.directory, source_subset, target, concepts)


def _fit_blend(
    context: Context, data: AdaptationData, store: FeatureStore, source_columns: np.ndarray
) -> solvers.BlendResult:
    from pipeline.training.adaptation.auto import MAX_UNLABELED_VIDEOS

    unlabeled = VideoSubset.from_store(store, sample_videos(store.list_usable_videos("test"), MAX_UNLABELED_VIDEOS))
    video_count = sum(len(subset.videos) for subset in (data.source, data.target, unlabeled))
    use_ray = video_count**2 > _MAX_IN_PROCESS_KERNEL_SIZE
    fit_blend = functools.partial(solvers.fit_blend, data, source_columns)
    [result] = context.executor.map_items(fit_blend, [unlabeled], use_ray, cpus=16)
    return result


def _adapt_model(context: Context, source: StoredModel, stored: StoredModel, writer: Writer) -> list[str]:
    """Fit and store the adapted model. Return the notes on the job's annotations."""
    assert context.labels
    names = context.concept_names
    model = source.load()
    source_columns = find_model_columns(context.concepts, model.concepts).fill_null(-1).to_numpy()
    if (source_columns < 0).all():
        source_names = format_truncated_list(model.concepts)
        raise InputError(f"The source job has none of this job's concepts. Its concepts are {source_names}.")
    store = context.feature_store.select_modalities(model.feature_dims)
    videos = store.list_usable_videos("train")
    pair_files = context.open_pair_files()
    pairs = pair_files.build_examples(context.labels, videos).filter(pl.col("mark") >= 0)
    pairs = pairs.with_columns(weight=pl.lit(1, pl.Float32))
    data = _sample_domains(context, source, store, pairs)

    is_adapted = np.isin(np.arange(len(names)), data.concepts)
    scored = np.flatnonzero(is_adapted | (source_columns >= 0))  # the concepts that the new model has
    source_weight = 1.0 - is_adapted
    agreement = np.full(len(names), np.nan)
    branches = []
    chosen: dict[str, Any] = {}
    if is_adapted.any() and data.settings.method == "auto":
        normalizer, blend_classifier, blend, chosen = _fit_blend(context, data, store, source_columns[is_adapted])
        source_weight[is_adapted] = blend.source_weight
        agreement[is_adapted] = blend.agreement
        branches.append(Branch(normalizer, blend_classifier, scored.searchsorted(data.concepts)))
    elif is_adapted.any():
        methods = _select_methods(data, source, source_columns[is_adapted])
        chosen = {names[index]: method for index, method in zip(data.concepts, methods, strict=True)}
        classifier = _fit_svm_classifier(context, data, source, methods)
        branches.append(Branch(model.branches[0].normalizer, classifier, scored.searchsorted(data.concepts)))
    inherited = np.flatnonzero((source_columns >= 0) & (source_weight > 0))
    if len(inherited):
        assert model.linear_classifier
        scales = source_weight[inherited].astype(np.float32)
        columns = scored.searchsorted(inherited)
        branches.insert(0, model.branches[0].select_concepts(source_columns[inherited], scales, columns))

    counts = np.bincount(pairs["concept"], minlength=len(names))[scored]
    selection = pairs.select("id", "confidence", "matched", "mark", "weight", kept=True, score="weight")
    selection = selection.with_columns(concept=scored.searchsorted(pairs["concept"].to_numpy()).astype(np.int32))
    concept_stats = {"examples": counts, "kept": counts, "agreement": agreement[scored]}
    metadata = {"method": data.settings.method, "videos": len(videos), "chosen": chosen, "revision": _REVISION}
    adapted_model = Model([names[index] for index in scored], tuple(branches))
    store_model(stored.directory, adapted_model, selection, concept_stats, metadata, writer.check_lease)
    stored.reopen_artifact()
    return pair_files.notes


def execute_stage(context: Context, plan: ModelPlan, writer: Writer) -> ModelPlan:
    if not plan.is_stale:
        return plan
    assert context.source_job and context.source_job.model and plan.result
    with context.timings.track_task("adapt", context.catalog.count_videos()):
        return dataclasses.replace(plan, notes=_adapt_model(context, context.source_job.model, plan.result, writer))
