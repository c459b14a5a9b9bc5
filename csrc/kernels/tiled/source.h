// The text that NVRTC is given for the tiled kernels. Free of ATen.
#pragma once

#include <string>

#include "gpu/compiler.h"
#include "kernels/common/sources.h"
#include "kernels/tiled/gradient_kernels.h"
#include "kernels/tiled/layer.h"
#include "kernels/tiled/tile_kernels.h"

namespace convscope::tiled {

// All that the main kernel's source depends on. Its bytes are its identity.
struct Variant {
  Config config;
  int dtype, of_filter, channels_last, gathers, gaps, two_piles;

  Variant(const Problem& p, const Config& c)
      : config(c),
        dtype(int(p.dtype)),
        of_filter(p.pass == Pass::BackwardFilter),
        channels_last(p.channels_last),
        gathers(Layer(p).source.gathered()) {
    const int stride = p.stride[p.rank - 1];
    gaps = p.pass == Pass::BackwardData && stride > 1;
    two_piles = of_filter || (!gathers && c.products == (gaps ? 2 * stride : 2 / stride));
  }

  const char* name() const { return of_filter ? Gradient::kName : Tiling::kName; }
};

constexpr const char* kRowsInRegisters = "{#, #, #, #}, #";

// wgmma names each of its sums, and an asm's text cannot be computed. The sums are followed by
// `operands`, in which each # is the next number.
inline std::string wgmma_head(const Config& c, std::string_view operands) {
  std::string names, sums;
  int count = 0;
  for (; count < c.channels / 2; ++count) {
    names += (count ? ", %" : "{%") + std::to_string(count);
    sums += (count ? ", \"+f\"(sums[" : "\"+f\"(sums[") + std::to_string(count) + "])";
  }
  names += "}, ";
  for (const char letter : operands) {
    names += letter == '#' ? '%' + std::to_string(count++) : std::string(1, letter);
  }
  return "#define CONVSCOPE_WGMMA_SHAPE \"m64n" + std::to_string(c.channels) +
         "\"\n#define CONVSCOPE_WGMMA_SUMS \"" + names +
         "\"\n#define CONVSCOPE_WGMMA_OPERANDS(sums) " + sums + '\n';
}

inline std::string box_source(const char* kernel, DType dtype) {
  return source_head(kernel, dtype) +
#include "box_kernels_source.inc"
      ;
}

inline std::string pass_source(std::string_view kernel) {
  if (kernel == Gradient::kName || kernel == Total::kName) {
    return
#include "gradient_kernels_source.inc"
        ;
  }
  return
#include "tile_kernels_source.inc"
      ;
}

inline std::string main_source(const Variant& v) {
  const Config& c = v.config;
  std::string head;
  if (c.wgmma) {
    head = kArchitectureSpecific +
           wgmma_head(c, v.of_filter || c.window > 1 ? kRowsInRegisters : "#, #");
  }
  const auto define = [&](const char* name, int value) {
    head += std::string("#define CONVSCOPE_") + name + ' ' + std::to_string(value) + '\n';
  };
  define("CHANNELS_LAST", v.channels_last);
  define("GATHERS", v.gathers);
  define("GAPS", v.gaps);
  define("TWO_PILES", v.two_piles);
  define("CHANNELS", c.channels);
  define("PRODUCTS", c.products);
  define("WINDOW", c.window);
  define("TEAMS", c.teams);
  define("LOADERS", c.loaders);
  define("PARCELS", c.parcels);
  if (c.team_registers() > c.even_registers()) {
    define("TEAM_REGISTERS", c.team_registers());
    define("LOADER_REGISTERS", c.loader_registers());
  }
  return head + box_source(v.name(), DType(v.dtype)) +
#include "pipeline_kernels_source.inc"
         +pass_source(v.name());
}

// For Packing or Total, which come before and after the main kernel.
inline std::string helper_source(const char* kernel, DType dtype) {
  return box_source(kernel, dtype) + pass_source(kernel);
}

}  // namespace convscope::tiled
