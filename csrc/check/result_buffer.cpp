#include "check/result_buffer.h"

#include <map>
#include <mutex>

#include "core/errors.h"

namespace convscope {
namespace {

constexpr size_t kBuffersAtOnce = 64;
// A stream queues about a thousand kernels, three for each live check.
constexpr size_t kMostBuffers = 2048;
constexpr kernels::Bits kTicketsBeforeClearing = kernels::Bits{1} << (63 - kernels::kValueBits);

struct BufferPool {
  std::vector<ResultBuffer*> free;
  size_t made = 0;
};

std::mutex buffer_mutex;

void add_buffers(BufferPool& pool) {
  if (pool.made >= kMostBuffers) throw Refused("the GPU was too far behind the host");
  kernels::Marks* marks = nullptr;
  kernels::Report* reports = nullptr;
  check(cudaMalloc(reinterpret_cast<void**>(&marks), kBuffersAtOnce * sizeof *marks),
        "allocating for the check");
  const cudaError_t status = cudaHostAlloc(reinterpret_cast<void**>(&reports),
                                           kBuffersAtOnce * sizeof *reports, cudaHostAllocMapped);
  if (status != cudaSuccess) cudaFree(marks);
  check(status, "pinning memory for the check");
  for (size_t i = 0; i < kBuffersAtOnce; ++i) {
    pool.free.push_back(new ResultBuffer{marks + i, reports + i});
  }
  pool.made += kBuffersAtOnce;
}

std::shared_ptr<ResultBuffer> gpu_buffer() {
  static auto& pools = *new std::map<int, BufferPool>;
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");
  const std::lock_guard lock(buffer_mutex);
  BufferPool& pool = pools[device];
  if (pool.free.empty()) add_buffers(pool);
  ResultBuffer* const buffer = pool.free.back();
  pool.free.pop_back();
  return {buffer, [&pool](ResultBuffer* returned) {
            const std::lock_guard relock(buffer_mutex);
            pool.free.push_back(returned);
          }};
}

struct HostBuffer : ResultBuffer {
  HostBuffer() : ResultBuffer{&own_marks, &own_report} {}

  kernels::Marks own_marks;
  kernels::Report own_report;
};

}  // namespace

std::shared_ptr<ResultBuffer> ResultBuffer::borrow(const Place& place) {
  const std::shared_ptr<ResultBuffer> buffer =
      place.gpu ? gpu_buffer() : std::make_shared<HostBuffer>();
  if (buffer->ticket % kTicketsBeforeClearing == 0) {
    place.set(buffer->marks, 0, sizeof *buffer->marks);
    *buffer->report = {};
    buffer->ticket = 0;
  }
  ++buffer->ticket;
  return buffer;
}

}  // namespace convscope
