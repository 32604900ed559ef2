"""PyTorch as a `Library`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.dlpack import to_dlpack

from ._libraries import Library, Order


class PyTorch(Library):
    """PyTorch's tensors, on its current stream and with its caching allocator."""

    def export(self, array: Tensor, name: str) -> object:
        return to_dlpack(array)

    def empty(self, like: Tensor, shape: Sequence[int], order: Order) -> Tensor:
        if order is None:
            return like.new_empty(shape)
        return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)

    def stream(self) -> int:
        # `torch.cuda.current_stream` takes longer than a launch.
        handle: int = torch._C._cuda_getCurrentRawStream(self.gpu)
        return handle

    def workspace(self, size: int) -> tuple[int, object]:
        memory = torch.empty(size, dtype=torch.uint8, device=self.gpu)
        return memory.data_ptr(), memory


@functools.cache
def _library(index: int) -> PyTorch:
    return PyTorch(torch, None if index < 0 else index)


def library_of(tensor: Tensor) -> PyTorch:
    """Return the library for a tensor on the CPU or on a GPU."""
    return _library(tensor.get_device())


def adopt_tensor(name: str, tensor: Tensor) -> tuple[Library, Tensor]:
    """Check a tensor that a user passed to one of the array functions."""
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} is on {tensor.device}, which is neither the CPU nor a CUDA GPU")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} is a sparse, nested or quantized tensor")
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor):
        raise TypeError(f"{name} has no memory of its own, as under vmap or in a fake tensor")
    if torch.jit.is_tracing() or get_proxy_mode():
        raise TypeError(f"{name} is being traced, and a trace would leave this function out")
    has_tangent = unpack_dual(tensor).tangent is not None
    if has_tangent or (tensor.requires_grad and torch.is_grad_enabled()):
        raise ValueError(
            f"{name} requires a gradient, which this function would lose; "
            "detach it, or call PyTorch's own function under cudalane.torch.enable()"
        )
    return library_of(tensor), tensor.detach().resolve_neg()
