// Takes the place of NVIDIA's driver on a machine that has none. cuDNN 9.28 links one of its
// libraries to the driver, and answers nothing until that library loads. It complains on stderr of
// each function that it looks for in vain, so those are all here. Each fails, as with no driver.
#define ABSENT [[gnu::visibility("default"), gnu::alias("absent")]] int

extern "C" {

static int absent() { return 100; }  // CUDA_ERROR_NO_DEVICE

ABSENT cuCtxGetCurrent(), cuCtxGetLimit(), cuCtxPopCurrent(), cuCtxPushCurrent(), cuDeviceGet(),
    cuDeviceGetCount(), cuDriverGetVersion(), cuGetErrorName(), cuGetErrorString(),
    cuKernelGetAttribute(), cuKernelGetFunction(), cuKernelSetAttribute(),
    cuLaunchCooperativeKernel(), cuLaunchKernel(), cuLaunchKernelEx(), cuLibraryGetKernel(),
    cuLibraryLoadData(), cuLibraryLoadFromFile(), cuLibraryUnload(), cuLinkAddData(),
    cuLinkComplete(), cuLinkCreate(), cuLinkDestroy(), cuModuleGetFunction(), cuModuleLoadData(),
    cuModuleUnload(), cuOccupancyMaxPotentialClusterSize(), cuStreamGetCtx(),
    cuTensorMapEncodeIm2col(), cuTensorMapEncodeTiled();
}
