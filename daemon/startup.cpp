#include "daemon/startup.hpp"

#include <fmt/core.h>

#include "daemon/log.hpp"
#include "daemon/ticker.hpp"
#include "device/cpu/cpu_backend.hpp"

namespace agentgpu::daemon {
namespace {

constexpr std::chrono::seconds kOrphanCountPeriod{3};

}  // namespace

Endpoint claim_endpoint(const Options& options) {
  if (!options.inherited) return Endpoint(shm::listening_path(options.socket));
  const std::string& path = options.inherited->path;
  if (options.socket_mode != kUsualSocketMode || (!options.socket.empty() && options.socket != path)) {
    log(Level::kWarning,
        fmt::format("--socket and --socket-mode have no effect: the socket unit decides, and gave {}", path));
  }
  return Endpoint(*options.inherited);
}

Started start_runtime(const Options& options, const OpenGpu& open_gpu, journal::Disk* disk,
                      core::Options wanted) {
  wanted.engine = options.settings;
  wanted.compaction = options.compaction;
  wanted.quota_of = [&options](const std::string& space) {
    return options.users.quota_of(space, options.settings.sessions_max);
  };
  const auto start_on = [&](EngineChoice choice) {
    return Started{std::make_unique<core::Runtime>(std::move(choice.backend), wanted, disk), choice.reason};
  };
  if (options.shuns_gpu)
    return start_on({device::make_cpu_backend(), "the GPU failed twice: " + options.recovered_from});
  try {
    return start_on(
        choose_engine(options.engine, open_gpu, {options.settings, disk != nullptr}, options.gpu_patience));
  } catch (const device::GpuError& error) {  // It has no room for the table, say.
    if (options.engine != RequestedEngine::kAuto) throw;
    return start_on({device::make_cpu_backend(), error.what()});
  }
}

void log_recovery(const core::Runtime& runtime) {
  if (const auto& torn = runtime.torn_tail()) {
    log(Level::kWarning,
        fmt::format("cut a torn tail of {} bytes from {}, offset {}; after a crash that is an unfinished "
                    "write, but if the file was cut short or damaged, decisions may be lost",
                    torn->bytes, torn->path, torn->offset));
  }
  if (const size_t clients = runtime.dismissed_clients()) {
    log(Level::kWarning,
        fmt::format(
            "the number of shards has changed, so {} clients must connect anew; the sessions are kept",
            clients));
  }
  if (const size_t finals = runtime.evicted_finals())
    log(Level::kWarning,
        fmt::format("the table is full, so the oldest final sessions are forgotten for good: {}", finals));
}

void log_tuning(const device::Tuning& tuning) {
  for (const auto& [name, is_on] : tuning_names()) {
    if (!(tuning.*is_on)) log(Level::kInfo, "the kernel runs without " + name);
  }
}

std::vector<uint64_t> expected_clients(const core::Runtime& runtime) {
  std::vector<uint64_t> ids;
  for (const core::Runtime::Away& client : runtime.away()) ids.push_back(client.id);
  return ids;
}

std::unique_ptr<MetricsServer> serve_metrics(std::unique_ptr<MetricsServer> metrics,
                                             const shm::StatusPage& page) {
  if (!metrics) return nullptr;
  metrics->show(page);
  log(Level::kInfo, "serving metrics at " + metrics->url());
  return metrics;
}

void count_orphans_in(Server& server, EngineThread& engine_thread) {
  const auto ticker = std::make_shared<Ticker>(kOrphanCountPeriod);
  server.watch(ticker->fd(), [ticker, &engine_thread] {
    if (ticker->take()) engine_thread.count_orphans();
  });
}

}  // namespace agentgpu::daemon
