#include "daemon/daemon.hpp"

#include <fmt/core.h>

#include "daemon/engine/pinning.hpp"
#include "daemon/log.hpp"
#include "daemon/programs/reloader.hpp"
#include "daemon/service/supervision.hpp"
#include "daemon/socket/endpoint.hpp"
#include "daemon/socket/server.hpp"
#include "daemon/socket/socket_link.hpp"
#include "daemon/ticker.hpp"
#include "device/cpu/cpu_backend.hpp"

namespace agentgpu::daemon {
namespace {

constexpr std::chrono::seconds kOrphanCountPeriod{3};

struct Started {
  std::unique_ptr<core::Runtime> runtime;
  std::string engine_reason;
};

struct FirstPrograms {
  std::vector<ProgramFile> files;
  std::string failure;
};

Endpoint claim_endpoint(const Options& options) {
  if (!options.inherited) return Endpoint(shm::listening_path(options.socket));
  const std::string& path = options.inherited->path;
  if (options.socket_mode != kUsualSocketMode || (!options.socket.empty() && options.socket != path)) {
    log(Level::kWarning,
        fmt::format("--socket and --socket-mode have no effect: the socket unit decides, and gave {}", path));
  }
  return Endpoint(*options.inherited);
}

FirstPrograms first_programs(const Options& options) try {
  return {read_programs(options.programs_dir), ""};
} catch (const std::runtime_error& error) {
  // This is a restart after a GPU failure, and the journal has the programs that were running.
  if (options.recovered_from.empty()) throw;
  return {{}, error.what()};
}

// With a folder, this opens `store` too, once the journal has said which one that must be.
Started start_runtime(const Options& options, const OpenGpu& open_gpu, const StateFolder* folder,
                      std::optional<store::Store>& store) {
  journal::Disk* const disk = folder != nullptr ? &folder->disk() : nullptr;
  const auto pair = [folder, &store](const journal::StorePosition& mark) {
    return &store.emplace(folder->path(), mark).pairing();
  };
  const auto start_on = [&](EngineChoice choice) {
    const auto quota_of = [&options](const std::string& space) {
      return options.users.quota_of(space, options.settings.sessions_max);
    };
    const core::Options wanted{
        .engine = options.settings, .quota_of = quota_of, .compaction = options.compaction, .pair = pair};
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

// Before the first round, so that nothing is sent to a client that ended while no daemon ran.
void finish_recovery(core::Runtime& runtime, StateFolder& folder) {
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
  folder.expect(runtime.away());
  for (const core::Runtime::Away& ended : folder.collect_ended()) runtime.detach(ended.port);
  const shm::StatusPage::Journal figures = runtime.journal_figures();
  log(Level::kInfo,
      fmt::format("the journal in {} has {} bytes and {} sessions; {} clients may return", folder.path(),
                  figures.bytes, runtime.recovered_sessions(), figures.away_clients));
}

std::vector<uint64_t> expected_clients(const core::Runtime& runtime) {
  std::vector<uint64_t> ids;
  for (const core::Runtime::Away& client : runtime.away()) ids.push_back(client.id);
  return ids;
}

void log_tuning(const device::Tuning& tuning) {
  for (const auto& [name, is_on] : tuning_names()) {
    if (!(tuning.*is_on)) log(Level::kInfo, "the kernel runs without " + name);
  }
}

std::unique_ptr<MetricsServer> serve_metrics(std::unique_ptr<MetricsServer> metrics,
                                             const StatusWriter& status_writer) {
  if (!metrics) return nullptr;
  metrics->show(status_writer.page());
  log(Level::kInfo, "serving metrics at " + metrics->url());
  return metrics;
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
  const auto [runtime, reason] = start_runtime(options, open_gpu, folder.get(), store);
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
  const std::unique_ptr<MetricsServer> metrics = serve_metrics(std::move(metrics_port), status_writer);
  EngineThread engine_thread(*runtime, status_writer, options.engine_cpu);
  try {
    Reloader reloader(options.programs_dir, std::move(programs.files), engine_thread, status_writer);
    if (!programs.failure.empty()) reloader.fail(programs.failure);
    StoreServer store_server(store ? *store : store.emplace(), expected,
                             [&engine_thread] { engine_thread.ring(); });
    Server server(endpoint.listen(options.socket_mode), engine_thread, store_server, options.users,
                  folder.get());
    const Ticker log_window(kLogWindow);
    server.watch(log_window.fd(), [&log_window] {
      if (log_window.take()) log_dropped_lines();
    });
    const Ticker orphan_count(kOrphanCountPeriod);
    if (metrics) {
      server.watch(orphan_count.fd(), [&orphan_count, &engine_thread] {
        if (orphan_count.take()) engine_thread.count_orphans();
      });
    }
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
