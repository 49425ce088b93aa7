"""Exports an encoder as an ONNX graph from decoded samples to feature vectors, in the precision of its run.

An 8-bit graph has the same integer weights as the network in `encoders.int8`. Their rounding error is part of the
features that the classifier was trained on, so it agrees with the run better than a float32 graph does.
"""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from pipeline.apps.onnx_bundle.runtime import GRAPH_INPUT, create_session, run_session
from pipeline.encoders import int8, kernels
from pipeline.encoders.encoder import Encoder
from pipeline.encoders.runner import generate_example
from pipeline.encoders.spectra import apply_front_end
from pipeline.media.sampling import Pictures, Sampling

_OPSET_VERSION = 21
_MIN_FLOAT16_SIZE = 1 << 16  # Storing a smaller tensor in 16 bits gains nothing.
_MIN_COSINES = {"int8": 0.98, "float32": 0.999}  # between a graph's vectors and those of PyTorch in float32


@dataclass(frozen=True)
class Graph:
    content: bytes
    precision: str  # of its matrix products


class _SampleEncoder(nn.Module):
    """An encoder's network, preceded by its pixel normalization."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.network = encoder.network
        self.reads_pixels = isinstance(encoder.sampling, Pictures)
        self.pixel_scale = 1 / (255 * torch.tensor(encoder.std))
        self.pixel_offset = -torch.tensor(encoder.mean) / torch.tensor(encoder.std)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        if self.reads_pixels:
            samples = (samples.float() * self.pixel_scale + self.pixel_offset).movedim(-1, -3)
            samples = samples[:, 0] if samples.shape[1] == 1 else samples  # Unlike PyTorch's, ONNX's squeeze is strict.
        return self.network(samples).float().flatten(1)


class _OnnxKernel(kernels.Int8Linear):
    def _store_operands(
        self, integers: torch.Tensor, scale: torch.Tensor, zeros: torch.Tensor, zero_point: int
    ) -> None:
        self.operands = integers.T.contiguous(), scale, torch.tensor(zero_point, dtype=torch.uint8)


class _OnnxLinear(int8.QuantizedLinear):
    """Expresses a quantized layer in ONNX Runtime's operators. It can be exported, but not run in PyTorch."""

    kernel_type = _OnnxKernel

    def __init__(self, layer: nn.Linear, stats: int8.InputStats | None, weight_limit: int) -> None:
        super().__init__(layer, stats, weight_limit)
        assert isinstance(self.kernel, _OnnxKernel)
        self.integers, self.weight_scale, self.zero_point = self.kernel.operands
        self.unit_scale = torch.tensor(1.0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x * self.gain
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        operands = [x * (1 / scale), self.unit_scale, self.zero_point]
        rows = torch.onnx.ops.symbolic("QuantizeLinear", operands, dtype=torch.uint8, shape=x.shape)
        operands = [rows, self.integers, self.unit_scale, self.weight_scale, self.zero_point]
        options: dict[str, Any] = {"dtype": torch.float32, "shape": (*x.shape[:-1], len(self.bias)), "version": 1}
        return torch.onnx.ops.symbolic("com.microsoft::MatMulIntegerToFloat", operands, **options) * scale + self.bias


def get_weight_limit() -> int:
    """Return the maximum magnitude of an integer weight, which is that of a run on this machine."""
    return kernels.get_weight_limit() or 127


def _generate_samples(sampling: Sampling) -> np.ndarray:
    if isinstance(sampling, Pictures):
        return generate_example(sampling)
    noise = np.random.default_rng(0).normal(0, 0.1, (1, round(sampling.seconds * sampling.rate))).astype(np.float32)
    return apply_front_end(noise, sampling.rate, sampling)[:1]


def _store_in_float16(graph: ir.Graph) -> None:
    """Halve the size of the large float32 weights. ONNX Runtime converts them back once, when it loads the graph."""
    for value in list(graph.initializers.values()):
        assert value.const_value is not None
        weight = value.const_value.numpy()
        if weight.dtype != np.float32 or weight.size < _MIN_FLOAT16_SIZE or not 1e-3 < np.abs(weight).max() < 6e4:
            continue
        name = f"{value.name}.float16"
        stored = ir.val(name, ir.DataType.FLOAT16, weight.shape, const_value=ir.tensor(weight.astype(np.float16)))
        cast = ir.node("Cast", [stored], {"to": ir.DataType.FLOAT})
        value.replace_all_uses_with(cast.outputs[0])
        del graph.initializers[str(value.name)]
        graph.register_initializer(stored)
        graph.insert_before(graph[0], cast)


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings, and the partial graph that it prints before it raises an error."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _serialize_network(network: nn.Module, samples: torch.Tensor) -> bytes:
    """Return a graph that takes one item. Networks often fix the batch size in export, as `len(x)` does."""
    with _silence_exporter():
        program = torch.export.export(network, (samples[:1],))
        options: dict[str, Any] = {"input_names": [GRAPH_INPUT], "output_names": ["vectors"], "verbose": False}
        exported = torch.onnx.export(program, opset_version=_OPSET_VERSION, **options)
    assert exported is not None
    _store_in_float16(exported.model.graph)
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # holds stack traces, with this machine's paths
    return ir.to_proto(exported.model).SerializeToString()


def _measure_cosine(content: bytes, samples: torch.Tensor, expected: torch.Tensor) -> float:
    actual = run_session(create_session(content, get_weight_limit()), samples.numpy())
    return float(torch.cosine_similarity(torch.from_numpy(actual).flatten(), expected.flatten(), 0))


@torch.no_grad()
def export_graph(encoder: Encoder, allow_int8: bool) -> Graph:
    """Return the graph of `encoder`, after checking its vectors against PyTorch's. The exporter may raise any error."""
    network = _SampleEncoder(encoder).eval()
    samples = torch.from_numpy(_generate_samples(encoder.sampling))
    expected = network(samples)
    networks: dict[str, nn.Module] = {"float32": network}
    if allow_int8 and int8.is_mostly_linear(network):
        networks = {"int8": int8.copy_modules(network)} | networks
        build = partial(_OnnxLinear, weight_limit=get_weight_limit())
        int8.quantize_linears(networks["int8"], samples if network.reads_pixels else None, build)
    for precision, candidate in networks.items():
        if precision == "int8" and not any(isinstance(module, _OnnxLinear) for module in candidate.modules()):
            continue
        content = _serialize_network(candidate, samples)
        cosine = _measure_cosine(content, samples, expected)
        if cosine >= _MIN_COSINES[precision]:
            return Graph(content, precision)
    raise ValueError(f"the graph's vectors differ from PyTorch's, with a cosine of {cosine:.3f}")
