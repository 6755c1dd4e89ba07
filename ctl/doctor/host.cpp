// What the kernel allows the daemon or, where none runs, one that this shell would start.
#include <fmt/core.h>
#include <linux/io_uring.h>
#include <sys/syscall.h>

#include <fstream>

#include "ctl/doctor/checks.hpp"
#include "ctl/output/text.hpp"
#include "ctl/output/units.hpp"
#include "shm/descriptor.hpp"
#include "shm/segment.hpp"

namespace agentgpu::ctl::doctor {
namespace {

using enum Grade;

// Some kernels count io_uring's rings against the limit. The daemon's take under a third of this.
constexpr rlim_t kLockedBytesMin = 1 << 20;
// One for each client, and room for those that are connecting.
constexpr rlim_t kOpenFilesMin = 2 * limits::kClients;

Finding locked_memory(const DaemonFacts& facts, rlim_t bytes) {
  const bool is_unlimited = bytes == RLIM_INFINITY;
  const std::string text =
      fmt::format("{} may lock {}", facts.whose(), is_unlimited ? "any amount" : brief_bytes(bytes));
  const std::string how =
      "set LimitMEMLOCK=infinity in the unit, `ulimit -l`, or Docker's --ulimit memlock=-1";
  if (bytes < kLockedBytesMin)
    return {"locked_memory", kWarning, text + ", too little for io_uring on some kernels", how};
  const size_t client_bytes = sizeof(shm::Segment) * (facts.status ? facts.status->shards : 1);
  if (facts.is_on_gpu() && bytes < limits::kClients * client_bytes) {
    return {"locked_memory", kNote,
            fmt::format("{}, and the GPU pins {} for each client", text, brief_bytes(client_bytes)),
            "if clients are refused with 'cannot pin shared memory', " + how};
  }
  return {"locked_memory", kOk, text};
}

// The daemon raises its soft limit to this.
Finding open_files(const DaemonFacts& facts, rlim_t most) {
  const std::string text = fmt::format("{} may open {}", facts.whose(), counted(most, "file"));
  if (most >= kOpenFilesMin) return {"open_files", kOk, text};
  return {"open_files", kWarning, fmt::format("{}, too few for {} clients", text, grouped(limits::kClients)),
          fmt::format("raise the hard limit to {} or more: LimitNOFILE= in the unit, or `ulimit -n`",
                      kOpenFilesMin)};
}

// Shards spin, and so take the time of whichever thread shares their CPU.
Finding cpus_for(const DaemonFacts& facts, uint32_t shards) {
  const uint32_t cpus = facts.cpus();
  const std::string text = fmt::format("{} shards have {}", shards, counted(cpus, "CPU"));
  if (cpus > shards) return {"shards", kOk, text};
  return {"shards", kWarning, text + ", and need one each and one more",
          "lower `shards`, or give the daemon more CPUs"};
}

bool can_use_io_uring() {
  io_uring_params parameters{};
  return shm::Descriptor(static_cast<int>(::syscall(SYS_io_uring_setup, 1, &parameters))).get() >= 0;
}

std::string io_uring_advice(const DaemonFacts& facts) {
  int disabled = 0;
  std::ifstream("/proc/sys/kernel/io_uring_disabled") >> disabled;
  if (disabled != 0) return "set the sysctl kernel.io_uring_disabled to 0";
  if (facts.has_seccomp_filter())
    return "allow the io_uring calls in its seccomp filter: SystemCallFilter=, or the container's profile";
  return "use a kernel that has it, and see the locked-memory limit";
}

Finding io_uring_use(const DaemonFacts& facts) {
  const std::optional<shm::Snapshot>& status = facts.status;
  const std::string_view who = status ? "the daemon" : "this shell";
  if (status && status->cluster) return {"io_uring", kOk, "a machine of a cluster has no use for it"};
  if (status && !status->journal) return {"io_uring", kOk, "the daemon has no journal, and so no use for it"};
  const bool has_it = status ? status->journal->io == "io_uring" : can_use_io_uring();
  if (has_it) return {"io_uring", kOk, fmt::format("{} {} it", who, status ? "uses" : "may use")};
  return {"io_uring", kNote, fmt::format("{} is refused it; plain writes take its place", who),
          "all works without it; to have it, " + io_uring_advice(facts)};
}

}  // namespace

Findings check_host(const DaemonFacts& facts, const DoctorOptions& /*options*/) {
  Findings findings{io_uring_use(facts)};
  if (const auto limit = facts.limit("Max locked memory"))
    findings.push_back(locked_memory(facts, limit->rlim_cur));
  if (const auto limit = facts.limit("Max open files"))
    findings.push_back(open_files(facts, limit->rlim_max));
  if (facts.pid && facts.status && facts.status->shards > 1 && !facts.is_on_gpu())
    findings.push_back(cpus_for(facts, facts.status->shards));
  return findings;
}

}  // namespace agentgpu::ctl::doctor
