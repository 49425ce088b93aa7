"""oneDNN's 8-bit kernels, and detection of what this CPU supports."""

import functools
import os
import platform

import torch
from torch import nn

from pipeline import torch_private

# The values of ONEDNN_MAX_CPU_ISA that disable bfloat16 instructions.
_WITHOUT_BFLOAT16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")


def quantize_weight(weight: torch.Tensor, limit: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return integers in [-limit, limit], and each output channel's scale and zero point."""
    scale = weight.flatten(1).abs().amax(1).clamp(min=1e-12) / limit
    integers = (weight / scale.view(-1, *[1] * (weight.ndim - 1))).round_().to(torch.int8)
    return integers.contiguous(), scale, torch.zeros(len(scale), dtype=torch.long)


class Int8Linear:
    """A linear layer from uint8 to float32. `bias_correction` is the weights' rounding error for `mean_input`."""

    def __init__(
        self, weight: torch.Tensor, zero_point: int, limit: int, mean_input: torch.Tensor | None = None
    ) -> None:
        integers, scale, zeros = quantize_weight(weight, limit)
        self.bias_correction = (
            0.0 if mean_input is None else weight @ mean_input - integers.float() @ mean_input * scale
        )
        self._store_operands(integers, scale, zeros, zero_point)

    def _store_operands(
        self, integers: torch.Tensor, scale: torch.Tensor, zeros: torch.Tensor, zero_point: int
    ) -> None:
        self._operands = torch_private.pack_int8_linear(integers, scale, zeros, zero_point)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch_private.int8_linear(x, self._operands)


class Int8Convolution:
    """A convolution with the geometry of `layer`, followed by a ReLU, from uint8 to uint8."""

    def __init__(self, layer: nn.Conv2d, weight: torch.Tensor, bias: torch.Tensor, zero_point: int, limit: int) -> None:
        integers, scale, zeros = quantize_weight(weight, limit)
        geometry = (layer.stride, layer.padding, layer.dilation, 1)
        self._operands = torch_private.pack_int8_convolution(integers, scale, zeros, zero_point, bias, geometry)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch_private.int8_convolution(x, self._operands)


def _is_overflow_free(limit: int) -> bool:
    """Return whether both kernels multiply the maximum inputs by weights of size `limit` correctly."""
    width = 64
    image = torch.full((1, width, 8, 8), 255, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    # Each kernel computes 0.4 times the mean of its inputs, so the expected output is 102.
    linear = Int8Linear(torch.full((width, width), 0.4 / width), 0, limit)
    layer = nn.Conv2d(width, width, 3, device="meta")
    weight = torch.full(layer.weight.shape, 0.4 / (9 * width))
    convolution = Int8Convolution(layer, weight, torch.zeros(width), 0, limit)
    outputs = (linear(torch.full((width, width), 255, dtype=torch.uint8)), convolution(image))
    return all((output.float() - 102).abs().max() <= 1 for output in outputs)


@functools.cache
def get_weight_limit() -> int | None:
    """Return the maximum magnitude of a quantized weight, or None if the 8-bit kernels do not work in this process.

    Without VNNI, pairs of products are summed in 16 bits, which overflows with 8-bit weights but not with 7-bit ones.
    The kernels are tested, because the CPU's flags do not show which instructions the libraries may use.
    """
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return None
    try:
        return next(filter(_is_overflow_free, (127, 63)), None)
    except RuntimeError, AttributeError:  # This PyTorch release has different private operators.
        return None


def has_bfloat16() -> bool:
    """Return whether the CPU runs bfloat16 natively. Emulation is slower than float32."""
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    if max_isa.upper() in _WITHOUT_BFLOAT16 or not torch.backends.mkldnn.is_available():
        return False
    return torch_private.cpu_has_bfloat16()
