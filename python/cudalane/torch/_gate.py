"""Builds and loads `gate.cpp`, which keeps calls that are plainly PyTorch's out of Python."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("gate.cpp")


def _build(target: Path) -> None:
    root = Path(torch.__file__).parent
    command = [os.environ.get("CXX", "c++"), "-std=c++2a", "-O1", "-shared", "-fPIC", "-w"]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", str(SOURCE)]
    command += [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    # Other processes may be building it too, and none may load half a file.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        built = Path(folder, target.name)
        subprocess.run([*command, "-o", built], check=True, capture_output=True)
        built.replace(target)


def _cache() -> Path | None:
    """Return the kernel cache's folder, unless it is another user's or cannot be written."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("CUDALANE_CACHE") or Path(base, "cudalane"))
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    is_usable = os.access(folder, os.W_OK) and folder.stat().st_uid in (0, os.geteuid())
    return folder if is_usable else None


@functools.cache
def library() -> ctypes.PyDLL | None:
    """Return the gates' functions, or warn and return None if they cannot be built."""
    build = f"{torch.__version__} {torch.version.git_version} {os.uname().machine}"
    name = hashlib.sha256(build.encode() + SOURCE.read_bytes()).hexdigest()[:16]
    try:
        with tempfile.TemporaryDirectory() as passing:
            target = Path(_cache() or passing, f"torch-gate-{name}.so")
            if not target.exists():
                _build(target)
            gates = ctypes.PyDLL(str(target))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.stderr.decode(errors="replace")[-500:] if hasattr(error, "stderr") else error
        warnings.warn(
            "cudalane.torch could not build its C++ gate, so small calls will each take some tens "
            f"of microseconds longer: {cause}",
            stacklevel=1,
        )
        return None
    gates.new_gate.restype, gates.take_count.restype = ctypes.c_void_p, ctypes.c_int64
    return gates
