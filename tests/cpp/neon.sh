#!/bin/sh
# Runs the C++ tests of the NEON kernels on an x86-64 machine, under emulation. On Debian it needs
# the packages g++-aarch64-linux-gnu and qemu-user.
set -eu
cd "$(dirname "$0")/../.."
cmake -S . -B build/neon -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
for op in attention sinkhorn assignment linear pooled pooled_passes orders summary scores; do
    cmake --build build/neon --parallel 2 --target "test_$op"
    qemu-aarch64 -L /usr/aarch64-linux-gnu "build/neon/test_$op"
done
