#include "daemon/daemon.hpp"

#include <fmt/core.h>

#include "daemon/engine/pinning.hpp"
#include "daemon/log.hpp"
#include "daemon/programs/reloader.hpp"
#include "daemon/service/supervision.hpp"
#include "daemon/socket/endpoint.hpp"
#include "daemon/socket/server.hpp"
#include "daemon/socket/socket_link.hpp"
#include "daemon/startup.hpp"
#include "daemon/ticker.hpp"

namespace agentgpu::daemon {
namespace {

struct FirstPrograms {
  std::vector<ProgramFile> files;
  std::string failure;
};

FirstPrograms first_programs(const Options& options) try {
  return {read_programs(options.programs_dir), ""};
} catch (const std::runtime_error& error) {
  // This is a restart after a GPU failure, and the journal has the programs that were running.
  if (options.recovered_from.empty()) throw;
  return {{}, error.what()};
}

// Before the first round, so that nothing is sent to a client that ended while no daemon ran.
void finish_recovery(core::Runtime& runtime, StateFolder& folder) {
  log_recovery(runtime);
  folder.expect(runtime.away());
  for (const core::Runtime::Away& ended : folder.collect_ended()) runtime.detach(ended.port);
  const shm::StatusPage::Journal figures = runtime.journal_figures();
  log(Level::kInfo,
      fmt::format("the journal in {} has {} bytes and {} sessions; {} clients may return", folder.path(),
                  figures.bytes, runtime.recovered_sessions(), figures.away_clients));
}

}  // namespace

// A GPU's shards share one thread of the host. With `--engine auto`, the CPU may be chosen and need one for
// each.
void check_engine_cpus(const Options& options) {
  if (options.engine_cpu)
    check_cpus(*options.engine_cpu, options.engine == RequestedEngine::kCuda ? 1 : options.settings.shards);
}

void run_daemon(const Options& options, const OpenGpu& open_gpu, int stop_fd) {
  std::optional<StartTimeoutExtender> extender(std::in_place);
  // Check the CPUs and take the ports before recovery, which dismisses the clients if the number of shards
  // has changed.
  check_engine_cpus(options);
  const Endpoint endpoint = claim_endpoint(options);
  auto metrics_port = options.metrics ? std::make_unique<MetricsServer>(*options.metrics) : nullptr;
  FirstPrograms programs = first_programs(options);
  announce("", options.state_dir.empty() ? "Starting the engine" : "Reading the journal");
  const auto folder = options.state_dir.empty() ? nullptr : std::make_unique<StateFolder>(options.state_dir);
  std::optional<store::Store> store;
  const auto pair = [&](const journal::StorePosition& mark) {
    return &store.emplace(folder->path(), mark).pairing();
  };
  const auto [runtime, reason] =
      start_runtime(options, open_gpu, folder ? &folder->disk() : nullptr, {.pair = pair});
  if (folder) finish_recovery(*runtime, *folder);
  std::optional<SocketLink> link;
  if (folder) link.emplace(folder->path(), endpoint.path(), options.inherited.has_value());
  const std::vector<uint64_t> expected = expected_clients(*runtime);

  const std::string_view engine = runtime->engine().name();
  StatusWriter status_writer(
      shm::status_path(endpoint.path()),
      {engine, reason, options.settings.sessions_max, folder ? folder->disk().io_name() : "",
       folder ? std::string_view(folder->path()) : "", options.recovered_from, options.settings.policy,
       options.settings.shards});
  const std::unique_ptr<MetricsServer> metrics = serve_metrics(std::move(metrics_port), status_writer.page());
  EngineThread engine_thread(*runtime, status_writer, options.engine_cpu);
  try {
    Reloader reloader(options.programs_dir, std::move(programs.files), engine_thread, status_writer);
    if (!programs.failure.empty()) reloader.fail(programs.failure);
    StoreServer store_server(
        store ? *store : store.emplace(), expected, [&engine_thread] { engine_thread.ring(); },
        core::system_wall_ns);
    Server server(endpoint.listen(options.socket_mode), engine_thread, store_server, options.users,
                  {folder.get(), folder ? folder->info() : shm::StoreInfo{}});
    const Ticker log_window(kLogWindow);
    server.watch(log_window.fd(), [&log_window] {
      if (log_window.take()) log_dropped_lines();
    });
    if (metrics) count_orphans_in(server, engine_thread);
    feed_watchdog(server, status_writer.page());
    extender.reset();
    log(Level::kInfo,
        fmt::format("listening on {}, with the {} engine: {}", endpoint.path(), engine, reason));
    if (engine == "cuda") log_tuning(options.settings.tuning);
    reloader.serve_in(server);
    server.serve(stop_fd);
    announce("STOPPING=1", "Stopping");
    log(Level::kInfo, "stopping");
    store_server.finish([&engine_thread] { engine_thread.throw_if_failed(); });
  } catch (const device::GpuError& error) {
    throw GpuLost(error.what());
  }
  engine_thread.throw_if_failed();  // In its last commit.
}

}  // namespace agentgpu::daemon
