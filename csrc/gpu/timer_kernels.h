// The timer's kernels, for NVRTC alone. They follow base_kernels.h.

namespace convscope::kernels {

// A thread reads one 32-byte sector. Unlike writes, reads leave L2 with nothing to write back.
extern "C" __global__ void convscope_evict(Bits* words) {
  Bits& word = words[4 * first_index()];
  if (word == scramble(first_index())) word = 0;  // so that the read is not optimised away
}

// Touches no memory. Its blocks end at uneven times, up to 3,000 cycles after they start.
extern "C" __global__ void convscope_shuffle() {
  const long long end = clock64() + 200 * (scramble(blockIdx.x + 4096ull * gridDim.x) % 16);
  while (clock64() < end) {
  }
}

// Holds the stream until the host publishes `ticket`, or patience runs out.
extern "C" __global__ void convscope_gate(const volatile Bits* published, Bits ticket,
                                          Bits patience_ns) {
  Bits start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (*published < ticket && now - start < patience_ns);
}

}  // namespace convscope::kernels
