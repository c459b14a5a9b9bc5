// torch's headers include this for its clock. The vector intrinsics that come with it are a fifth
// of all that a unit reads.
#pragma once

#if CONVSCOPE_TORCH <= 214 && !defined(__clang__) && __has_include(<x86gprintrin.h>)
#include <x86gprintrin.h>
#else
#include_next <x86intrin.h>
#endif
