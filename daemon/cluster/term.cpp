#include "daemon/cluster/term.hpp"

#include <fmt/core.h>
#include <pthread.h>

#include "cluster/database/journal_table.hpp"
#include "cluster/database/membership.hpp"
#include "cluster/database/page_table.hpp"
#include "cluster/transfer.hpp"
#include "daemon/cluster/peer_server.hpp"
#include "daemon/log.hpp"
#include "daemon/programs/reloader.hpp"
#include "daemon/startup.hpp"

namespace agentgpu::daemon {
namespace {

// The folder was checked at the start, and a mistake made there since must not keep the cluster from a
// leader.
std::pair<std::vector<ProgramFile>, std::string> programs_or_failure(const std::string& folder) try {
  return {read_programs(folder), ""};
} catch (const std::runtime_error& error) {
  return {{}, error.what()};
}

}  // namespace

Term::Term(const ClusterContext& context, const Start& start, const Event& has_ended)
    : context_(context), start_(start), held_until_ns_(start.held_until_ns) {
  thread_ = std::thread([this, &has_ended] {
    ::pthread_setname_np(::pthread_self(), "leader");
    try {
      lead_while_leased();
    } catch (...) {
      failure_ = std::current_exception();
    }
    is_over_ = true;
    has_ended.raise();
  });
}

Term::~Term() {
  stop();
  thread_.join();
}

void Term::accept(shm::Descriptor socket) {
  const std::scoped_lock lock(peers_mutex_);
  if (peers_ != nullptr) peers_->accept(std::move(socket));
}

bool Term::is_serving() {
  const std::scoped_lock lock(peers_mutex_);
  return peers_ != nullptr;
}

void Term::throw_if_failed() const {
  if (failure_) std::rethrow_exception(failure_);
}

// Reads are not fenced. To a leader that has been paused, what its successor has written looks like damage.
void Term::lead_while_leased() try { lead(); } catch (const journal::DiskError&) {
  throw;
} catch (const GpuLost&) {
  throw;
} catch (const std::runtime_error&) {
  cluster::Connection connection(context_.url, {});
  if (cluster::read_lease(connection).token == token()) throw;
  throw cluster::DatabaseError("another machine has taken the lease");
}

void Term::lead() {
  Options options = context_.options;
  const auto date_ns = [this] { return context_.clock.date_ns(); };
  options.settings.first_run =
      date_ns() / 1000;  // As after a restart, so that lost numbers don't come again.
  const auto is_held = [this] { return this->is_held(); };
  const auto connect = [&] { return cluster::Connection(context_.url, {.is_wanted = is_held}); };
  const std::unique_ptr<journal::Disk> disk = cluster::open_journal_table(connect(), token());
  cluster::refuse_unfinished_import(*disk);
  cluster::PageTable pages(connect(), token());
  std::optional<store::Store> store;
  std::vector<cluster::TermStart> history;
  const auto pair = [&](const journal::StorePosition& mark) {
    journal::Pairing& pairing = store.emplace(pages, mark).pairing();
    cluster::Connection connection = connect();
    history =
        cluster::record_term(connection, token(), {mark.blocks, pairing.store_commits - 1});  // Less its own.
    return &pairing;
  };
  const auto [runtime, reason] =
      start_runtime(options, context_.open_gpu, disk.get(), {.wall_ns = date_ns, .pair = pair});
  log_recovery(*runtime);

  const std::string_view engine = runtime->engine().name();
  const shm::Descriptor status_file = shm::create_memfd("agentgpu-status", sizeof(shm::StatusPage));
  StatusWriter status_writer(status_file,
                             {engine, reason, options.settings.sessions_max, disk->io_name(), disk->path(),
                              options.recovered_from, options.settings.policy, options.settings.shards});
  const std::vector<uint64_t> expected = expected_clients(*runtime);
  log(Level::kInfo,
      fmt::format("leading, with {} sessions and {} clients that may return, on the {} engine: {}",
                  runtime->recovered_sessions(), expected.size(), engine, reason));
  if (engine == "cuda") log_tuning(options.settings.tuning);
  EngineThread engine_thread(*runtime, status_writer, options.engine_cpu);
  try {
    auto [programs, failure] = programs_or_failure(options.programs_dir);
    Reloader reloader(options.programs_dir, std::move(programs), engine_thread, status_writer);
    if (!failure.empty()) reloader.fail(failure);
    StoreServer store_server(
        *store, expected, [&engine_thread] { engine_thread.ring(); }, date_ns);
    const shm::StoreInfo info{shm::StoreInfo::kCluster, static_cast<uint64_t>(context_.identity.id), 0};
    Server server({}, engine_thread, store_server, options.users, {.info = info});
    count_orphans_in(server, engine_thread);  // Any machine may be serving metrics.
    reloader.serve_in(server);
    PeerServer peers(context_, {history, start_.last_lease_ms, is_held, store->pairing(), status_file.get()},
                     server, engine_thread, store_server);
    serve(server, peers);
  } catch (const device::GpuError& error) {
    throw GpuLost(error.what());
  }
  engine_thread.throw_if_failed();
}

void Term::serve(Server& server, PeerServer& peers) {
  const auto publish = [this](PeerServer* serving) {
    const std::scoped_lock lock(peers_mutex_);
    peers_ = serving;
    if (serving == nullptr) ends_by_ns_ = shm::monotonic_ns() + context_.options.cluster.lease_ms * 1'000'000;
  };
  publish(&peers);
  try {
    server.serve(stop_.fd());
  } catch (...) {
    publish(nullptr);
    throw;
  }
  publish(nullptr);
}

}  // namespace agentgpu::daemon
