#include "daemon/engine/engine_thread.hpp"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include <algorithm>

#include "daemon/engine/pinning.hpp"
#include "shm/atomics.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::daemon {
namespace {

constexpr int64_t kBoardPeriodNs = 1'000'000;
constexpr int64_t kRingsPeriodNs = 10'000'000;  // It takes several cache misses for each client.

}  // namespace

Runner::Runner(core::Runtime& runtime, Board& board, std::optional<int> cpu)
    : runtime_(runtime),
      engine_(runtime.engine()),
      board_(board),
      failure_fd_(shm::checked(::eventfd(0, EFD_CLOEXEC), "cannot create an eventfd")) {
  board_.show_definitions(runtime_);
  const std::span<std::thread> shards = engine_.threads();
  thread_ = std::thread([this] { serve(); });
  try {
    if (cpu) pin(shards.empty() ? std::span(&thread_, 1) : shards, *cpu);
  } catch (...) {
    stop();
    throw;
  }
}

Runner::~Runner() { stop(); }

void Runner::stop() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
    engine_.request_stop(true);
  }
  changed_.notify_all();
  thread_.join();
  // The segments are about to go, and a GPU has them pinned. For the journal, nobody has left.
  for (const Client& client : std::exchange(clients_, {})) engine_.detach(client.port);
}

void Runner::throw_if_failed() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void Runner::ring() {
  {
    const std::scoped_lock lock(mutex_);
    is_rung_ = true;
  }
  changed_.notify_all();
}

core::Space Runner::space(const std::string& name) {
  if (const std::optional<core::Space> known = runtime_.find_space(name)) return *known;
  core::Space space = 0;
  while_paused([&](core::Runtime& runtime) {
    space = runtime.space(name);
    board_.show_definitions(runtime);
  });
  if (furnish_) furnish_(space);
  return space;
}

program::Loaded Runner::load(core::Space space, const program::Program& program, std::string_view text) {
  program::Loaded loaded;
  while_paused([&](core::Runtime& runtime) {
    // First, so that no quota counts what is unused.
    if (runtime.free_unused() > 0) board_.show_definitions(runtime);
    loaded = runtime.load(space, program, text);
    if (loaded.is_new) board_.show_definitions(runtime);
  });
  return loaded;
}

void Runner::unload(const program::Version& version) {
  while_paused([&](core::Runtime& runtime) {
    runtime.unload(version);
    runtime.free_unused();
    board_.show_definitions(runtime);
  });
}

void Runner::free_unused() {
  while_paused([&](core::Runtime& runtime) {
    if (runtime.free_unused() > 0) board_.show_definitions(runtime);
  });
}

void Runner::set_draining(bool is_draining) {
  while_paused([&](core::Runtime& runtime) {
    engine_.set_draining(is_draining);
    board_.show_counters(runtime.counters());  // So that no session that got in is missing there.
    board_.show_draining(is_draining);
  });
}

shm::Descriptor Runner::recount() {
  shm::Descriptor page;
  while_paused([&](const core::Runtime& runtime) {
    board_.show_counters(runtime.counters());
    page = board_.copy();
  });
  return page;
}

std::optional<uint32_t> Runner::attach(const Newcomer& client) {
  std::optional<uint32_t> port;
  while_paused([&](core::Runtime& runtime) {
    port = client.is_returning ? runtime.attach_again(client.space, client.id, client.segments)
                               : runtime.attach(client.space, client.id, client.segments);
    if (!port) return;
    clients_.push_back({client.segments, client.socket, *port, 0,
                        std::vector<Sampler>(client.segments.begin(), client.segments.end())});
    board_.show_client(*port, {1, client.pid, client.uid, client.space, 0, 0, shm::monotonic_ns()});
  });
  return port;
}

void Runner::detach(uint32_t port) {
  while_paused([&](core::Runtime& runtime) {
    std::erase_if(clients_, [port](const Client& client) { return client.port == port; });
    board_.show_client(port, {});
    runtime.detach(port);
  });
}

void Runner::while_paused(const std::function<void(core::Runtime&)>& change) {
  std::unique_lock lock(mutex_);
  is_pausing_ = true;
  engine_.request_stop(true);
  changed_.wait(lock, [this] { return failure_ || (!is_running_ && !owes_round_); });
  if (failure_) std::rethrow_exception(failure_);
  // The engine's thread can act on these only once the change is made, or has thrown, and the lock is free.
  engine_.request_stop(false);
  is_pausing_ = false;
  owes_round_ = true;
  changed_.notify_all();
  try {
    change(runtime_);
  } catch (const journal::DiskError&) {
    failure_ = std::current_exception();
    throw;
  }
}

void Runner::serve() {
  ::pthread_setname_np(::pthread_self(), "engine");
  ::prctl(PR_SET_TIMERSLACK, 1000);  // The default would add 50 µs to every timer and nap.
  std::unique_lock lock(mutex_);
  while (wait_for_work(lock)) {
    is_rung_ = owes_round_ = false;
    is_running_ = true;
    lock.unlock();
    std::exception_ptr failure;
    try {
      board_.show_launch();
      next_due_ns_ = runtime_.run(*this);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = failure;
    is_running_ = false;
    changed_.notify_all();
  }
  if (failure_) ::eventfd_write(failure_fd_.get(), 1);
}

bool Runner::wait_for_work(std::unique_lock<std::mutex>& lock) {
  while (!is_stopping_ && !failure_) {
    const int64_t now_ns = shm::monotonic_ns();
    if (owes_round_ || (!is_pausing_ && (is_rung_ || next_due_ns_ <= now_ns))) return true;
    update_board(now_ns);
    show_rings(now_ns);
    board_.show_parked(now_ns);
    const int64_t until_due_ns = is_pausing_ ? device::kNever : next_due_ns_ - now_ns;
    changed_.wait_for(lock, std::chrono::nanoseconds(std::min(until_due_ns, shm::kHeartbeatPeriodNs)));
  }
  return false;
}

void Runner::watch(int64_t now_ns, bool may_have_decided) {
  if (now_ns - board_updated_ns_ >= kBoardPeriodNs) update_board(now_ns);
  if (now_ns - rings_shown_ns_ >= kRingsPeriodNs) show_rings(now_ns);
  if (may_have_decided) tend_clients();
  courtesy_.after_round(now_ns, may_have_decided);
}

// Only those that have news, since each client's page costs a walk of the page tables.
void Runner::tend_clients() {
  addressed_.clear();
  const device::News news = engine_.news();
  for (Client& client : clients_) {
    if (client.tended_tails == news.of(client.port)) [[likely]]
      continue;
    uint32_t tails = 0;
    for (const shm::Segment& segment : client.segments)
      tails += shm::load(segment.decisions.tail, std::memory_order_relaxed);
    client.tended_tails = tails;
    addressed_.push_back(&client);
  }
  // Pairs with the fence in `Channel::announce_sleep`: either the client sees the decisions up to those
  // tails, or we see that it sleeps. With that, the loads need no order of their own.
  shm::full_fence();
  for (Client* client : addressed_) {
    for (Sampler& sampler : client->samplers) {
      if (const std::optional<int64_t> ns = sampler.take()) board_.add_latency(*ns);
    }
    wake_if_asleep(*client);
  }
}

void Runner::wake_if_asleep(Client& client) {
  const auto read = [](const uint32_t& word) { return shm::load(word, std::memory_order_relaxed); };
  const auto has_news = [&](const shm::Segment& segment) {
    return read(segment.decisions.tail) != read(segment.decisions.head) || read(segment.closure) != 0;
  };
  const uint32_t sleeps = read(client.segments.front().sleeps);
  if (sleeps == client.woken_from || std::ranges::none_of(client.segments, has_news)) return;
  client.woken_from = sleeps;
  shm::ring_bell(client.socket);  // The socket loop sees a hang-up too, and deals with it.
}

void Runner::update_board(int64_t now_ns) {
  board_updated_ns_ = now_ns;
  board_.show_counters(engine_.counters());
  if (const shm::Histogram* commit_time = runtime_.commit_time())
    board_.show_journal(runtime_.journal_figures(), *commit_time);
  for (Client& client : clients_) {
    for (Sampler& sampler : client.samplers) sampler.ask();
  }
}

void Runner::show_rings(int64_t now_ns) {
  rings_shown_ns_ = now_ns;
  for (const Client& client : clients_) board_.show_rings(client.port, client.segments, engine_.counters());
}

}  // namespace agentgpu::daemon
