// The cost model's view of one processor, in cycles. It only ranks: the tuner measures.
//
// The constants were fitted to times on an H200. What bounds a narrow layer is not the tensor cores
// but the one port that shared memory and the L1 cache have for operands, loads and stores alike.
#pragma once

#include <cmath>

#include "kernels/tiled/config.h"

namespace convscope::tiled::cycles {

// Of two things that should overlap, and never quite do.
inline double of_both(double one, double other) {
  return std::cbrt(one * one * one + other * other * other);
}

// A stage's work. A parcel costs the port more when rows are short, and each touches lines of its
// own.
struct Stage {
  double products = 0;  // of all teams
  double waiting = 0;   // by each team, for its own operands
  double port = 0, vectors = 0;

  void bring(const Box& box) {
    port += box.parcels * (box.gathered() ? 6 : 1.9 + 4.5 / box.runs.value);
    vectors += box.parcels * kRun;
  }
  void copy(int count) {
    port += count / 8.;
    vectors += count;
  }

  // `end` is the first vector of shared memory that the kernel leaves free.
  double time(const Config& c, int loads, int end, const Gpu& gpu) const {
    const double rows = 16. * (c.products + c.window - 1) / (c.products * c.window);
    const double columns = c.wgmma ? c.channels / 4. : 1. * c.channels / c.products;
    const double tensor = products * c.channels * (c.wgmma ? .5 : .94);
    const auto cubed = [](double time) { return time * time * time; };
    const double multiplying =
        std::cbrt(std::hypot(cubed(tensor), cubed(port + products * (rows + columns)),
                             cubed(waiting + tensor / c.teams)));
    const double loading =
        of_both(loads * (1070. + 325 * c.parcels) / (c.loaders * kTeamWarps), .42 * vectors);
    return of_both(multiplying + 80, loading) * (end > gpu.ample_room() ? 1.05 : 1);
  }
};

}  // namespace convscope::tiled::cycles
