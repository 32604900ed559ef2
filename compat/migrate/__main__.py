"""Moves a project onto cudalane's drop-in libraries, by the steps of docs/migrating.md."""

import argparse
import subprocess
import sys
from pathlib import Path

import edits
import releases
from toolchain import Toolchain


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 compat/migrate", description=__doc__)
    parser.add_argument("package", type=Path, help="the folder that compat/package wrote")
    verbs = parser.add_subparsers(dest="verb", required=True)
    edit = verbs.add_parser("edit", help="edit a project's sources in place")
    edit.add_argument("project", choices=edits.PROJECTS)
    edit.add_argument("folder", type=Path)
    link = verbs.add_parser(
        "link",
        help="migrate releases from crates.io, and link a program on each",
        epilog="It needs cargo, nvcc and CMake. RUSTC names another Rust compiler. zkSync needs "
        "Rust 1.87, and in BELLMAN_CUDA_DIR a bellman-cuda that is edited and built.",
    )
    link.add_argument("out", type=Path, help="the programs go in its bin/")
    link.add_argument("releases", nargs="*", help=f"by default all: {', '.join(releases.ALL)}")
    link.add_argument("--arch", default="native", help="such as sm_90, where there is no GPU")
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    package = arguments.package.resolve()
    if not (package / "include").is_dir():
        raise edits.Failure(f"{package} has no libraries; run `compat/package {package}`")
    if arguments.verb == "edit":
        edits.PROJECTS[arguments.project](arguments.folder, package)
        return
    for name in arguments.releases:
        if name not in releases.ALL:
            raise edits.Failure(f"`{name}` is not one of {', '.join(releases.ALL)}")
    for name in arguments.releases or releases.ALL:
        tools = Toolchain(package, arguments.out.resolve(), name, arguments.arch)
        print(f"{name}: {releases.ALL[name](tools)}; linked {tools.program}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (edits.Failure, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"migrate: {error}")
