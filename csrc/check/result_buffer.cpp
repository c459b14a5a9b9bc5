#include "check/result_buffer.h"

#include <map>
#include <mutex>

#include "core/errors.h"

namespace convscope {
namespace {

constexpr size_t kMailboxesAtOnce = 64;
// A stream queues about a thousand kernels, three for each audit.
constexpr size_t kMostMailboxes = 2048;
constexpr kernels::Bits kTicketsBeforeClearing = kernels::Bits{1} << (63 - kernels::kValueBits);

struct MailboxPool {
  std::vector<Mailbox*> free;
  size_t made = 0;
};

std::mutex mailbox_mutex;

void add_mailboxes(MailboxPool& pool) {
  if (pool.made >= kMostMailboxes) throw Refused("the GPU was too far behind the host");
  kernels::Marks* marks = nullptr;
  kernels::Report* reports = nullptr;
  check(cudaMalloc(reinterpret_cast<void**>(&marks), kMailboxesAtOnce * sizeof *marks),
        "allocating for the check");
  const cudaError_t status = cudaHostAlloc(reinterpret_cast<void**>(&reports),
                                           kMailboxesAtOnce * sizeof *reports, cudaHostAllocMapped);
  if (status != cudaSuccess) cudaFree(marks);
  check(status, "pinning memory for the check");
  for (size_t i = 0; i < kMailboxesAtOnce; ++i) {
    pool.free.push_back(new Mailbox{marks + i, reports + i});
  }
  pool.made += kMailboxesAtOnce;
}

std::shared_ptr<Mailbox> gpu_mailbox() {
  static auto& pools = *new std::map<int, MailboxPool>;
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");
  const std::lock_guard lock(mailbox_mutex);
  MailboxPool& pool = pools[device];
  if (pool.free.empty()) add_mailboxes(pool);
  Mailbox* const mailbox = pool.free.back();
  pool.free.pop_back();
  return {mailbox, [&pool](Mailbox* returned) {
            const std::lock_guard relock(mailbox_mutex);
            pool.free.push_back(returned);
          }};
}

struct HostMailbox : Mailbox {
  HostMailbox() : Mailbox{&own_marks, &own_report} {}

  kernels::Marks own_marks;
  kernels::Report own_report;
};

}  // namespace

std::shared_ptr<Mailbox> Mailbox::borrow(const Place& place) {
  const std::shared_ptr<Mailbox> mailbox =
      place.gpu ? gpu_mailbox() : std::make_shared<HostMailbox>();
  if (mailbox->ticket % kTicketsBeforeClearing == 0) {
    place.set(mailbox->marks, 0, sizeof *mailbox->marks);
    *mailbox->report = {};
    mailbox->ticket = 0;
  }
  ++mailbox->ticket;
  return mailbox;
}

}  // namespace convscope
