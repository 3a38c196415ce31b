// The CUDA kernels as plain C++, for building their Python module on the emulator.
#include "cuda/kernels.cu"
