#!/bin/sh
# Builds the peer into bin/, once for each field and curve. Needs nvcc, on PATH or under
# CUDA_HOME. usage: build.sh [ARCHITECTURE], by default that of this machine's GPU.
set -eu
cd "$(dirname "$0")"
nvcc=$(PATH="${CUDA_HOME:-/usr/local/cuda}/bin:$PATH" command -v nvcc) || {
    echo "nvcc is not on PATH or under CUDA_HOME" >&2
    exit 1
}
[ -d sources ] || sh fetch.sh

mkdir -p bin
builds=
for pair in bn254:BN254 bls12-381:BLS12_381 goldilocks:GOLDILOCKS babybear:BABY_BEAR; do
    "$nvcc" -O2 -std=c++17 -arch="${1:-native}" -w -Xlinker -s -L"$(dirname "$nvcc")/../lib" \
        -DFEATURE_"${pair#*:}" -DBABY_BEAR_CANONICAL -Isources/sppark -Isources/blst \
        peer.cu sources/sppark/util/all_gpus.cpp -o "bin/${pair%:*}" &
    builds="$builds $!"
done
# blst's assembly for this processor. On x86-64, it is the faster kind, which needs ADX.
if [ "$(uname -m)" = x86_64 ]; then suffix=x86_64.s adx=-D__ADX__; else suffix=armv8.S adx=; fi
cc -r -nostdlib -x assembler-with-cpp sources/blst/*-"$suffix" -o bin/blst.o
for pair in bn254:BN254 bls12-381:BLS12_381; do
    "$nvcc" -O2 -std=c++17 -arch="${1:-native}" -w -Xlinker -s -L"$(dirname "$nvcc")/../lib" \
        -DFEATURE_"${pair#*:}" ${adx:+"$adx"} -Isources/sppark -Isources/blst \
        msm.cu sources/sppark/util/all_gpus.cpp bin/blst.o -o "bin/msm-${pair%:*}" &
    builds="$builds $!"
done
for build in $builds; do
    wait "$build"
done
