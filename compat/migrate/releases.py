"""Migrates each release, links a program on it, and says how much of it the library covers.

tfhe-rs's and SP1's whole builds are long. So their programs have each edited file, the crates' own
declarations and one of their own kernels, and the symbols show that the rest would link too.
"""

import json
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import edits
from edits import Failure
from toolchain import PROGRAMS, Toolchain, declared, defined, linked_by, run


def check_swap(before: set[str], after: set[str], ours: set[str]) -> int:
    """Checks that the library has each symbol that an edit took away, and counts them."""
    if missing := before - after - ours:
        raise Failure(f"the library lacks {', '.join(sorted(missing))}")
    if twice := after & ours:
        raise Failure(f"both sides define {', '.join(sorted(twice))}")
    return len(before & ours)


def coverage(wanted: set[str], ours: set[str]) -> str:
    return f"{len(wanted & ours)} of the {len(wanted)} symbols that its Rust declares"


def tfhe(version: str, tools: Toolchain) -> str:
    backend = tools.fetch("tfhe-cuda-backend", version)
    is_old = version == "0.11.0"
    layer = backend if is_old else tools.fetch("tfhe-cuda-common", "0.1.1")
    edited = [layer / "cuda/src/device.cu"]
    edited += [backend / "cuda/src/utils/helper_multi_gpu.cu"] if is_old else []
    folders = [layer / "cuda/include", backend / "cuda/include", backend / "cuda/src"]
    flags = ["-std=c++17", "-DCUDA_ARCH=700", "-Xcompiler=-fopenmp", *(f"-I{x}" for x in folders)]

    before = defined(*tools.compile(edited, *flags))
    (edits.tfhe_backend if is_old else edits.tfhe_common)(layer, tools.package)
    kept, ours = tools.compile(edited, *flags), tools.exports("tfhe")
    replaced = check_swap(before, defined(*kept), ours)

    users = ["linearalgebra/multiplication.cu", "integer/radix_ciphertext.cu"]
    objects = tools.compile([backend / "cuda/src" / user for user in users], *flags)
    if is_old:
        objects, needs = objects + kept, linked_by(layer)
    else:
        needs = [tools.crate("tfhe_cuda_common", layer / "src/lib.rs", kept, *linked_by(layer))]
    crate = tools.crate("tfhe_cuda_backend", backend / "src/lib.rs", objects, *needs)
    tools.link("tfhe.rs", crate, "--check-cfg=cfg(old)", *["--cfg=old"] * is_old)
    return f"{coverage(declared(layer / 'src/cuda_bind.rs'), ours)}, and {replaced} in all"


def sp1(version: str, tools: Toolchain) -> str:
    crate = tools.fetch("sp1-gpu-sys", version)
    edits.sp1(crate, tools.package)
    wanted, ours = declared(crate / "src/runtime.rs", crate / "src/dft.rs"), tools.exports("sp1")
    check_swap(wanted, set(), ours)

    # Its own build compiles one module, which shows that the edit left that whole.
    build, architecture = tools.folder / "build", tools.architecture.removeprefix("sm_")
    run("cmake", "-S", crate, "-B", build, f"-DCUDA_ARCHS={architecture}", "-DCMAKE_CUDA_FLAGS=-w")
    run("cmake", "--build", build, "--target", "transpose_objs")
    objects, linked = list(build.glob("lib/transpose/**/*.o")), tools.folder / "device_link.o"
    run("nvcc", f"-arch={tools.architecture}", "-dlink", "-Xcompiler=-fPIC", *objects, "-o", linked)
    root, variables = PROGRAMS / "sp1_gpu_sys.rs", {"SOURCES": str(crate / "src")}
    built = tools.crate("sp1_gpu_sys", root, [*objects, linked], *linked_by(crate), **variables)
    tools.link("sp1.rs", built)
    return coverage(wanted, ours)


def zksync(tools: Toolchain) -> str:
    checkout = Path(os.environ.get("BELLMAN_CUDA_DIR", "/missing"))
    archive = checkout / "build/src/libbellman-cuda.a"
    if not archive.exists():
        raise Failure("BELLMAN_CUDA_DIR has to name a bellman-cuda that is edited and built")
    crate = tools.fetch("zksync-gpu-ffi", "0.156.2")
    edits.zksync(crate, tools.package)
    wanted, ours = declared(crate / "src/bindings.rs"), tools.exports("zksync")
    check_swap(wanted, defined(archive), ours)

    # As an example of the crate, the program is built from the crate's own lock file.
    with open(crate / "Cargo.toml", "a") as manifest:
        path = json.dumps(str(PROGRAMS / "zksync.rs"))
        manifest.write(f'\n[workspace]\n\n[[example]]\nname = "zksync"\npath = {path}\n')
    # The crate uses a nightly feature.
    variables = {"RUSTC_BOOTSTRAP": "1", "RUSTFLAGS": "--cap-lints=allow -Cstrip=symbols"}
    variables |= {"CUDA_PATH": str(tools.toolkit), "CARGO_TARGET_DIR": str(crate / "target")}
    run("cargo", "build", "--quiet", "--locked", "--example=zksync", folder=crate, **variables)
    shutil.copy(crate / "target/debug/examples/zksync", tools.program)
    return coverage(wanted, ours)


def ghostflow(tools: Toolchain) -> str:
    crate = tools.fetch("ghostflow-cuda", "1.0.0")
    edited = [crate / "src/optimized_kernels.cu"]
    before = defined(*tools.compile(edited))
    edits.ghostflow(crate, tools.package)
    kept, ours = tools.compile(edited), tools.exports("ghostflow")
    check_swap(before, defined(*kept), ours)
    flags = ['--cfg=feature="cuda"', *linked_by(crate)]
    tools.link("ghostflow.rs", tools.crate("ghostflow_ffi", crate / "src/ffi.rs", kept, *flags))
    return coverage(declared(crate / "src/ffi.rs"), ours)


ALL: dict[str, Callable[[Toolchain], str]] = {
    "tfhe-0.11": partial(tfhe, "0.11.0"),
    "tfhe-0.16": partial(tfhe, "0.16.0"),
    "sp1-6.2": partial(sp1, "6.2.2"),
    "sp1-6.10": partial(sp1, "6.10.0"),
    "ghostflow": ghostflow,
    "zksync": zksync,
}
