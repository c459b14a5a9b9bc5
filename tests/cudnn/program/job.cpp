// A program that knows nothing of convscope. It convolves through the C functions that
// AOTInductor's generated code calls, which also compile in a moment. Each argument is one thing to
// do.
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <unistd.h>

template <class Function>
static Function* linked(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

static bool on_gpu = false;

static AtenTensorHandle empty(int64_t first, int64_t second, int64_t width, bool gpu) {
  const int64_t sizes[] = {first, second, width}, strides[] = {second * width, width, 1};
  const int32_t device = gpu ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle tensor;
  aoti_torch_empty_strided(3, sizes, strides, aoti_torch_dtype_float32(), device, 0, &tensor);
  return tensor;
}

static float* data_of(AtenTensorHandle tensor) {
  void* data;
  aoti_torch_get_data_ptr(tensor, &data);
  return static_cast<float*>(data);
}

static AtenTensorHandle counting(int64_t first, int64_t second, int64_t width) {
  const AtenTensorHandle host = empty(first, second, width, false);
  for (int i = 0; i < first * second * width; ++i) data_of(host)[i] = i % 5;
  const AtenTensorHandle tensor = empty(first, second, width, on_gpu);
  aoti_torch_copy_(tensor, host, false);
  return tensor;
}

static void convolve(int64_t width) {
  const auto convolution = linked<decltype(aoti_torch_cpu_convolution)>(
      on_gpu ? "aoti_torch_cuda_convolution" : "aoti_torch_cpu_convolution");
  const int64_t one = 1, zero = 0;
  AtenTensorHandle output, host = empty(2, 6, width - 2, false);
  if (convolution(counting(2, 4, width), counting(6, 4, 3), nullptr, &one, 1, &zero, 1, &one, 1,
                  false, &zero, 1, 1, &output)) {
    exit(70);
  }
  aoti_torch_copy_(host, output, false);
  printf("%.1f\n", *data_of(host));
}

static void differentiate(int64_t width) {
  const int64_t one = 1, zero = 0;
  const int32_t wanted[] = {true, true, false};
  AtenTensorHandle gradients[3];
  if (aoti_torch_cpu_convolution_backward(counting(2, 6, width - 2), counting(2, 4, width),
                                          counting(6, 4, 3), nullptr, 0, &one, 1, &zero, 1, &one, 1,
                                          false, &zero, 1, 1, wanted, 3, &gradients[0],
                                          &gradients[1], &gradients[2])) {
    exit(70);
  }
  void* data;
  aoti_torch_get_data_ptr(gradients[1], &data);
  printf("%.1f\n", *static_cast<float*>(data));
}

// All that a tool could disturb.
static void describe() {
  for (char** entry = environ; *entry; ++entry) puts(*entry);
  sigset_t blocked;
  sigprocmask(SIG_BLOCK, nullptr, &blocked);
  for (int number = 1; number < 32; ++number) {
    struct sigaction action;
    sigaction(number, nullptr, &action);
    printf("signal %d: %d %d\n", number, action.sa_handler == SIG_DFL,
           sigismember(&blocked, number));
  }
  DIR* open = opendir("/proc/self/fd");
  while (const dirent* entry = readdir(open)) printf("descriptor %s\n", entry->d_name);
  printf("parent %d, children %d\n", getppid(), waitpid(-1, nullptr, WNOHANG));
}

int main(int, char** word) {
  setlinebuf(stdout);
  while (*++word) {
    const auto is = [&](const char* name) { return strcmp(*word, name) == 0; };
    if (is("convolve")) {
      convolve(atoi(*++word));
    } else if (is("differentiate")) {
      differentiate(atoi(*++word));
    } else if (is("on")) {
      on_gpu = strcmp(*++word, "cuda") == 0;
    } else if (is("describe")) {
      describe();
    } else if (is("exit")) {
      exit(atoi(*++word));
    } else if (is("end_thread")) {
      pthread_exit(nullptr);
    } else if (is("kill")) {
      kill(getpid(), atoi(*++word));
    } else if (is("exit_at_next_write")) {  // to a file, and from a signal handler
      signal(SIGXFSZ, [](int) { exit(9); });
      const rlimit nothing = {0, 0};
      setrlimit(RLIMIT_FSIZE, &nothing);
    } else if (is("stop_at_exit")) {
      atexit(linked<void()>("convscope_stop"));
    } else if (is("fork")) {  // the child goes on
      if (int status; fork()) return wait(&status), status != 0;
    } else if (is("apply")) {
      const char* failure = linked<const char*(const char*, int)>("convscope_apply")(*++word, 0);
      puts(failure ? failure : "applied");
    } else if (is("kernels")) {
      const char* failure = linked<const char*(const char*)>("convscope_load_kernels")(*++word);
      puts(failure ? failure : "loaded");
    } else if (is("prepare")) {
      const char* failure = linked<const char*(int)>("convscope_prepare")(atoi(*++word));
      puts(failure ? failure : "prepared");
    } else if (is("share")) {
      printf("share %.2f\n", linked<double()>("convscope_share")());
    } else if (is("stop")) {
      linked<void()>("convscope_stop")();
    } else {
      return 64;
    }
  }
}
