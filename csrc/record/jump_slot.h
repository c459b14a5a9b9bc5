// Redirects one library's calls to an imported function, in the running process.
#pragma once

namespace convscope {

// `*original` must hold the real function. If someone else had already redirected the slot, it
// receives their function instead, so that both hooks run. Returns false if there is no such
// import. A library calls its own exported functions in the same way, and `is_own` asks for those.
bool redirect_import(const char* library, const char* symbol, void* hook, void** original,
                     bool is_own = false);

// What to call on to, for each hooked function.
template <auto Function>
decltype(Function) original = Function;

template <auto Function>
bool hook(const char* symbol, decltype(Function) replacement) {
  return redirect_import("/libtorch_cuda.so", symbol, reinterpret_cast<void*>(replacement),
                         reinterpret_cast<void**>(&original<Function>));
}

}  // namespace convscope
