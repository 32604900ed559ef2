#!/bin/sh
# Builds the benchmarks in bin/, with SP1's and tfhe-rs's originals as shared libraries. Needs nvcc.
# usage: build.sh [ARCHITECTURE], by default that of this machine's GPU.
set -eu
cd "$(dirname "$0")"
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
[ -d sources ] || sh fetch.sh
mkdir -p bin
toolkit=$(dirname "$(command -v nvcc)")/..
# The program and both libraries share one CUDA runtime, and so know the same kernels.
flags="-O3 -std=c++20 --expt-relaxed-constexpr -arch=${1:-native} -w -cudart shared -Xlinker -s,-rpath,$toolkit/lib64"
shared="$flags -shared -Xcompiler -fPIC"

(cd sources/sp1 && nvcc $shared -default-stream=per-thread -DSPPARK -DFEATURE_KOALA_BEAR -Iinclude \
    -Isppark lib/runtime/*.cu lib/ntt/sppark.cu sppark/util/all_gpus.cpp -o ../../bin/sp1.so) &
sp1=$!
nvcc $shared -Isources/tfhe/cuda/include sources/tfhe/cuda/src/device.cu -o bin/tfhe.so
for name in tfhe sp1 zksync; do
    nvcc $flags -I"../../compat/$name/include" -I../../compat/tests "$name.cu" -o "bin/$name" -ldl
done
wait $sp1
