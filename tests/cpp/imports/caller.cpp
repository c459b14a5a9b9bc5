// Stands in for libtorch_cuda.so.
#include <cudnn.h>

#ifdef OWN_COPY
size_t cudnnGetVersion() { return 1; }
#endif

extern "C" size_t ask_cudnn() { return cudnnGetVersion(); }
