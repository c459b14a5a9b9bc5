// The text that NVRTC is given for the tiled kernels. Those with wgmma need sm_90a.
#pragma once

#include <string>

#include "core/problem.h"
#include "kernels/tiled/config.h"
#include "kernels/tiled/gradient_kernels.h"
#include "kernels/tiled/tile_kernels.h"
#include "routes/sources.h"

namespace convscope::tiled {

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

inline std::string pipeline_source(const char* kernel, const Problem& p, const Config& c,
                                   std::string_view operands) {
  std::string head = c.wgmma ? wgmma_head(c, operands) : "";
  const auto define = [&](const std::string& name, int value) {
    head += "#define CONVSCOPE_" + name + ' ' + std::to_string(value) + '\n';
  };
  define("CHANNELS_LAST", p.channels_last);
  const int stride = p.stride[p.rank - 1];
  define("GAPS", p.pass == Pass::BackwardData && stride > 1);
  define("TWO_PILES", p.pass == Pass::BackwardFilter ||
                          c.products == (p.pass == Pass::Forward ? 2 / stride : 2 * stride));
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
  return head + box_source(kernel, p.dtype) +
#include "pipeline_kernels_source.inc"
      ;
}

constexpr const char* kTileText =
#include "tile_kernels_source.inc"
    ;

inline std::string packing_source(DType dtype) {
  return box_source(Packing::kName, dtype) + kTileText;
}

inline std::string tiling_source(const Problem& p, const Config& c) {
  return pipeline_source(Tiling::kName, p, c, c.window > 1 ? kRowsInRegisters : "#, #") + kTileText;
}

constexpr const char* kGradientText =
#include "gradient_kernels_source.inc"
    ;

inline std::string gradient_source(const Problem& p, const Config& c) {
  return pipeline_source(Gradient::kName, p, c, kRowsInRegisters) + kGradientText;
}

inline std::string total_source(DType dtype) {
  return box_source(Total::kName, dtype) + kGradientText;
}

}  // namespace convscope::tiled
