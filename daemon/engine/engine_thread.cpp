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

constexpr int64_t kStatusPeriodNs = 1'000'000;
constexpr int64_t kRingsPeriodNs = 10'000'000;  // It takes several cache misses for each client.

// Beside a kernel, the thread stays alert for this long after a launch or a bell. It also does so after every
// few dozes, since only then can it time a sample.
constexpr int64_t kAlertNs = 200'000;
constexpr uint32_t kDozesPerAlert = 32;

}  // namespace

EngineThread::EngineThread(core::Runtime& runtime, StatusWriter& status_writer, std::optional<int> cpu)
    : runtime_(runtime),
      engine_(runtime.engine()),
      status_writer_(status_writer),
      failure_fd_(shm::checked(::eventfd(0, EFD_CLOEXEC), "cannot create an eventfd")) {
  status_writer_.show_definitions(runtime_);
  const std::span<std::thread> shards = engine_.threads();
  thread_ = std::thread([this] { serve(); });
  try {
    if (cpu) pin(shards.empty() ? std::span(&thread_, 1) : shards, *cpu);
  } catch (...) {
    stop();
    throw;
  }
}

EngineThread::~EngineThread() { stop(); }

void EngineThread::stop() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
    engine_.request_stop(true);
  }
  doorbells_.interrupt();
  thread_.join();
  // The segments are about to go, and a GPU has them pinned. No departure is logged, so the clients can
  // return.
  for (const Client& client : std::exchange(clients_, {})) engine_.detach(client.port);
}

void EngineThread::throw_if_failed() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void EngineThread::ring() {
  {
    const std::scoped_lock lock(mutex_);
    is_rung_ = true;
  }
  doorbells_.interrupt();
}

core::Space EngineThread::space(const std::string& name) {
  if (const std::optional<core::Space> known = runtime_.find_space(name)) return *known;
  core::Space space = 0;
  while_paused([&](core::Runtime& runtime) {
    space = runtime.space(name);
    status_writer_.show_definitions(runtime);
  });
  if (on_new_space_) on_new_space_(space);
  return space;
}

program::Loaded EngineThread::load(core::Space space, const program::Program& program,
                                   std::string_view text) {
  program::Loaded loaded;
  while_paused([&](core::Runtime& runtime) {
    // First, so that no quota counts what is unused.
    if (runtime.free_unused() > 0) status_writer_.show_definitions(runtime);
    const auto catalogs = lock_catalogs();
    loaded = runtime.load(space, program, text);
    loads_ += loaded.is_new ? 1 : 0;
    if (loaded.is_new) status_writer_.show_definitions(runtime);
  });
  return loaded;
}

void EngineThread::unload(const program::Version& version) {
  while_paused([&](core::Runtime& runtime) {
    runtime.unload(version);
    runtime.free_unused();
    status_writer_.show_definitions(runtime);
  });
}

void EngineThread::free_unused() {
  while_paused([&](core::Runtime& runtime) {
    if (runtime.free_unused() > 0) status_writer_.show_definitions(runtime);
  });
}

void EngineThread::set_draining(bool is_draining) {
  while_paused([&](core::Runtime& runtime) {
    engine_.set_draining(is_draining);
    status_writer_.show_counters(runtime.counters());  // So that no session that got in is missing there.
    status_writer_.show_draining(is_draining);
  });
}

void EngineThread::count_orphans() {
  while_paused([&](const core::Runtime&) { engine_.count_orphans(); });
}

shm::Descriptor EngineThread::recount() {
  shm::Descriptor page;
  while_paused([&](const core::Runtime& runtime) {
    status_writer_.show_counters(runtime.counters());
    page = status_writer_.copy();
  });
  return page;
}

std::optional<uint32_t> EngineThread::attach(const NewClient& client) {
  std::optional<uint32_t> port;
  while_paused([&](core::Runtime& runtime) {
    port = client.is_returning ? runtime.attach_again(client.space, client.id, client.segments)
                               : runtime.attach(client.space, client.id, client.segments);
    if (!port) return;
    try {
      doorbells_.add(*port, client.socket, client.segments);
    } catch (...) {
      runtime.detach(*port);  // The caller's segments are about to go.
      throw;
    }
    clients_.push_back({client.segments, client.socket, *port, 0,
                        std::vector<LatencySampler>(client.segments.begin(), client.segments.end())});
    status_writer_.show_client(*port, {1, client.pid, client.uid, client.space, 0, 0, shm::monotonic_ns()});
  });
  return port;
}

void EngineThread::detach(uint32_t port) {
  while_paused([&](core::Runtime& runtime) {
    std::erase_if(clients_, [port](const Client& client) { return client.port == port; });
    doorbells_.remove(port);
    status_writer_.show_client(port, {});
    runtime.detach(port);
  });
}

void EngineThread::while_paused(const std::function<void(core::Runtime&)>& change) {
  std::unique_lock lock(mutex_);
  is_pausing_ = true;
  engine_.request_stop(true);
  if (is_running_) doorbells_.interrupt();  // It may be dozing.
  stopped_running_.wait(lock, [this] { return failure_ || (!is_running_ && !owes_round_); });
  if (failure_) std::rethrow_exception(failure_);
  // The engine's thread can act on these only once the change is made, or has thrown, and the lock is free.
  engine_.request_stop(false);
  is_pausing_ = false;
  owes_round_ = true;
  doorbells_.interrupt();
  try {
    change(runtime_);
  } catch (const journal::DiskError&) {
    failure_ = std::current_exception();
    throw;
  }
}

void EngineThread::serve() {
  ::pthread_setname_np(::pthread_self(), "engine");
  ::prctl(PR_SET_TIMERSLACK, 1000);  // The default would add 50 µs to every nap.
  std::unique_lock lock(mutex_);
  try {
    while (wait_for_work(lock)) {
      is_rung_ = owes_round_ = false;
      is_running_ = true;
      lock.unlock();
      status_writer_.show_launch();
      next_due_ns_ = runtime_.run(*this);
      lock.lock();
      is_running_ = false;
      stopped_running_.notify_all();
    }
  } catch (...) {
    if (!lock.owns_lock()) lock.lock();
    failure_ = std::current_exception();
    stopped_running_.notify_all();
  }
  if (failure_) ::eventfd_write(failure_fd_.get(), 1);
}

bool EngineThread::wait_for_work(std::unique_lock<std::mutex>& lock) {
  for (bool has_slept = false; !is_stopping_ && !failure_; has_slept = true) {
    const int64_t now_ns = shm::monotonic_ns();
    if (owes_round_ || (!is_pausing_ && (is_rung_ || next_due_ns_ <= now_ns))) {
      // The page is as it was when the engine parked, so the first decision need not wait for an update.
      if (has_slept) status_updated_ns_ = rings_shown_ns_ = now_ns;
      alert_until_ns_ = now_ns + kAlertNs;
      return true;
    }
    update_status(now_ns);
    show_rings(now_ns);
    status_writer_.show_parked(now_ns);
    const int64_t until_ns =
        std::min(is_pausing_ ? device::kNever : next_due_ns_, now_ns + shm::kHeartbeatPeriodNs);
    lock.unlock();
    doorbells_.sleep_until(until_ns);
    lock.lock();
    is_rung_ |= doorbells_.answer();
  }
  return false;
}

void EngineThread::watch(int64_t now_ns, bool may_have_decided) {
  if (may_have_decided) notify_clients();
  if (now_ns - status_updated_ns_ >= kStatusPeriodNs) update_status(now_ns);
  if (now_ns - rings_shown_ns_ >= kRingsPeriodNs) {
    show_rings(now_ns);
    doorbells_.look();  // An engine that never parks must still drop a client that writes rubbish.
    answer_doorbells();
  }
  yield_policy_.after_round(now_ns, may_have_decided);
}

// A client that polls for its decisions needs nothing of this thread, and one that goes to sleep rings first.
bool EngineThread::doze() {
  const int64_t now_ns = shm::monotonic_ns();
  if (now_ns < alert_until_ns_) return false;
  const bool may_doze = announce_doze();
  if (may_doze) {
    doorbells_.sleep_until(now_ns + device::kDozeNs);
    answer_doorbells();
  }
  for (Client& client : clients_) {
    shm::store(client.segments.front().dozing, 0U, std::memory_order_relaxed);
    // These would measure the doze.
    if (may_doze) std::ranges::for_each(client.samplers, &LatencySampler::take);
  }
  if (!may_doze || dozes_ % kDozesPerAlert == 0) alert_until_ns_ = shm::monotonic_ns() + kAlertNs;
  return may_doze;
}

// Returns false if a client is asleep already.
bool EngineThread::announce_doze() {
  const auto is_asleep = [](const Client& client) {
    return shm::load(client.segments.front().sleeps, std::memory_order_relaxed) != client.woken_from;
  };
  if (std::ranges::any_of(clients_, is_asleep)) return false;
  ++dozes_;
  for (Client& client : clients_) shm::store(client.segments.front().dozing, 1U, std::memory_order_relaxed);
  // Pairs with the fence in `Channel::announce_sleep`: either we see the client's count, or it sees our flag.
  shm::full_fence();
  return std::ranges::none_of(clients_, is_asleep);
}

// While the engine runs. A bell may be for a team that is about to leave, so it counts for the next launch.
void EngineThread::answer_doorbells() {
  if (!doorbells_.answer()) return;
  alert_until_ns_ = shm::monotonic_ns() + kAlertNs;
  const std::scoped_lock lock(mutex_);
  is_rung_ = true;
}

// Skips the clients without new decisions, since touching a client's page costs a walk of the page tables.
void EngineThread::notify_clients() {
  with_news_.clear();
  const device::News news = engine_.news();
  for (Client& client : clients_) {
    if (client.notified_tails == news.of(client.port)) [[likely]]
      continue;
    uint32_t tails = 0;
    for (const shm::Segment& segment : client.segments)
      tails += shm::load(segment.decisions.tail, std::memory_order_relaxed);
    client.notified_tails = tails;
    with_news_.push_back(&client);
  }
  // Pairs with the fence in `Channel::announce_sleep`: either the client sees the decisions up to those
  // tails, or we see that it sleeps. With that, the loads need no order of their own.
  shm::full_fence();
  for (Client* client : with_news_) {
    for (LatencySampler& sampler : client->samplers) {
      if (const std::optional<int64_t> ns = sampler.take()) status_writer_.add_latency(*ns);
    }
    wake_if_asleep(*client);
  }
}

void EngineThread::wake_if_asleep(Client& client) {
  const auto read = [](const uint32_t& word) { return shm::load(word, std::memory_order_relaxed); };
  const auto has_news = [&](const shm::Segment& segment) {
    return read(segment.decisions.tail) != read(segment.decisions.head) || read(segment.closure) != 0;
  };
  const uint32_t sleeps = read(client.segments.front().sleeps);
  if (sleeps == client.woken_from || std::ranges::none_of(client.segments, has_news)) return;
  client.woken_from = sleeps;
  shm::ring_bell(client.socket);  // The socket loop sees a hang-up too, and deals with it.
}

void EngineThread::update_status(int64_t now_ns) {
  status_updated_ns_ = now_ns;
  status_writer_.show_counters(engine_.counters());
  if (const shm::Histogram* commit_time = runtime_.commit_time())
    status_writer_.show_journal(runtime_.journal_figures(), *commit_time);
  for (Client& client : clients_) {
    for (LatencySampler& sampler : client.samplers) sampler.ask();
  }
}

void EngineThread::show_rings(int64_t now_ns) {
  rings_shown_ns_ = now_ns;
  for (const Client& client : clients_)
    status_writer_.show_rings(client.port, client.segments, engine_.counters());
}

}  // namespace agentgpu::daemon
