// Usage: PROGRAM LIBRARY. Puts two hooks on the library's import, and prints what happened.
#include <cudnn.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "record/jump_slot.cpp"

template <int hook>
size_t (*original)() = cudnnGetVersion;
int calls[2];

template <int hook>
size_t count_call() {
  ++calls[hook];
  return original<hook>();
}

template <int hook>
bool attach(const char* library) {
  return convscope::redirect_import(library, "cudnnGetVersion",
                                    reinterpret_cast<void*>(count_call<hook>),
                                    reinterpret_cast<void**>(&original<hook>));
}

std::string writable_pages(const char* library) {
  std::string found;
  FILE* maps = std::fopen("/proc/self/maps", "r");
  for (char line[4096]; std::fgets(line, sizeof line, maps);) {
    if (std::strstr(line, library) && std::strstr(line, " rw")) found += line;
  }
  std::fclose(maps);
  return found;
}

int main(int, char** argv) {
  const auto ask = reinterpret_cast<size_t (*)()>(dlsym(dlopen(argv[1], RTLD_LAZY), "ask_cudnn"));
  const std::string before = writable_pages(argv[1]);
  const bool attached = attach<0>(argv[1]) && attach<1>(argv[1]);
  ask();
  const size_t answer = ask();
  std::printf("%d %d %d %zu %d", attached, calls[0], calls[1], answer,
              writable_pages(argv[1]) == before);
}
