#!/bin/sh
# Puts the headers of sppark, and what it needs of blst, in sources/. Needs cargo and crates.io.
set -eu
cd "$(dirname "$0")"
crates=$(mktemp -d)
trap 'rm -rf "$crates"' EXIT
cargo vendor --quiet --locked "$crates" >/dev/null
rm -rf sources
mkdir -p sources/blst
cp -R "$crates/sppark/sppark" sources/
cp "$crates"/blst/blst/src/*.h "$crates"/blst/blst/src/*.hpp sources/blst/
# sppark finishes a sum on the host, in blst's field arithmetic.
cp "$crates"/blst/blst/build/elf/add_mod_[0-9][0-9][0-9]-* "$crates"/blst/blst/build/elf/mul[x_]*mont* sources/blst/
