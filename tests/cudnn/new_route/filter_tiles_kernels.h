// Only compiled. The route beside it runs ATen's kernels, so that it works with no GPU.
extern "C" __global__ void filter_tiles(float* sums) { sums[threadIdx.x % kFilters] = 0; }
