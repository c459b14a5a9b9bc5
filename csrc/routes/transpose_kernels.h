// Transposes a batch of matrices, which is a change of layout in either direction.
//
// A block copies the aligned vectors that cover its tile into shared memory just as they lie, and
// then gathers aligned vectors of the target from there. So rows of any length and at any address
// move at full width on both sides. Sizes are arguments: one kernel serves a whole type.
#pragma once

#ifndef __CUDACC_RTC__
#include "routes/element_kernels.h"
#endif

namespace convscope::elements {

template <class T>
CONVSCOPE_INLINE void start_copy(T* shared, const T* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(shared))),
      "l"(global));
#else
  put_vector(shared, vector_at(global));
#endif
}

CONVSCOPE_INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

struct Transpose {
  static constexpr int kPhases = 2;
  static constexpr const char* kName = "convscope_transpose";

  const void *source, *bias;  // the bias, if any, has a value for each of the source's columns
  void* target;
  // The target may have more samples and longer rows than the source gives it. They are zeros.
  Offset samples, rows, columns;
  Offset source_pitch, target_pitch;

  int tile_rows, tile_columns;  // as the source has them
  unsigned row_tiles, column_tiles;
  // Where a tile holds whole rows that do not fill vectors, its rows count as one run.
  int source_joined, target_joined;
  Divisor source_vectors, target_vectors;  // in one run, at most
  Divisor joined_pitch;                    // target_pitch, if that is joined
  // In shared memory. The pitch leaves each row as far into a vector as it was in the source.
  // With the skew, every further vector's worth of rows starts in another bank.
  int stage_pitch, skew;

  struct Tile {
    Offset sample, row, column;
    int rows, padded_rows, columns;
  };

  // Tiles follow each other along the shorter side, so that whole rows of it are moved together.
  CONVSCOPE_INLINE Tile tile_of(unsigned block) const {
    const bool rows_first = target_pitch < columns;
    const unsigned first = rows_first ? row_tiles : column_tiles;
    const unsigned second = rows_first ? column_tiles : row_tiles;
    const unsigned inner = block % first, outer = block / first % second;
    Tile t;
    t.sample = block / first / second;
    t.row = Offset(rows_first ? inner : outer) * tile_rows;
    t.column = Offset(rows_first ? outer : inner) * tile_columns;
    t.rows = t.sample < samples && t.row < rows ? least<Offset>(rows - t.row, tile_rows) : 0;
    t.padded_rows = least<Offset>(target_pitch - t.row, tile_rows);
    t.columns = least<Offset>(columns - t.column, tile_columns);
    return t;
  }

  template <class T>
  CONVSCOPE_INLINE int staged_row(int row) const {
    return row * stage_pitch + (row & -kLanes<T> & -skew);
  }

  template <class T>
  CONVSCOPE_INLINE void load(const Tile& t, int thread, const T* corner, T* stage) const {
    const int runs = source_joined ? t.rows > 0 : t.rows;
    const int length = source_joined ? (t.rows - 1) * stage_pitch + t.columns : t.columns;
    CONVSCOPE_ROLLED
    for (int i = thread; i < runs * source_vectors.value; i += kBlockThreads) {
      const int run = source_vectors.into(i);
      const T* const start = corner + run * source_pitch;
      const int at = (i - run * source_vectors.value) * kLanes<T> - lead_of(start);
      if (at < length) start_copy(stage + staged_row<T>(run) + at, start + at);
    }
    finish_copies();
  }

  template <class T, bool kJoined, bool kBiased>
  CONVSCOPE_INLINE void store(const Tile& t, int thread, const T* stage) const {
    constexpr int lanes = kLanes<T>;
    T* const corner =
        static_cast<T*>(target) + (t.sample * columns + t.column) * target_pitch + t.row;
    const T* const biases = static_cast<const T*>(bias) + (kBiased ? t.column : 0);
    const auto biased = [&](T value, int column) {
      return kBiased ? T(Number(value) + Number(biases[column])) : value;
    };
    const int runs = kJoined ? 1 : t.columns;
    const int length = kJoined ? t.columns * joined_pitch.value : t.padded_rows;
    CONVSCOPE_ROLLED
    for (int i = thread; i < runs * target_vectors.value; i += kBlockThreads) {
      const int run = target_vectors.into(i);
      T* const start = corner + run * target_pitch;
      const int at = (i - run * target_vectors.value) * lanes - lead_of(start);
      if (at >= length) continue;
      Vector<T> vector;
      if (!kJoined && target_pitch % lanes == 0 && at + lanes <= t.rows) {
        const T* const first = stage + staged_row<T>(at) + run;
        CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) {
          vector.items[k] = biased(first[k * stage_pitch], run);
        }
      } else {
        CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) {
          const bool inside = unsigned(at + k) < unsigned(length);
          const int column = kJoined ? joined_pitch.into(inside ? at + k : 0) : run;
          const int row = kJoined ? at + k - column * joined_pitch.value : at + k;
          const bool exists = unsigned(row) < unsigned(t.rows) && (inside || !kJoined);
          vector.items[k] = biased(exists ? stage[staged_row<T>(row) + column] : T{}, column);
        }
      }
      if (at >= 0 && at + lanes <= length) {
        put_vector(start + at, vector);
        continue;
      }
      CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) {
        if (unsigned(at + k) < unsigned(length)) start[at + k] = vector.items[k];
      }
    }
  }

  template <class T>
  CONVSCOPE_INLINE void step(int phase, unsigned block, int thread, void* shared) const {
    const Tile t = tile_of(block);
    const T* const corner =
        static_cast<const T*>(source) + (t.sample * rows + t.row) * source_pitch + t.column;
    T* const stage = static_cast<T*>(shared) + lead_of(corner);
    if (phase == 0) return load(t, thread, corner, stage);
    if (target_joined) {
      return bias ? store<T, true, true>(t, thread, stage)
                  : store<T, true, false>(t, thread, stage);
    }
    bias ? store<T, false, true>(t, thread, stage) : store<T, false, false>(t, thread, stage);
  }
};

#ifdef __CUDACC_RTC__
CONVSCOPE_PHASED_KERNEL(convscope_transpose, Transpose)
#endif

}  // namespace convscope::elements
