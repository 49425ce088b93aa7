"""A fake CUDA device. Its tensors are stored on the CPU, but report "cuda" and raise the errors that CUDA would."""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
_SCALAR_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
_DATA_DEPENDENT_SHAPES = {"nonzero", "unique", "bincount", "masked_select", "linalg_cholesky"}
_CROSS_DEVICE_OPERATIONS = {"copy_", "_has_compatible_shallow_copy_type"}


def _get_storage(tensor):
    return tensor if tensor.is_sparse else tensor.untyped_storage()


def is_on_fake_device(tensor):
    return getattr(_get_storage(tensor), "is_fake_cuda", False)


def _tag_as_cuda(result):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            _get_storage(tensor).is_fake_cuda = True
    return result


def _get_device_type(value):
    if isinstance(value, torch.Tensor):
        return "cuda" if is_on_fake_device(value) else "cpu"
    return torch.device(value).type if isinstance(value, str | torch.device) else None


class FakeCuda(TorchFunctionMode):
    """`counts` holds `uploads`, their `bytes`, and `waits`, the number of host-device synchronizations."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.pinned_addresses = set()
        self.float32_precisions = set()  # the settings under which convolutions ran

    def _access_attribute(self, func, args):
        name = func.__self__.__name__
        tensor = args[0]
        cuda_attributes = {"device": CUDA, "is_cuda": True, "is_cpu": False}
        if func.__name__ == "__set__" or not is_on_fake_device(tensor):
            return func(*args)
        return cuda_attributes[name] if name in cuda_attributes else _tag_as_cuda(func(*args))

    def _move_tensor(self, tensor, args, kwargs):
        target = next(filter(None, map(_get_device_type, [*args, kwargs.get("device")])), _get_device_type(tensor))
        dtype = next((value for value in [*args, kwargs.get("dtype")] if isinstance(value, torch.dtype)), tensor.dtype)
        changes_device = target != _get_device_type(tensor)
        if changes_device and target == "cuda":
            self.counts.update(uploads=1, bytes=tensor.nbytes)
            self.counts["waits"] += not (kwargs.get("non_blocking") and tensor.data_ptr() in self.pinned_addresses)
        self.counts["waits"] += changes_device and target == "cpu"
        moved = tensor.to(dtype, copy=changes_device, memory_format=kwargs.get("memory_format", torch.preserve_format))
        return _tag_as_cuda(moved) if target == "cuda" else moved

    def _check_operation(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        cpu_tensors = [tensor for tensor in tensors if not is_on_fake_device(tensor) and tensor.ndim]
        if name in ("__getitem__", "__setitem__") and is_on_fake_device(args[0]):
            indices = [value for value in tree_leaves(args[1]) if isinstance(value, torch.Tensor)]
            self.counts["waits"] += any(not is_on_fake_device(value) or value.dtype == torch.bool for value in indices)
            cpu_tensors = [tensor for tensor in cpu_tensors if not any(tensor is value for value in indices)]
        if cpu_tensors and name not in _CROSS_DEVICE_OPERATIONS:
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}, but found cuda:0 and cpu")
        self.counts["waits"] += name in _SCALAR_READS | _DATA_DEPENDENT_SHAPES
        if name.startswith("conv"):
            self.float32_precisions.add(torch.backends.cudnn.conv.fp32_precision)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        kwargs = dict(kwargs or {})
        if name in ("__get__", "__set__"):
            return self._access_attribute(func, args)
        if name in ("to", "cpu"):
            return self._move_tensor(args[0], args[1:] if name == "to" else ["cpu"], kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        is_on_device = any(map(is_on_fake_device, tensors))
        if is_on_device:
            self._check_operation(name, args, tensors)
        if _get_device_type(kwargs.get("device")) == "cuda":
            is_on_device = True
            kwargs["device"] = "cpu"
        pinned = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs)
        if pinned:
            self.pinned_addresses.add(result.data_ptr())
        return (
            _tag_as_cuda(result)
            if is_on_device and (name not in _CROSS_DEVICE_OPERATIONS or is_on_fake_device(args[0]))
            else result
        )


@contextlib.contextmanager
def use_fake_cuda():
    streams = {name: mock.MagicMock() for name in ("Stream", "stream", "current_stream")}
    with (
        mock.patch.multiple(torch.cuda, **streams),
        mock.patch.object(torch.Tensor, "record_stream"),
        FakeCuda() as gpu,
    ):
        yield gpu
