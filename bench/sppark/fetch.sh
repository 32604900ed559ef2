#!/bin/sh
# Puts the headers of sppark and of blst, which it includes, in sources/. Needs cargo and crates.io.
set -eu
cd "$(dirname "$0")"
crates=$(mktemp -d)
trap 'rm -rf "$crates"' EXIT
cargo vendor --quiet --locked "$crates" >/dev/null
rm -rf sources
mkdir -p sources/blst
cp -R "$crates/sppark/sppark" sources/
cp "$crates"/blst/blst/src/*.h "$crates"/blst/blst/src/*.hpp sources/blst/
