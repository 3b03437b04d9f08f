// The CUDA kernels, as host code. A grid of three blocks makes every kernel go round its loop.

#define OS_MAX_BLOCKS 3
#include "cuda/kernels.cu"
