"""The edits that each project needs. Each takes its folder, and that of the packaged libraries."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path


class Failure(Exception):
    """What went wrong, for the user."""


def replace(path: Path, pattern: str, new: str) -> None:
    text, count = re.subn(pattern, lambda found: new.replace("{}", found[0]), path.read_text())
    if count == 0:
        raise Failure(f"{path} has nothing like `{pattern}`: it is edited already, or too new")
    path.write_text(text)


def delete_definitions(path: Path, package: Path, library: str) -> None:
    """Deletes each function that the library's headers declare."""
    headers = "".join(one.read_text() for one in package.glob(f"include/cudalane_{library}.*"))
    if not headers:
        raise Failure(f"{package} lacks the library `{library}`")
    names = "|".join(re.findall(r"(?m)^[a-z][\w *]*\b(\w+)\(", headers))
    # It takes the comment above along.
    start = re.compile(rf"(?m)^(//.*\n)*\w[\w *]*[ *\n]({names})\([^;{{]*\)\s*\{{")
    before = text = path.read_text()
    while found := start.search(text):
        depth, end = 1, found.end()
        while depth > 0:
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            end += 1
        text = text[: found.start()] + text[end:].lstrip(";\n")
    if text == before:
        raise Failure(f"{path} defines none of the functions: it is edited already, or too new")
    path.write_text(text)


def link(crate: Path, package: Path, library: str) -> None:
    lines = [f"rustc-link-search=native={package}/lib", f"rustc-link-lib=static=cudalane_{library}"]
    added = "".join(f"    println!({json.dumps('cargo:' + line)});\n" for line in lines)
    replace(crate / "build.rs", r"fn main\(\) \{\n", "{}" + added)


def tfhe_common(crate: Path, package: Path) -> None:
    delete_definitions(crate / "cuda/src/device.cu", package, "tfhe")
    link(crate, package, "tfhe")


def tfhe_backend(crate: Path, package: Path) -> None:
    if not (crate / "cuda/src/device.cu").exists():
        raise Failure(f"{crate} has no device.cu; from 0.16, edit tfhe-cuda-common instead")
    tfhe_common(crate, package)
    delete_definitions(crate / "cuda/src/utils/helper_multi_gpu.cu", package, "tfhe")
    header = crate / "cuda/include/device.h"
    replace(header, r"void cuda_drop_with_size_tracking_async\(", 'extern "C++" {}')


def sp1(crate: Path, package: Path) -> None:
    for folder in ["runtime", "ntt"]:
        replace(crate / "CMakeLists.txt", rf"add_subdirectory\(lib/{folder}\)\n", "")
        replace(crate / "CMakeLists.txt", rf" *\$<TARGET_OBJECTS:{folder}_objs>\n", "")
        shutil.rmtree(crate / "lib" / folder)
    link(crate, package, "sp1")


def bellman_cuda(checkout: Path, package: Path) -> None:
    delete_definitions(checkout / "src/bellman-cuda.cu", package, "zksync")


def zksync(crate: Path, package: Path) -> None:
    link(crate, package, "zksync")


def ghostflow(crate: Path, package: Path) -> None:
    delete_definitions(crate / "src/optimized_kernels.cu", package, "ghostflow")
    link(crate, package, "ghostflow")


PROJECTS: dict[str, Callable[[Path, Path], None]] = {
    "tfhe-cuda-backend": tfhe_backend,
    "tfhe-cuda-common": tfhe_common,
    "sp1-gpu-sys": sp1,
    "bellman-cuda": bellman_cuda,
    "zksync-gpu-ffi": zksync,
    "ghostflow-cuda": ghostflow,
}
