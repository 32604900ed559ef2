#!/bin/sh
# Puts SP1's Merkle kernels and their headers in sources/. Needs cargo and crates.io.
set -eu
cd "$(dirname "$0")"
version=6.10.0
checksum=2ba65e95f56cc18b29902346e83e3a1d7e36cce6228e1503a8b35070c1280a64
# This downloads the one crate. Vendoring it would fetch the whole of SP1.
cargo info --quiet "sp1-gpu-sys@$version" >/dev/null
for crate in "${CARGO_HOME:-$HOME/.cargo}"/registry/cache/*/"sp1-gpu-sys-$version.crate"; do :; done
echo "$checksum  $crate" | sha256sum --check --quiet
rm -rf sources
mkdir sources
tar -xzf "$crate" -C sources --strip-components=1 --wildcards \
    '*/lib/merkle_tree/*.cu' '*/include/fields' '*/include/poseidon2'
