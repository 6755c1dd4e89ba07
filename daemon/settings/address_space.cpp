#include "daemon/settings/address_space.hpp"

#include <fmt/core.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <stdexcept>

#include "daemon/log.hpp"

namespace agentgpu::daemon {
namespace {

constexpr size_t kMiB = 1 << 20;
// For threads' stacks, clients' rings, the journal's buffers and the heap.
constexpr size_t kSpareBytes = 512 * kMiB;
constexpr size_t kSpareBytesPerShard = 16 * kMiB;

// Each size of record reserves a pool once a program uses it, and a load that finds no room is refused. These
// count pools of the largest size, each of which is as large as several usual ones.
constexpr uint32_t kLargestPoolsNeeded = 1;
constexpr uint32_t kLargestPoolsByDefault = 2;

size_t bytes_in_use() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * static_cast<size_t>(::sysconf(_SC_PAGESIZE));
}

// Halves the table until it fits. 0 if none does.
uint32_t fitting_sessions(device::Settings settings, uint32_t pools, size_t room) {
  while (settings.sessions_max > 0 && device::Engine::address_space(settings, pools) > room)
    settings.sessions_max /= 2;
  return settings.sessions_max;
}

}  // namespace

void fit_address_space(Options& options) {
  rlimit limit{};
  ::getrlimit(RLIMIT_AS, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return;
#ifdef M_ARENA_MAX
  ::mallopt(M_ARENA_MAX, 1);  // Or glibc reserves 64 MiB for each thread that allocates.
#endif

  device::Settings& settings = options.settings;
  const size_t left = limit.rlim_cur - std::min<size_t>(bytes_in_use(), limit.rlim_cur);
  const size_t spare = std::min(kSpareBytes + settings.shards * kSpareBytesPerShard, left / 2);
  const uint32_t pools = options.is_table_size_given ? kLargestPoolsNeeded : kLargestPoolsByDefault;
  const uint32_t sessions = fitting_sessions(settings, pools, left - spare);
  if (sessions == settings.sessions_max) return;

  const std::string cause =
      fmt::format("the address space is limited to {} MiB (ulimit -v)", limit.rlim_cur / kMiB);
  if (sessions == 0) throw std::runtime_error(cause + ", which is too little for any session table");
  if (options.is_table_size_given) {
    throw std::runtime_error(fmt::format("{}, which is too little for --max-sessions {}; {} would fit", cause,
                                         settings.sessions_max, sessions));
  }
  log(Level::kWarning,
      fmt::format("{}, so the table holds {} sessions and not {}", cause, sessions, settings.sessions_max));
  settings.sessions_max = sessions;
}

}  // namespace agentgpu::daemon
