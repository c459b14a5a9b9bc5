// The instructions of the tiled kernels, and the ring of stages between their two kinds of warp:
// loaders fill a stage, and teams multiply what it holds. Only a GPU runs this file.
//
// source.h defines the CONVSCOPE_ names that are not defined here.
#pragma once

#ifdef __CUDACC_RTC__
#if __CUDA_ARCH__ < 800
#error "route:tiled needs a GPU of compute capability 8.0 or later"
#endif

namespace convscope::tiled {

constexpr int kTeams = CONVSCOPE_TEAMS, kLoaderWarps = CONVSCOPE_LOADERS * kTeamWarps;
constexpr int kThreads = kTeams * kTeam + kLoaderWarps * kWarp;

#if defined(CONVSCOPE_FLOAT16)
#define CONVSCOPE_TYPES ".f32.f16.f16"
#define CONVSCOPE_DEPTH "k16"
#elif defined(CONVSCOPE_BFLOAT16)
#define CONVSCOPE_TYPES ".f32.bf16.bf16"
#define CONVSCOPE_DEPTH "k16"
#else
#define CONVSCOPE_TYPES ".f32.tf32.tf32"
#define CONVSCOPE_DEPTH "k8"
#endif

// The barriers come first, and then the stages.
extern __shared__ __align__(128) Vector<Element> shared[];

CONVSCOPE_INLINE unsigned address_of(int vector) {
  return unsigned(__cvta_generic_to_shared(shared)) + vector * kWidestAccess;
}

// The compiler knows this to be the same in all lanes, and keeps what follows in uniform registers.
CONVSCOPE_INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarp, 0); }

// A warp's place in the ring.
struct Ring {
  int stage = 0;
  unsigned lap = 0;  // its last bit

  CONVSCOPE_INLINE static void open(int loads) {
    if (threadIdx.x < kMostStages) {
      const Ring ring = {int(threadIdx.x)};
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(ring.full()), "r"(loads * kWarp));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(ring.empty()), "n"(kTeams * kTeam));
    }
    publish();
    __syncthreads();
  }

  CONVSCOPE_INLINE void advance(int stages) {
    if (++stage == stages) stage = 0, lap ^= 1;
  }
  CONVSCOPE_INLINE void await_full() const { await(full(), lap); }
  CONVSCOPE_INLINE void await_empty() const { await(empty(), lap ^ 1); }
  CONVSCOPE_INLINE void release() const { arrive(empty()); }
  CONVSCOPE_INLINE void deliver() const {
    publish();
    arrive(full());
  }

  // Each of a stage's loads calls this before it delivers, to copy these vectors between them.
  CONVSCOPE_INLINE void copy(int to, const Vector<Element>* from, int vectors, int load,
                             int loads) const {
#ifdef CONVSCOPE_WGMMA_SHAPE
    if (load || threadIdx.x % kWarp) return;
    asm volatile(
        "mbarrier.expect_tx.shared.b64 [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(address_of(to)),
        "l"(from), "r"(vectors * kWidestAccess), "r"(full())
        : "memory");
#else
    for (int i = load * kWarp + threadIdx.x % kWarp; i < vectors; i += loads * kWarp) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address_of(to + i)),
                   "l"(from + i)
                   : "memory");
    }
#endif
  }

 private:
  CONVSCOPE_INLINE unsigned full() const { return address_of(stage); }
  CONVSCOPE_INLINE unsigned empty() const { return full() + 8; }

  CONVSCOPE_INLINE static void publish() {
#ifdef CONVSCOPE_WGMMA_SHAPE
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#else
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }

  // Every lane arrives for itself, since compute-sanitizer cannot see that one speaks for its warp.
  CONVSCOPE_INLINE static void arrive(unsigned barrier) {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier)
                 : "memory");
  }

  CONVSCOPE_INLINE static void await(unsigned barrier, unsigned parity) {
    asm volatile(
        "{.reg .pred done; again:"
#ifdef CONVSCOPE_WGMMA_SHAPE
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done nanosleep.u32 32;"
#endif
        "@!done bra again;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }
};

// The loads of all steps are dealt out to the loaders in turn, so small stages are filled side by
// side. A barrier tells only two laps apart, so the ring must hold a load for each loader.
struct Loader {
  int next;
  Ring ring;

  template <class Work>
  CONVSCOPE_INLINE void fill_stage(int loads, int stages, Work work) {
    CONVSCOPE_ROLLED for (; next < loads; next += kLoaderWarps) work(ring, next);
    next -= loads;
    ring.advance(stages);
  }
};

// Runs load(loader) or multiply(warp), whichever is this warp's part.
template <class Loading, class Multiplying>
CONVSCOPE_INLINE void take_part(Loading load, Multiplying multiply) {
  const int warp = warp_index();
  if (warp >= kTeams * kTeamWarps) {
#ifdef CONVSCOPE_TEAM_REGISTERS
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(CONVSCOPE_LOADER_REGISTERS));
#endif
    load(Loader{warp - kTeams * kTeamWarps});
  } else {
#ifdef CONVSCOPE_TEAM_REGISTERS
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONVSCOPE_TEAM_REGISTERS));
#endif
    multiply(warp);
  }
}

// Its arguments, `a`, are indexed where they lie, in constant memory.
#define CONVSCOPE_RING_KERNEL(name, Arguments)      \
  extern "C" __global__ __launch_bounds__(kThreads, \
                                          1) void name(const __grid_constant__ Arguments a)

// Four matrices of eight vectors. Each lane names one vector.
template <bool kTransposed>
CONVSCOPE_INLINE void load_matrices(unsigned (&words)[4], unsigned address) {
#define CONVSCOPE_LOAD_MATRICES(how)                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(address)                                                            \
               : "memory")
  if constexpr (kTransposed) {
    CONVSCOPE_LOAD_MATRICES(".trans");
  } else {
    CONVSCOPE_LOAD_MATRICES("");
  }
}

// Sixteen rows by eight columns, whose four sums are in the order that wgmma gives them too.
CONVSCOPE_INLINE void multiply_add(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8" CONVSCOPE_DEPTH ".row.col" CONVSCOPE_TYPES
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#ifdef CONVSCOPE_WGMMA_SHAPE
#define CONVSCOPE_WGMMA \
  "wgmma.mma_async.sync.aligned." CONVSCOPE_WGMMA_SHAPE CONVSCOPE_DEPTH CONVSCOPE_TYPES " "

// An operand in shared memory, of matrices of eight vectors: where it starts, and the steps to the
// next matrix along the sum and across it. All are in vectors.
struct Operand {
  unsigned low, high;

  CONVSCOPE_INLINE Operand(int start, int along, int across)
      : low((address_of(start) & 0x3ffff) / kWidestAccess | along << 16), high(across) {}
  CONVSCOPE_INLINE unsigned long long at(int offset) const {
    unsigned long long descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low + offset), "r"(high));
    return descriptor;
  }
};

// Keeps the compiler from moving a use of the sums across this point.
template <int kRows, int kSums>
CONVSCOPE_INLINE void pin(float (&sums)[kRows][kSums]) {
  CONVSCOPE_UNROLLED for (int i = 0; i < kRows * kSums; ++i) {
    asm volatile("" : "+f"(sums[i / kSums][i % kSums])::"memory");
  }
}

CONVSCOPE_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

CONVSCOPE_INLINE void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kLeftRunning>
CONVSCOPE_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeftRunning) : "memory");
}
#endif

}  // namespace convscope::tiled
#endif
