// In channels-last, a depthwise filter that fits a thread's registers slides down a strip.
//
// Arithmetic bounds such layers, and every load or conversion takes the place of a multiplication.
// A tile loads its halo above and below, and its weights anew. Here each source row is loaded once,
// a turn ahead of its use, and meets every row of the filter. So a thread has a slot for as many
// target rows as the filter has rows, and with each turn they move up one. The loop over turns
// stays rolled, and branches around the slots whose rows lie outside the strip.
#pragma once

#ifndef __CUDACC_RTC__
#include "kernels/direct/cut_kernels.h"
#endif

namespace convscope::direct {

// A value on its way from memory. To convert it is to wait for it.
struct InFlight {
#if defined(CONVSCOPE_FLOAT16) || defined(CONVSCOPE_BFLOAT16)
  CONVSCOPE_INLINE void fetch(const Element* from, bool real) { word = real ? from->bits : word; }
  unsigned word = 0;
#else
  CONVSCOPE_INLINE void fetch(const Element* from, bool real) { word = real ? *from : word; }
  Element word = 0;
#endif

  CONVSCOPE_INLINE Number arrived() const {
    // A plain copy would be put off until after the next fetch, and then wait for that too.
    Number value = sizeof(Element) == 2 ? half_of(word, 0) : word + Number(0);
#if defined(__CUDACC_RTC__) && !defined(CONVSCOPE_FLOAT64)
    asm volatile("" : "+f"(value));  // or it is converted again in every branch
#endif
    return value;
  }
};

// A thread's way down one channel. Slot k has the target row whose k-th source row is `row`.
struct Strip {
  // A thread with no `real` tile works on zeros, since a warp's branches are cheaper in step.
  CONVSCOPE_INLINE Strip(const TileCuts& p, const Tile& tile, bool real, const Element* source)
      : tile(tile), real(real), top(tile.strip * p.height) {
    bottom = elements::least(top + p.height, p.rows.target);
    row = top + p.rows.first() > 0 ? top + p.rows.first() - 1 : -1;
    end = elements::least(bottom + p.rows.last(), p.rows.source);
    const Strides s = p.source_strides();
    next = source + (tile.sample * s.sample + tile.channel + tile.layer * s.layer + row * s.row +
                     tile.column * p.columns.tile * s.column);
    fetch(p);
    CONVSCOPE_UNROLLED for (int slot = 0; slot < -p.rows.first(); ++slot) {
      open |= has(in_slot(p, slot)) << slot;
    }
  }

  CONVSCOPE_INLINE Tile in_slot(const TileCuts& p, int slot) const {
    return {tile.sample, tile.channel, tile.layer, row - p.rows.first() - slot, tile.column};
  }
  CONVSCOPE_INLINE bool has(const Tile& at) const {
    return unsigned(at.row - top) < unsigned(bottom - top);
  }
  CONVSCOPE_INLINE bool is_open(int slot) const { return open >> slot & 1; }
  CONVSCOPE_INLINE bool has_more() const { return row + 1 < end; }

  CONVSCOPE_INLINE void fetch(const TileCuts& p) {
    const Strides s = p.source_strides();
    const int step = p.columns.tile, left = p.columns.first();
    next += s.row;
    CONVSCOPE_UNROLLED for (int i = 0; i <= p.columns.last() - left; ++i) {
      // Counted in tiles, the columns at one edge share a test, and the others need none. The two
      // edges take turns, or the compiler would branch around each.
      const int at = i % 2 ? p.columns.last() - i / 2 : left + i / 2;
      const int first = ceil_div(-at, step), stop = ceil_div(p.columns.source - at, step);
      const bool inside =
          (first <= 0 || tile.column >= first) & (stop >= p.columns.tiles() || tile.column < stop);
      ahead[at - left].fetch(next + at * s.column, real & inside);
    }
#ifdef __CUDACC_RTC__
    if (!p.lead || row + 1 + p.lead >= end) return;
    // Neighbouring channels share a line, so each asks for another column.
    const int at = elements::least(tile.channel % 16, p.columns.source - 1 - tile.column * step);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(next + p.lead * s.row + at * s.column));
#endif
  }

  CONVSCOPE_INLINE void move_down(const TileCuts& p, Number* stretch) {
    const int length = p.columns.tile + p.columns.taps - 1;
    CONVSCOPE_UNROLLED for (int i = 0; i < length; ++i) stretch[i] = ahead[i].arrived();
    ++row;
    open = open << 1 | has(in_slot(p, 0));
    if (has_more()) fetch(p);
  }

  Tile tile;
  bool real;
  int top, bottom, row, end;  // two of the target's rows, and two of the source's
  unsigned open = 0;          // a bit for each slot whose row is in the strip
  const Element* next;
  InFlight ahead[kLargestStretch];  // padding is never fetched, and stays zero
};

CONVSCOPE_INLINE void convolve_strip(const TileCuts& p, const Tile& tile, const Element* source,
                                     const void* filter, const Element* bias, Element* target) {
  Strip strip(p, tile, true, source);
  const Band band(p, 0);
  const int last = p.rows.taps - 1, size = p.columns.tile;
  Number weights[kLargestBand], sums[kLargestTile], stretch[kLargestStretch];
  read_band(p, filter, tile, band, weights);
  const Number start = bias ? Number(bias[tile.channel]) : 0;
  CONVSCOPE_UNROLLED for (int i = 0; i < last * size; ++i) sums[i] = start;

  CONVSCOPE_ROLLED for (bool more = true; more; more = strip.has_more()) {
    strip.move_down(p, stretch);
    CONVSCOPE_UNROLLED for (int slot = last; slot >= 0; --slot) {
      if (!strip.is_open(slot)) continue;
      Number* const row = sums + slot * size;
      // This move is free: the first product is added to one register and left in another.
      CONVSCOPE_UNROLLED for (int i = 0; i < size; ++i) row[i] = slot ? row[i - size] : start;
      each_row_product(p, stretch, 0, p.rows.upward ? last - slot : slot, band,
                       [&](int at, int tap, Number value) { row[at] += value * weights[tap]; });
      if (slot == last) write_tile(p, strip.in_slot(p, slot), row, target);
    }
  }
  // What is still open waits only for the padding below the image.
  CONVSCOPE_UNROLLED for (int slot = p.rows.last(); slot < last; ++slot) {
    if (strip.is_open(slot)) write_tile(p, strip.in_slot(p, slot), sums + slot * size, target);
  }
}

CONVSCOPE_INLINE void correlate_strip(const TileCuts& p, const Tile& tile, bool real,
                                      const Element* source, const Element* target, Number* sums) {
  Strip strip(p, tile, real, source);
  const int last = p.rows.taps - 1, size = p.columns.tile;
  Number gradients[kLargestTile] = {}, stretch[kLargestStretch];
  InFlight ahead[kLargestStretch];
  const auto fetch = [&] {
    if (!strip.has(strip.in_slot(p, -1))) return;
    each_run(p, strip.in_slot(p, -1), [&](Offset at, int, bool exists, int column, int) {
      ahead[column].fetch(target + at, exists & real);
    });
  };
  fetch();
  // These rows began in the padding above the image.
  CONVSCOPE_UNROLLED for (int slot = 0; slot < p.rows.padding; ++slot) {
    Number* const row = gradients + (slot + 1) * size;
    each_run(p, strip.in_slot(p, slot), [&](Offset at, int, bool exists, int column, int) {
      read(target + at, 1, exists & real & strip.is_open(slot), row + column);
    });
    add_for_bias(p, row, sums);
  }

  CONVSCOPE_ROLLED for (bool more = true; more; more = strip.has_more()) {
    // A wait for one load is a wait for all, so both rows arrive before either is fetched.
    CONVSCOPE_UNROLLED for (int i = 0; i < size; ++i) gradients[i] = ahead[i].arrived();
    strip.move_down(p, stretch);
    fetch();
    CONVSCOPE_UNROLLED for (int slot = last; slot >= 0; --slot) {
      if (!strip.is_open(slot)) continue;
      Number* const row = gradients + slot * size;
      each_row_product(p, stretch, 0, slot, Band(p, 0), [&](int at, int tap, Number value) {
        if (p.columns.has_target(tile.column, at)) sums[tap] += value * row[at];
      });
      if (!slot) add_for_bias(p, row, sums);
      CONVSCOPE_UNROLLED for (int i = 0; i < size && slot < last; ++i) row[i + size] = row[i];
    }
  }
}

}  // namespace convscope::direct
