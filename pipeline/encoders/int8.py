"""8-bit quantization of a network for x86 CPUs, on oneDNN. No item's output depends on the rest of its batch."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from pipeline.encoders import kernels

ZERO_POINT = 128  # of signed inputs in uint8
_MIN_LINEAR_WEIGHTS = 1 << 16  # Quantizing a smaller layer gains nothing.
_FLOAT_WEIGHT_FRACTION = 1 / 12  # of a transformer's linear weights: about its first block
_TANH_GELU_CLASSES = ("GELUTanh", "PytorchGELUTanh", "NewGELUActivation")  # in transformers

Ranges = dict[str, list[list[float]]]  # per `ConvStack`: the channel maxima of its input, and then of each layer


class ConvStack(nn.Sequential):
    """Convolutions, each with a ReLU, and 2 x 2 max-pools, at the start of a network."""


class _Bfloat16Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight  # Some models read its dtype.
        self.layer = copy.deepcopy(layer).bfloat16()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x.bfloat16()).float()


@dataclass(frozen=True)
class InputStats:
    """Statistics of a linear layer's input, per channel."""

    mean: torch.Tensor
    max_deviation: torch.Tensor


def _compute_smoothing_factors(weight: torch.Tensor, stats: InputStats) -> torch.Tensor:
    """Return each input channel's factor, which multiplies the weights and divides the input, as in SmoothQuant.

    Transformers have outlier channels in both inputs and weights, which leave few quantization levels for the others.
    The weights get the larger exponent, because they may have only 7 bits.
    """
    weight_rms = weight.square().mean(0).sqrt()
    weight_rms = weight_rms.clamp(min=weight_rms.median() / 16).clamp(min=1e-12)
    deviation = stats.max_deviation.clamp(min=stats.max_deviation.median()).clamp(min=1e-6)
    return deviation**0.25 / weight_rms**0.5


class QuantizedLinear(nn.Module):
    """Quantizes each input row dynamically, so no input is clipped."""

    kernel_type = kernels.Int8Linear

    def __init__(self, layer: nn.Linear, stats: InputStats | None, weight_limit: int) -> None:
        super().__init__()
        self.weight = layer.weight  # Some models read its dtype.
        if stats is None:
            self.gain = torch.ones(layer.in_features)
            self.kernel = self.kernel_type(layer.weight, ZERO_POINT, weight_limit)
        else:
            self.gain = 1 / _compute_smoothing_factors(layer.weight, stats)
            mean_input = stats.mean * self.gain
            self.kernel = self.kernel_type(layer.weight / self.gain, ZERO_POINT, weight_limit, mean_input)
        bias = layer.bias.detach() if layer.bias is not None else torch.zeros(layer.out_features)
        self.bias = bias + self.kernel.bias_correction

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x * self.gain
        scale = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).clamp_(min=1e-12) / 127
        integers = torch.addcmul(torch.tensor(ZERO_POINT + 0.5), x, 1 / scale, out=x).to(torch.uint8)
        y = self.kernel(integers.contiguous())
        return torch.addcmul(self.bias, y, scale, out=y)


def _max_pool(x: torch.Tensor) -> torch.Tensor:
    x = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
    return torch.maximum(x[..., ::2], x[..., 1::2])


class _QuantizedConvStack(nn.Module):
    """A `ConvStack` whose activations stay in 8 bits throughout, within calibrated ranges."""

    def __init__(self, layers: ConvStack, maxima: list[list[float]], weight_limit: int) -> None:
        super().__init__()
        self.input_scale = max(maxima[0]) * 1.1 / 127
        self.layers: list[Callable[[torch.Tensor], torch.Tensor]] = []
        scale = torch.full((len(maxima[0]),), self.input_scale)
        zero_point = ZERO_POINT
        layer_maxima = iter(maxima[1:])
        for layer in layers:
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                # Each channel's range lies between its maximum and the layer's, and is folded into the weights.
                peak = torch.tensor(next(layer_maxima))
                output_range = (peak.clamp(min=peak.max() / 16) * peak.max()).sqrt().clamp(min=1e-6)
                output_scale = 1.25 * output_range / 255
                weight = layer.weight * scale[:, None, None] / output_scale[:, None, None, None]
                bias = layer.bias / output_scale
                self.layers.append(kernels.Int8Convolution(layer, weight, bias, zero_point, weight_limit))
                scale = output_scale
                zero_point = 0
            elif isinstance(layer, nn.MaxPool2d):
                self.layers.append(_max_pool)
        self.output_scale = scale[:, None, None]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = (x / self.input_scale).add_(ZERO_POINT + 0.5).clamp_(0, 255).to(torch.uint8)
        batch_size = max(1, 300_000 // x[0].numel())  # so that the first layers' activations fit in the CPU cache
        return torch.cat([self._apply_layers(batch) for batch in x.split(batch_size)]) * self.output_scale

    def _apply_layers(self, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        for layer in self.layers:
            x = layer(x)
        return x


def _find_stacks(network: nn.Module) -> dict[str, ConvStack]:
    return {name: module for name, module in network.named_modules() if isinstance(module, ConvStack)}


def _find_large_linears(network: nn.Module) -> dict[str, nn.Linear]:
    linears = {name: module for name, module in network.named_modules() if type(module) is nn.Linear and name}
    return {name: layer for name, layer in linears.items() if layer.weight.numel() >= _MIN_LINEAR_WEIGHTS}


def needs_calibration(network: nn.Module) -> bool:
    return bool(_find_stacks(network))


def should_quantize(network: nn.Module, ranges: Ranges) -> bool:
    """Return whether most of the computation of `network` can run in 8 bits on this CPU."""
    if kernels.get_weight_limit() is None:
        return False
    if stacks := _find_stacks(network):
        return stacks.keys() <= ranges.keys()
    return is_mostly_linear(network)


def is_mostly_linear(network: nn.Module) -> bool:
    """Return whether linear layers do most of the computation of `network`, as in a transformer."""
    if _find_stacks(network):
        return False
    linear_weight_count = sum(module.weight.numel() for module in network.modules() if type(module) is nn.Linear)
    return 2 * linear_weight_count > sum(parameter.numel() for parameter in network.parameters())


def measure_ranges(network: nn.Module, inputs: torch.Tensor) -> Ranges:
    ranges: Ranges = {}
    for name, stack in _find_stacks(network).items():
        x = inputs if inputs.ndim == 4 else inputs[:, None]  # A spectrogram has no channel axis.
        ranges[name] = [x.abs().amax((0, 2, 3)).clamp(min=2.7).tolist()]  # at least a normalized white pixel
        for layer in stack:
            x = layer(x)
            if isinstance(layer, nn.ReLU):
                ranges[name].append([float(f"{peak:.3g}") for peak in x.amax((0, 2, 3)).tolist()])
    return ranges


def _select_float_layers(layers: dict[str, nn.Linear], execution_order: list[str]) -> set[str]:
    """Return the first layers, which are not quantized. Later layers amplify their error to half of the total."""
    budget = _FLOAT_WEIGHT_FRACTION * sum(layers[name].weight.numel() for name in execution_order)
    selected = set()
    for name in execution_order:
        budget -= layers[name].weight.numel()
        if budget < 0:
            break
        selected.add(name)
    return selected


def _collect_input_stats(network: nn.Module, example: torch.Tensor) -> dict[str, InputStats]:
    """Return each linear layer's statistics, in execution order, from one forward pass in float32."""
    stats = {}

    def record_input(name: str, _: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        rows = arguments[0].reshape(-1, arguments[0].shape[-1])
        mean = rows.mean(0)
        stats[name] = InputStats(mean, (rows - mean).abs().amax(0))

    with contextlib.ExitStack() as hooks:
        for name, layer in _find_large_linears(network).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, name)))
        network(example)
    return stats


def quantize_linears(
    network: nn.Module, example: torch.Tensor | None, build: Callable[[nn.Linear, InputStats | None], nn.Module]
) -> dict[str, nn.Linear]:
    """Replace the large linear layers of `network` with the results of `build`. Return those that stay in float32."""
    stats = {} if example is None else _collect_input_stats(network, example)
    linears = _find_large_linears(network)
    float_layers = _select_float_layers(linears, list(stats))
    for name in linears.keys() - float_layers:
        network.set_submodule(name, build(linears[name], stats.get(name)))
    return {name: linears[name] for name in float_layers}


def copy_modules(network: nn.Module) -> nn.Module:
    """Return a copy of `network` that shares its tensors."""
    return copy.deepcopy(network, {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())})


@torch.no_grad()
def quantize_model(network: nn.Module, ranges: Ranges, example: torch.Tensor | None) -> nn.Module:
    """Return a quantized copy of `network`. The input `example` reveals a transformer's outlier channels."""
    weight_limit = kernels.get_weight_limit()
    assert weight_limit is not None
    quantized = copy_modules(network)
    example = None if _find_stacks(network) else example
    float_layers = quantize_linears(quantized, example, partial(QuantizedLinear, weight_limit=weight_limit))
    for name, stack in _find_stacks(quantized).items():
        quantized.set_submodule(name, _QuantizedConvStack(stack, ranges[name], weight_limit))
    for name, module in list(quantized.named_modules()):
        if name in float_layers and kernels.has_bfloat16():
            quantized.set_submodule(name, _Bfloat16Linear(float_layers[name]))
        elif type(module).__name__ in _TANH_GELU_CLASSES:
            # oneDNN has a faster kernel for the exact GELU, which differs by far less than one quantization step.
            quantized.set_submodule(name, nn.GELU())
    return quantized
