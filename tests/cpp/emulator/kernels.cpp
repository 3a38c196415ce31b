// The CUDA kernels as plain C++, for building their Python module on the emulator.
#include "assignment/cuda/kernels.cu"
#include "sinkhorn/cuda/kernels.cu"
