"""Fetches crates, and builds one release's program in a folder of its own."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from edits import Failure

PROGRAMS = Path(__file__).parent.resolve() / "programs"
CHECKSUMS = {
    "ghostflow-cuda-1.0.0": "e1c4e9a6adf50eb1508587a90fc3428d9e8b625bc1561b0b893c528ab24b3d48",
    "sp1-gpu-sys-6.2.2": "17b37d02195da5fd8e2b4e1743d3e61b3d70c99a3a916f7883a6780e7086aa3b",
    "sp1-gpu-sys-6.10.0": "2ba65e95f56cc18b29902346e83e3a1d7e36cce6228e1503a8b35070c1280a64",
    "tfhe-cuda-backend-0.11.0": "7fcea29526dc65bee515c160a54665a595fa56ec36846b003d941d196165ec29",
    "tfhe-cuda-backend-0.16.0": "1ecc90bab457e0eadf839b12dbc28df0970de7518a3e00ab5bb5c446ae15fdf4",
    "tfhe-cuda-common-0.1.1": "68c6533291b468480d672b9405980d48ef60b11568a38b0895d0851097cb3b81",
    "zksync-gpu-ffi-0.156.2": "e023d7ab18aec023ac65952a646028f6af07379792e40e96f8dd434e3ad1b008",
}


def run(*command: str | Path, folder: Path | None = None, **variables: str) -> str:
    environment = os.environ | variables
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    done.check_returncode()
    return done.stdout


def defined(*files: Path, weak: bool = False) -> set[str]:
    """The symbols that these objects or archives define, with their `weak` functions or not."""
    listed = run("nm", "--defined-only", "--extern-only", *files)
    return set(re.findall(rf"(?m)^\w+ [TDBRV{'W' if weak else ''}] (\S+)$", listed))


def declared(*files: Path) -> set[str]:
    """The functions and constants that these Rust files take from C."""
    text = "".join(file.read_text() for file in files)
    item = r'link_name = "(\w+)"\]\s*fn|pub fn (\w+)\([^{;]*;|pub static (\w+):'
    return {"".join(groups) for groups in re.findall(item, text)}


class Toolchain:
    def __init__(self, package: Path, out: Path, name: str, architecture: str) -> None:
        nvcc = shutil.which("nvcc")
        if nvcc is None:
            raise Failure("nvcc is not on PATH")
        self.toolkit = Path(nvcc).parents[1]
        self.package, self.architecture = package, architecture
        self.folder, self.program = out / "work" / name, out / "bin" / name
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.program.parent.mkdir(exist_ok=True)

    def fetch(self, crate: str, version: str) -> Path:
        run("cargo", "info", "--quiet", f"{crate}@{version}", folder=self.folder)
        home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
        release = f"{crate}-{version}"
        for archive in home.glob(f"registry/cache/*/{release}.crate"):
            if hashlib.sha256(archive.read_bytes()).hexdigest() == CHECKSUMS[release]:
                run("tar", "-xzf", archive, "-C", self.folder)
                return self.folder / release
        raise Failure(f"cargo's cache has no {release} with the expected checksum")

    def exports(self, library: str) -> set[str]:
        return defined(self.package / f"lib/libcudalane_{library}.a", weak=True)

    def compile(self, sources: Iterable[Path], *flags: str) -> list[Path]:
        objects = []
        for source in sources:
            objects.append(self.folder / f"{source.stem}.o")
            common = [f"-arch={self.architecture}", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC"]
            run("nvcc", "-w", "-c", *common, *flags, source, "-o", objects[-1])
        return objects

    def rustc(self, source: Path, *flags: str | Path, **variables: str) -> None:
        searched = [f"-L{self.folder}", f"-Lnative={self.toolkit}/lib64"]
        compiler = os.environ.get("RUSTC", "rustc")
        run(compiler, "--edition=2021", "-O", *searched, *flags, source, folder=None, **variables)

    def crate(
        self, name: str, source: Path, objects: list[Path], *flags: str, **variables: str
    ) -> str:
        """Builds a -sys crate around these objects, and returns the flag that depends on it."""
        run("ar", "crs", self.folder / f"lib{name}.a", *objects)
        native = [f"-lstatic={name}", "-lcudart", "-lstdc++", "-lgomp"]
        kind = ["--crate-type=rlib", f"--crate-name={name}", "--cap-lints=allow"]
        self.rustc(source, *kind, *native, *flags, f"--out-dir={self.folder}", **variables)
        return f"--extern={name}={self.folder}/lib{name}.rlib"

    def link(self, program: str, *flags: str) -> None:
        self.rustc(PROGRAMS / program, *flags, "-Cstrip=symbols", "-o", self.program)


def linked_by(crate: Path) -> list[str]:
    """The flags for cudalane that the edited build script gives rustc."""
    script = (crate / "build.rs").read_text()
    search, library = re.findall(r'link-search=(.*)"\);\n.*link-lib=(static=cudalane_\w+)', script)[
        0
    ]
    return [f"-L{search}", f"-l{library}"]
