/* Runs convscope's picks in a program that links libtorch. C and C++ can both include this.
 *
 * A program that links libconvscope.so need not call anything: CONVSCOPE_PICKS names a picks file
 * to apply before main(), CONVSCOPE_NEARBY=1 adds that flag, and CONVSCOPE_KERNELS names a kernels
 * file to load with it.
 *
 * Any thread may call these at any time. They throw nothing, and never end the process.
 */
#ifndef CONVSCOPE_H
#define CONVSCOPE_H

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CONVSCOPE_NEARBY = 1 /* a size that has no pick may run that of the nearest tuned size */
};

/* Applies a picks file on every thread, in place of the one applied before. `flags` may be 0.
 *
 * Returns NULL, or else why nothing has changed. The text lasts until this thread's next call.
 * Picks that later prove to be for another GPU, or cannot run, are left to PyTorch with a warning.
 */
const char* convscope_apply(const char* picks_file, int flags);

/* Loads a file from `convscope build --kernels`, so that the picks' kernels need no compiling. It
 * is machine code, so name only one that you trust. Returns NULL, or else why none of it is loaded.
 */
const char* convscope_load_kernels(const char* kernels_file);

/* Makes the applied picks ready on this GPU, for all threads, so that no request compiles or plans.
 * It runs each once on zeros. -1 is the CPU. Returns NULL, or else a line for each that failed. */
const char* convscope_prepare(int device);

/* Of the convolutions since the last convscope_apply, the part that ran a pick, from 0 to 1.
 * It is -1 if none has run, or if no picks are applied. */
double convscope_share(void);

/* Leaves the choice to PyTorch again. */
void convscope_stop(void);

#ifdef __cplusplus
}
#endif

#endif
