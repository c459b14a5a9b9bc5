// What is compiled into a tiled kernel, and whether a GPU can hold it.
#pragma once

#include <algorithm>

#include "aten/device.h"
#include "kernels/tiled/box_kernels.h"

namespace convscope::tiled {

struct Gpu : GpuLimits {
  bool has_wgmma() const { return architecture == 90; }

  int room() const { return shared_bytes / kWidestAccess - kMostStages; }  // past the barriers

  // Loads in flight wait in the L1 cache, which is what shared memory leaves. That is worth more
  // than a third stage.
  int ample_room() const { return room() - (32 << 10) / kWidestAccess; }

  // Of this many vectors each, beside the fixed ones.
  int stages(double fixed, int each) const {
    const double most = std::min<double>((room() - fixed) / each, kMostStages);
    return std::max(std::min(most, std::max((ample_room() - fixed) / each, 2.)), 0.);
  }
};

// Its members are an id's parameters. None depends on a size, so one kernel serves many layers.
struct Config {
  int wgmma;     // or else mma.sync
  int channels;  // that a block writes: the columns of a product
  int products;  // of 64 rows, that each team holds the sums of
  int teams;     // that multiply
  int loaders;   // teams that load
  int parcels;   // that each loading thread has in flight
  int window;    // taps along a row that share their pixels' registers, with wgmma; otherwise 1

  bool operator==(const Config&) const = default;

  int threads() const { return (teams + loaders) * kTeam; }
  int loads_of(const Box& box) const { return (box.parcels - 1) / (parcels * kWarp) + 1; }
  int least_loads(int stages) const { return (loaders * kTeamWarps - 1) / stages + 1; }
  int sums() const { return products * channels / 2; }

  // Each thread starts with an even share. With wgmma the loaders hand over what they can spare.
  int even_registers() const { return std::min(512 / (teams + loaders) / 8 * 8, 248); }
  int least_loader_registers() const { return std::max(40, 8 + 24 * parcels); }
  int loader_registers() const {
    return wgmma ? std::min(least_loader_registers(), even_registers()) : even_registers();
  }
  int team_registers() const {
    const int spared = loaders * (even_registers() - loader_registers());
    return std::min(even_registers() + spared / teams / 8 * 8, 248);
  }

  // Whether the source can be written for it at all. An id may hold any numbers.
  bool is_known() const {
    const auto within = [](int value, int least, int most) {
      return least <= value && value <= most;
    };
    return within(wgmma, 0, 1) && within(channels, 8, 256) &&
           (channels == 8 || channels % 16 == 0) && within(products, 1, 16) &&
           within(teams, 1, kMostTeams) && within(loaders, 1, 2) && within(parcels, 1, 4) &&
           within(window, 1, wgmma ? 16 : 1);
  }

  // Whether it can run there, if a team's thread needs this many registers beside its sums.
  bool fits(const Gpu& gpu, int other_registers) const {
    // ptxas holds any one instruction to the even share.
    return is_known() && wgmma <= gpu.has_wgmma() &&
           least_loader_registers() <= loader_registers() &&
           sums() + other_registers <= team_registers() && channels / 2 + 32 <= even_registers();
  }
};

}  // namespace convscope::tiled
