#include "device/engine.hpp"

#include <algorithm>
#include <bit>
#include <random>
#include <stdexcept>

#include "shm/atomics.hpp"

namespace agentgpu::device {
namespace {

static_assert(uint64_t{kPools} * limits::kSessions <= kFirstListRef, "refs of sessions and lists are apart");

class NoWatcher final : public Watcher {
  void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override {}
};

constexpr uint64_t whole_timer_nodes(uint64_t children) {
  return (children + kTimerFanOut - 1) / kTimerFanOut;
}

}  // namespace

template <typename T>
T* Engine::allocate(size_t count) {
  return static_cast<T*>(memory_.emplace_back(backend_->allocate(count * sizeof(T))).get());
}

template <typename T>
T* Engine::copy_of(const std::vector<T>& items, std::vector<Memory>& owner) {
  if (items.empty()) return nullptr;
  void* const copy = owner.emplace_back(backend_->allocate(items.size() * sizeof(T))).get();
  backend_->upload(copy, items.data(), items.size() * sizeof(T));
  return static_cast<T*>(copy);
}

Engine::Engine(std::unique_ptr<Backend> backend, const Settings& settings)
    : backend_(std::move(backend)), clients_(limits::kClients), pools_(kPools) {
  if (settings.sessions_max < 1 || settings.sessions_max > limits::kSessions) {
    throw std::invalid_argument("a table holds 1 to " + std::to_string(limits::kSessions) + " sessions");
  }
  shard_.sessions_max = settings.sessions_max;
  shard_.slot_bits = std::max<uint32_t>(std::bit_width(settings.sessions_max - 1), kTimerFanOutBits);
  shard_.bucket_count = (settings.sessions_max + Bucket::kSessions - 1) / Bucket::kSessions;
  shard_.retention_ns = arithmetic::multiply(settings.retention_ms, kNsPerMs);
  shard_.park_after_ns = settings.park_after_ns;
  std::random_device entropy;
  std::uniform_int_distribution<uint64_t> any;
  shard_.hash_seed = {any(entropy), any(entropy)};

  shard_.buckets = allocate<Bucket>(shard_.bucket_count);
  shard_.pools = allocate<Pool>(kPools);
  shard_.roster = allocate<Attachment>(limits::kClients);
  shard_.polled = allocate<uint16_t>(limits::kClients);
  shard_.ports = allocate<Port>(limits::kClients);
  shard_.scratch = allocate<Scratch>();
  shard_.route_counters = allocate<shm::RouteCounters>(limits::kRoutes);
  shard_.tables.newest = allocate<uint16_t>(limits::kNames);
  allocate_timer_tree();

  std::vector<Links> empty_lists;
  for (Ref ref = kFirstListRef; ref < kFirstListRef + kLists; ++ref) empty_lists.push_back({ref, ref});
  shard_.lists = copy_of(empty_lists, memory_);

  State state{};
  state.next_expiry_ns = kNever;
  state.last_run = settings.first_run - 1;
  shard_.state = copy_of(std::vector{state}, memory_);

  shard_.control =
      static_cast<Control*>(memory_.emplace_back(backend_->share(control_.get(), sizeof(Control))).get());
  shard_.counters = static_cast<shm::Counters*>(
      memory_.emplace_back(backend_->share(counters_.get(), sizeof(shm::Counters))).get());
}

void Engine::allocate_timer_tree() {
  uint64_t nodes = uint64_t{kPools} << shard_.slot_bits;
  do {
    nodes = whole_timer_nodes(nodes);
    shard_.timer_levels.at(shard_.timer_level_count++) =
        allocate<uint64_t>(whole_timer_nodes(nodes) * kTimerFanOut);
  } while (nodes > 1);
}

void Engine::set_tables(const Tables& tables) {
  add_pools(tables);
  std::vector<Memory> memory;
  shard_.tables = {copy_of(tables.code, memory),     copy_of(tables.route_code, memory),
                   copy_of(tables.dispatch, memory), copy_of(tables.states, memory),
                   copy_of(tables.events, memory),   copy_of(tables.vars, memory),
                   copy_of(tables.versions, memory), copy_of(tables.newest, memory)};
  table_memory_ = std::move(memory);
}

// Any pool can hold the whole table, so room that one program's sessions free serves every other.
void Engine::add_pools(const Tables& tables) {
  const uint64_t slots = whole_timer_nodes(shard_.sessions_max) * kTimerFanOut;
  for (const VersionEntry& version : tables.versions) {
    const uint32_t number = pool_for(version.session_words);
    Pool& pool = pools_.at(number);
    if (pool.records == nullptr) pool.records = allocate<char>(slots * record_bytes(number));
    if (pool.free_slots == nullptr) pool.free_slots = allocate<uint32_t>(slots);
  }
  backend_->upload(shard_.pools, pools_.data(), pools_.size() * sizeof(Pool));
}

uint32_t Engine::attach(shm::Segment& segment) {
  // Counting on through the ports repeats a handle only after 2^32 of them.
  for (uint32_t tried = 0; tried <= limits::kClients; ++tried) {
    Client& client = clients_[port_of(++last_handle_)];
    if (client.handle != 0 || last_handle_ == 0) continue;
    client = {backend_->share(&segment, sizeof segment), last_handle_};
    has_new_roster_ = true;
    return port_of(last_handle_);
  }
  throw std::length_error("the daemon serves at most " + std::to_string(limits::kClients) + " clients");
}

void Engine::detach(uint32_t port) noexcept {
  clients_[port] = {};
  has_new_roster_ = true;
}

void Engine::upload_roster() {
  std::vector<Attachment> roster;
  std::vector<uint16_t> polled;
  for (const Client& client : clients_) {
    if (client.handle != 0) polled.push_back(static_cast<uint16_t>(roster.size()));
    roster.push_back({static_cast<shm::Segment*>(client.segment.get()), client.handle});
  }
  backend_->upload(shard_.roster, roster.data(), roster.size() * sizeof(Attachment));
  if (!polled.empty()) backend_->upload(shard_.polled, polled.data(), polled.size() * sizeof(uint16_t));
  shard_.polled_count = static_cast<uint32_t>(polled.size());
  ++shard_.roster_version;
}

int64_t Engine::run(Watcher& watcher) { return launch(-1, watcher); }

int64_t Engine::run_at(int64_t virtual_now_ns) {
  NoWatcher watcher;
  return launch(virtual_now_ns, watcher);
}

int64_t Engine::launch(int64_t virtual_now_ns, Watcher& watcher) {
  if (std::exchange(has_new_roster_, false)) upload_roster();
  Shard shard = shard_;
  shard.virtual_now_ns = virtual_now_ns;
  if (virtual_now_ns >= 0) shard.park_after_ns = 0;
  backend_->run(shard, *control_, watcher);
  return shm::load(control_->next_due_ns, std::memory_order_relaxed);  // The team has left.
}

void Engine::request_stop(bool stop) {
  shm::store(control_->stop, stop ? 1 : 0, std::memory_order_relaxed);  // It publishes nothing else.
}

}  // namespace agentgpu::device
