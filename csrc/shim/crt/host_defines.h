// The CUDA runtime headers in NVIDIA's wheels include this toolkit file, which the wheels lack.
// A host compiler needs only the annotations below, and they mean nothing to it.
#pragma once

#define __host__
#define __device__
#define __global__
#define __device_builtin__
#define __device_builtin_texture_type__
#define __device_builtin_surface_type__
#define __cudart_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
#define CUDARTAPI_CDECL
