#include "daemon/cluster/machine.hpp"

#include <fmt/core.h>
#include <sys/signalfd.h>

#include <csignal>

#include "cluster/random.hpp"
#include "daemon/cluster/election.hpp"
#include "daemon/cluster/gateway.hpp"
#include "daemon/log.hpp"
#include "daemon/poller.hpp"
#include "daemon/programs/programs_folder.hpp"
#include "daemon/service/supervision.hpp"
#include "daemon/startup.hpp"
#include "daemon/ticker.hpp"

namespace agentgpu::daemon {
namespace {

constexpr std::chrono::milliseconds kUpkeepPeriod{100};
constexpr int64_t kStuckEngineNs = 30'000'000'000;  // A commit has failed by then.

// A database that can't be used at the start is a mistake in the settings, not a failure of the journal.
std::pair<cluster::Connection, cluster::Identity> first_contact(const cluster::Url& url,
                                                                const ClusterOptions& options) try {
  cluster::Connection connection(url, {});
  const cluster::Identity identity = cluster::open_cluster(connection);
  connection.set_patience(election_patience(options));
  return {std::move(connection), identity};
} catch (const cluster::DatabaseError& error) {
  throw std::runtime_error(fmt::format("cannot join the cluster at {}", error.what()));
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

// A leader's reloader takes the signal itself. Any other machine reads its programs when it comes to lead.
void answer_hang_up() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGHUP);
  if (const timespec no_wait{}; ::sigtimedwait(&signals, nullptr, &no_wait) < 0) return;
  announce(fmt::format("RELOADING=1\nMONOTONIC_USEC={}", shm::monotonic_ns() / 1000), "Reloading programs");
  log(Level::kInfo, "SIGHUP: only the leader loads its --programs-dir");
  announce("READY=1", "Relaying to the leader");
}

void keep_up(Election& election, const shm::StatusPage& page) {
  const std::shared_ptr<Term> term = election.term();
  if (!term) answer_hang_up();
  const auto read = [](const int64_t& word) { return shm::load(word, std::memory_order_relaxed); };
  const int64_t silent_ns =
      shm::monotonic_ns() - read(page.heartbeat_ns) - read(page.cluster.clock_offset_ns);
  if (!term || !term->is_serving() || silent_ns < kStuckEngineNs) service_manager::notify("WATCHDOG=1");
}

// `port` is negative on a machine that never leads.
void serve(Election& election, Gateway& gateway, const shm::StatusPage& page, int listener, int port,
           int stop_fd) {
  enum : Poller::Token { kStop, kFailure, kClient, kPeer, kUpkeep, kLogWindowEnd };
  const Ticker upkeep(kUpkeepPeriod);
  const Ticker log_window(kLogWindow);
  Poller poller;
  poller.watch(stop_fd, kStop);
  poller.watch(election.failure_fd(), kFailure);
  poller.watch(listener, kClient);
  if (port >= 0) poller.watch(port, kPeer);
  poller.watch(upkeep.fd(), kUpkeep);
  poller.watch(log_window.fd(), kLogWindowEnd);
  for (;;) {
    for (const Poller::Token token : poller.wait(-1)) {
      if (token == kStop) return;
      if (token == kFailure) election.throw_failure();
      if (token == kClient) gateway.accept(listener);
      if (token == kPeer) election.accept(cluster::accept_peer(port));
      if (token == kUpkeep && upkeep.take()) keep_up(election, page);
      if (token == kLogWindowEnd && log_window.take()) log_dropped_lines();
    }
  }
}

}  // namespace

void run_machine(const Options& options, const OpenGpu& open_gpu, int stop_fd) {
  check_engine_cpus(options);
  if (options.recovered_from.empty()) read_programs(options.programs_dir);  // Mistakes show now.
  const Endpoint endpoint = claim_endpoint(options);
  auto metrics_port = options.metrics ? std::make_unique<MetricsServer>(*options.metrics) : nullptr;
  const cluster::Url url(options.cluster.url);
  auto [connection, identity] = first_contact(url, options.cluster);
  ClusterContext context{options, open_gpu, url, identity};

  cluster::Address address = options.cluster.address;
  if (address.host.empty()) address.host = cluster::likely_host(connection.socket());
  const shm::Descriptor port = options.cluster.may_lead ? cluster::listen_at(address) : shm::Descriptor();
  const cluster::Machine machine{cluster::random_id(), host_name(), AGENTGPU_VERSION,
                                 options.cluster.may_lead ? address.text() : ""};

  MachineStatus status(shm::status_path(endpoint.path()), url);
  const std::unique_ptr<MetricsServer> metrics = serve_metrics(std::move(metrics_port), status.page());
  LocalClients clients(endpoint.path());
  const Event wake_election;
  Upstream upstream(context, endpoint.path(), clients, status, [&wake_election] { wake_election.raise(); });
  Election election(context, std::move(connection), machine, upstream, status, wake_election);
  Gateway gateway(context, upstream, clients, status);
  const shm::Descriptor listener = endpoint.listen(options.socket_mode);
  log(Level::kInfo, fmt::format("listening on {}, in the cluster {}{}", endpoint.path(), url.shown(),
                                options.cluster.may_lead ? ", as " + machine.address : ""));
  announce("READY=1", "In the cluster " + url.shown());

  serve(election, gateway, status.page(), listener.get(), port.get(), stop_fd);
  announce("STOPPING=1", "Stopping");
  log(Level::kInfo, "stopping");
}

}  // namespace agentgpu::daemon
