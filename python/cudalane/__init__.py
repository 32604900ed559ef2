"""Matrix products, attention, convolution and number-theoretic transforms on DLPack arrays.

Each function runs where its arrays are, on the CPU or on a CUDA GPU, and returns their kind of
array. A wrong type is a `TypeError`, and a wrong shape, device or option is a `ValueError`.
`cudalane.torch.enable()` sends an unmodified PyTorch model to the same kernels.
"""

from ._functions import attention, conv2d, matmul, ntt

__all__ = ["attention", "conv2d", "matmul", "ntt"]


def __getattr__(name: str) -> object:
    """Import `cudalane.torch` on first use, since it needs PyTorch."""
    if name == "torch":
        import importlib

        return importlib.import_module(".torch", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
