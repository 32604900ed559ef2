#!/bin/sh
# Builds the peer as bin/merkle. Needs nvcc, on PATH or under CUDA_HOME.
# usage: build.sh [ARCHITECTURE], by default that of this machine's GPU.
set -eu
cd "$(dirname "$0")"
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
[ -d sources ] || sh fetch.sh
mkdir -p bin
nvcc -O3 -std=c++20 --expt-relaxed-constexpr -arch="${1:-native}" -w -Xlinker -s \
    -L"$(dirname "$(command -v nvcc)")/../lib" -Isources/include -Isources/lib peer.cu -o bin/merkle
