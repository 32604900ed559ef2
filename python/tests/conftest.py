"""Each kind of array that the machine has. `CUDALANE_REQUIRE=gpu` makes a missing one a failure."""

import importlib
import os
from collections import namedtuple

import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_ENABLE_X64", "true")

Kind = namedtuple("Kind", "name put get")


def library(name, has_device=lambda module: True):
    absent = pytest.fail if "gpu" in os.environ.get("CUDALANE_REQUIRE", "") else pytest.skip
    try:
        module = importlib.import_module(name)
    except ImportError:
        absent(f"{name} is not installed")
    if not has_device(module):
        absent(f"{name} has no GPU")
    return module


@pytest.fixture
def torch():
    return library("torch", lambda torch: torch.cuda.is_available())


@pytest.fixture
def cupy():
    return library("cupy", lambda cupy: cupy.is_available())


@pytest.fixture
def jax():
    return library("jax", lambda jax: jax.default_backend() == "gpu")


@pytest.fixture(params=["numpy", "torch-cpu", "jax-cpu", "torch", "cupy", "jax"])
def kind(request):
    name = request.param
    if name == "numpy":
        return Kind(name, np.array, lambda x: x)
    module = library(name[:-4]) if name.endswith("-cpu") else request.getfixturevalue(name)
    if name.startswith("torch"):
        device = "cuda" if name == "torch" else "cpu"
        return Kind(name, lambda x: module.tensor(x, device=device), lambda x: x.cpu().numpy())
    if name.startswith("jax"):
        device = module.devices("gpu" if name == "jax" else "cpu")[0]
        return Kind(name, lambda x: module.device_put(x, device), np.asarray)
    return Kind(name, module.asarray, module.asnumpy)
