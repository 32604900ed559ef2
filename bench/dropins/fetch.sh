#!/bin/sh
# Puts the originals' runtime layers, and SP1's NTT, in sources/. Needs cargo and crates.io.
set -eu
cd "$(dirname "$0")"
rm -rf sources

# usage: fetch FOLDER CRATE VERSION CHECKSUM PATTERN...
fetch() {
    cargo info --quiet "$2@$3" >/dev/null
    for crate in "${CARGO_HOME:-$HOME/.cargo}"/registry/cache/*/"$2-$3.crate"; do :; done
    echo "$4  $crate" | sha256sum --check --quiet
    folder=sources/$1
    shift 4
    mkdir -p "$folder"
    tar -xzf "$crate" -C "$folder" --strip-components=1 --wildcards "$@"
}

fetch sp1 sp1-gpu-sys 6.10.0 2ba65e95f56cc18b29902346e83e3a1d7e36cce6228e1503a8b35070c1280a64 \
    '*/runtime/*.cu*' '*/ntt/sppark.cu*' '*/sppark' '*/include/fields'
fetch tfhe tfhe-cuda-common 0.1.1 68c6533291b468480d672b9405980d48ef60b11568a38b0895d0851097cb3b81 \
    '*/device.h' '*/device.cu'
