#include "device/host/engine.hpp"

#include <algorithm>
#include <bit>
#include <random>
#include <span>
#include <stdexcept>

#include "shm/atomics.hpp"

namespace agentgpu::device {
namespace {

static_assert(uint64_t{kPools} * limits::kSessions <= kFirstListRef, "refs of sessions and lists are apart");

// Fewer than this would hold up a handful of fan-outs.
constexpr uint32_t kLeasesMin = 16 * limits::kCopies;

constexpr size_t slot_bytes(uint32_t pool) {
  if (pool > kKeyPool) return size_t{pool - kKeyPool} * SettingsBlock::kLineBytes;
  return pool == kKeyPool ? sizeof(KeyPiece) : record_bytes(pool);
}

constexpr uint64_t whole_timer_nodes(uint64_t children) {
  return (children + kTimerFanOut - 1) / kTimerFanOut;
}

// Until releases have been timed. It is about what waking a thread takes.
constexpr int64_t kFirstMarginNs = 100'000;

// A kernel is slower to start than a thread, and takes no core while it spins.
constexpr int64_t kKernelSpinWindowNs = 500'000;

size_t checked_shards(const Settings& settings) {
  if (settings.shards >= 1 && settings.shards <= limits::kShards) return settings.shards;
  throw std::invalid_argument("an engine has 1 to " + std::to_string(limits::kShards) + " shards");
}

// All that decides how much memory a shard has.
void set_sizes(Shard& shard, const Settings& settings) {
  // All shards together stay within the limits, so that their journal opens with one.
  const uint32_t shards = settings.shards;
  shard.sessions_max = std::min(shm::share_of(settings.sessions_max, shards), limits::kSessions / shards);
  shard.leases_max = std::clamp(shard.sessions_max, kLeasesMin, limits::kLeases / shards);
  shard.slot_bits = std::max<uint32_t>(std::bit_width(shard.sessions_max - 1), kTimerFanOutBits);
  shard.bucket_count = (shard.sessions_max + Bucket::kSessions - 1) / Bucket::kSessions;
  shard.policy = settings.policy;
}

// Any pool can hold the shard's whole table, so room that one program's sessions free serves every other.
constexpr uint64_t slot_count(const Shard& shard, uint32_t pool) {
  return whole_timer_nodes(shard.sessions_max) * kTimerFanOut *
         (pool == kKeyPool ? KeyPiece::kMorePerKey : 1);
}

template <typename T>
T* own(const Memory& one_for_each, const Shard& shard) {
  return one_for_each != nullptr ? static_cast<T*>(one_for_each.get()) + shard.number : nullptr;
}

// Lets `Parking` see each round, and then the caller's observer.
class ParkingObserver final : public RoundObserver {
 public:
  ParkingObserver(Parking& parking, RoundObserver& next) : parking_(parking), next_(next) {}

  void watch(int64_t now_ns, bool may_have_decided) override {
    parking_.watch();
    next_.watch(now_ns, may_have_decided);
  }
  bool doze() override { return next_.doze(); }

 private:
  Parking& parking_;
  RoundObserver& next_;
};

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

template <typename T>
void Engine::share(const shm::PerShard<T>& host, T* Shard::*member) {
  T* const first = static_cast<T*>(memory_.emplace_back(backend_->share(host.begin(), host.bytes())).get());
  for (Shard& shard : shards_) shard.*member = first + shard.number;
}

// A team's memory that is neither a pool nor a program's, as (pointer, count).
template <typename Visit>
void Engine::each_fixed_array(Shard& shard, Visit visit) {
  visit(shard.buckets, shard.bucket_count);
  visit(shard.pools, kAllPools);
  visit(shard.recent_settings, size_t{1} << kRecentSettingsBits);
  visit(shard.lists, kLists);
  visit(shard.usage, limits::kSpaces);
  visit(shard.leases, shard.leases_max + 1);
  visit(shard.lease_buckets, shard.leases_max);
  visit(shard.sharing_buckets, size_t{2} * shard.bucket_count);
  visit(shard.attachments, limits::kClients);
  visit(shard.polled, limits::kClients);
  visit(shard.ports, limits::kClients);
  visit(shard.state.original, 1);
  visit(shard.scratch, 1);
  visit(shard.census_counts, 1);
  visit(shard.queries, 1);
  visit(shard.route_counters, limits::kRoutes);
  if (shard.policy.has_deadline()) visit(shard.cohorts, 1);
  shard.timer_level_count = 0;
  for (uint64_t nodes = uint64_t{kPools} << shard.slot_bits; nodes > 1;) {
    nodes = whole_timer_nodes(nodes);
    visit(shard.timer_levels.at(shard.timer_level_count++), whole_timer_nodes(nodes) * kTimerFanOut);
  }
}

Engine::Engine(std::unique_ptr<Backend> backend, const Settings& settings)
    : backend_(std::move(backend)),
      shards_(checked_shards(settings)),
      controls_(settings.shards),
      counters_(settings.shards),
      clients_(limits::kClients),
      pools_(settings.shards),
      parking_(controls_, counters_),
      park_after_ns_(settings.park_after_ns) {
  if (settings.sessions_max < 1 || settings.sessions_max > limits::kSessions) {
    throw std::invalid_argument("a table holds 1 to " + std::to_string(limits::kSessions) + " sessions");
  }
  shm::check(settings.policy);
  uint64_t* const places = shards() > 1 ? allocate<uint64_t>(limits::kClients) : nullptr;
  for (uint32_t number = 0; number < shards(); ++number) {
    Shard& shard = shards_[number];
    shard.number = number;
    shard.shards = shards();
    shard.capacity_words = places;
    set_up(shard, settings);
  }
  share(controls_, &Shard::control);
  share(counters_, &Shard::counters);
}

size_t Engine::address_space(const Settings& settings, uint32_t record_sizes) {
  AGENTGPU_ASSERT(record_sizes <= kPools);
  Shard shard{};
  set_sizes(shard, settings);
  size_t bytes = 0;
  const auto add = [&bytes](size_t count, size_t size) { bytes += shm::reserved_bytes(count * size); };
  each_fixed_array(shard, [&]<typename T>(T*& /*items*/, size_t count) { add(count, sizeof(T)); });
  const auto add_pool = [&](uint32_t pool) {
    add(slot_count(shard, pool), slot_bytes(pool));
    add(slot_count(shard, pool), sizeof(uint32_t));
    if (pool < kPools) add(slot_count(shard, pool), sizeof(SessionExtras));
  };
  add_pool(kKeyPool);
  for (uint32_t largest = 1; largest <= record_sizes; ++largest) {
    add_pool(kPools - largest);
    add_pool(settings_pool(2));  // A program with more settings than that has a smaller record.
  }
  return bytes * settings.shards;
}

void Engine::set_up(Shard& shard, const Settings& settings) {
  set_sizes(shard, settings);
  shard.tuning = settings.tuning;
  shard.retention_ns = arithmetic::multiply(settings.retention_ms, kNsPerMs);
  std::random_device entropy;
  std::uniform_int_distribution<uint64_t> any;
  shard.hash_seed = settings.hash_seed.value_or(shm::Key{any(entropy), any(entropy)});

  each_fixed_array(shard, [this]<typename T>(T*& items, size_t count) { items = allocate<T>(count); });

  std::vector<Links> empty_lists;
  for (Ref ref = kFirstListRef; ref < kFirstListRef + kLists; ++ref) empty_lists.push_back({ref, ref});
  backend_->upload(shard.lists, empty_lists.data(), kLists * sizeof(Links));

  State state{};
  state.next_expiry_ns = kNever;
  state.last_run = settings.first_run - 1 + shard.number;
  state.log.sweep_pool = kPools + 1;
  if (lets_events_wait(shard)) {
    state.cohorts.margin_ns =
        std::clamp(kFirstMarginNs, least_margin_ns(settings.policy), settings.policy.deadline_ns / 2);
  }
  backend_->upload(shard.state.original, &state, sizeof state);
}

void Engine::set_tables(const Tables& tables) {
  for (const Shard& shard : shards_) {
    if (!tables.versions.empty()) add_pool(shard, kKeyPool);
    for (const VersionEntry& version : tables.versions) {
      if (version.open == 0) continue;
      add_pool(shard, pool_for(version.session_words));
      if (version.setting_count > 0) add_pool(shard, settings_pool(settings_lines(version.setting_count)));
    }
    backend_->upload(shard.pools, pools_[shard.number].data(), sizeof(Pools));
  }

  std::vector<SpaceEntry> spaces = tables.spaces;
  uint32_t step_work_max = 0;
  for (SpaceEntry& space : spaces) {
    space.sessions_max = shm::share_of(space.sessions_max, shards());
    step_work_max = std::max(step_work_max, space.step_work);
  }
  std::vector<Memory> memory;
  const TablesView view{copy_of(tables.code, memory),
                        copy_of(tables.route_code, memory),
                        copy_of(tables.compiled_routes, memory),
                        copy_of(tables.dispatch, memory),
                        copy_of(tables.states, memory),
                        copy_of(tables.labels, memory),
                        copy_of(tables.events, memory),
                        copy_of(tables.vars, memory),
                        copy_of(tables.first_values, memory),
                        copy_of(tables.versions, memory),
                        copy_of(spaces, memory),
                        copy_of(tables.names, memory),
                        tables.queue_count};
  table_memory_ = std::move(memory);
  const auto bytes = [](const auto& table) { return static_cast<uint32_t>(std::span(table).size_bytes()); };
  for (Shard& shard : shards_) {
    shard.tables = view;  // Teams only read them, so one copy serves all.
    shard.hot_bytes = {bytes(tables.code),     bytes(tables.route_code), bytes(tables.compiled_routes),
                       bytes(tables.dispatch), bytes(tables.states),     bytes(tables.events)};
    shard.version_count = static_cast<uint32_t>(tables.versions.size());
    shard.space_count = static_cast<uint32_t>(spaces.size());
    shard.step_work_max = step_work_max;
  }
  reset_free_routes(tables.route_code);
}

void Engine::reset_free_routes(const std::vector<uint32_t>& route_code) {
  for (const Shard& shard : shards_) {
    for (size_t route = 1; route < route_count_; ++route) {
      shm::RouteCounters& counters = counters_[shard.number].routes[route];
      if (counters.cohorts == 0 || (route < route_code.size() && route_code[route] != 0)) continue;
      counters = {};
      backend_->upload(shard.route_counters + route, &counters, sizeof counters);
    }
  }
  route_count_ = route_code.size();
}

void Engine::add_pool(const Shard& shard, uint32_t number) {
  const uint64_t slots = slot_count(shard, number);
  Pool& pool = pools_[shard.number].at(number);
  if (pool.records == nullptr) pool.records = allocate<char>(slots * slot_bytes(number));
  if (pool.extras == nullptr && number < kPools) pool.extras = allocate<SessionExtras>(slots);
  if (pool.free_slots == nullptr) pool.free_slots = allocate<uint32_t>(slots);
}

std::span<ChangeLog> Engine::open_logs() {
  logs_ = shm::PerShard<ChangeLog>(shards());
  share(logs_, &Shard::log);
  return logs_;
}

void Engine::move_to(std::unique_ptr<Backend> backend, const Tables& tables) {
  const std::vector<Memory> host_memory = std::exchange(memory_, {});
  const std::vector<Pools> host_pools = std::exchange(pools_, std::vector<Pools>(shards()));
  const std::vector<Shard> on_host = shards_;
  backend_ = std::move(backend);

  const auto move = [this]<typename T>(T*& items, size_t count) {
    const T* const host = std::exchange(items, allocate<T>(count));
    backend_->upload(items, host, count * sizeof(T));
  };
  if (shards() > 1) move(shards_.front().capacity_words, limits::kClients);
  for (Shard& shard : shards_) {
    shard.capacity_words = shards_.front().capacity_words;
    each_fixed_array(shard, move);
  }
  share(controls_, &Shard::control);
  share(counters_, &Shard::counters);
  set_tables(tables);
  for (const Shard& shard : on_host) {
    for (uint32_t i = 0; i < kAllPools; ++i) {
      if (shard.state->used_count[i] == 0) continue;
      const Pool& from = host_pools[shard.number][i];
      const Pool& to = pools_[shard.number][i];
      backend_->upload(to.records, from.records, shard.state->used_count[i] * slot_bytes(i));
      if (i < kPools)
        backend_->upload(to.extras, from.extras, shard.state->used_count[i] * sizeof(SessionExtras));
      backend_->upload(to.free_slots, from.free_slots, shard.state->free_count[i] * sizeof(uint32_t));
    }
  }
  for (Client& client : clients_) {
    if (client.handle == 0) continue;
    client.segments = client.outboxes =
        share_segments({static_cast<shm::Segment*>(client.outboxes.get()), shards()});
    client.waiting_rings = new_waiting_rings();
  }
}

Memory Engine::share_segments(std::span<shm::Segment> segments) {
  if (segments.size() != shards()) throw std::logic_error("a client needs one segment for each shard");
  for (shm::Segment& segment : segments) segment.wants_times = policy().has_deadline();
  return backend_->share(segments.data(), segments.size_bytes());
}

Memory Engine::new_waiting_rings() {
  return lets_events_wait(shards_.front()) ? backend_->allocate(shards() * sizeof(WaitingRing)) : nullptr;
}

uint32_t Engine::attach(std::span<shm::Segment> segments, Space space, std::span<shm::Segment> outboxes) {
  // Counting on through the ports repeats a handle only after 2^32 of them.
  for (uint32_t tried = 0; tried <= limits::kClients; ++tried) {
    const uint32_t port = port_of(++last_handle_);
    if (clients_[port].handle != 0 || last_handle_ == 0) continue;
    const uint64_t no_places = 0;
    if (shards() > 1) backend_->upload(shards_.front().capacity_words + port, &no_places, sizeof no_places);
    std::ranges::for_each(segments, &shm::Segment::start);
    std::ranges::for_each(outboxes, &shm::Segment::start);
    const Memory shared = share_segments(segments);
    clients_[port] = {shared, outboxes.empty() ? shared : share_segments(outboxes), new_waiting_rings(),
                      last_handle_, space};
    has_new_attachments_ = true;
    return port;
  }
  throw std::length_error("the daemon serves at most " + std::to_string(limits::kClients) + " clients");
}

void Engine::give_segments(uint32_t port, std::span<shm::Segment> segments) {
  clients_[port].segments = share_segments(segments);
  has_new_attachments_ = true;
}

void Engine::detach(uint32_t port) noexcept {
  clients_[port] = {};
  has_new_attachments_ = true;
}

void Engine::upload_attachments(Shard& shard) {
  std::vector<PortBinding> attachments;
  std::vector<uint16_t> polled;
  for (const Client& client : clients_) {
    if (client.handle != 0) polled.push_back(static_cast<uint16_t>(attachments.size()));
    attachments.push_back({own<shm::Segment>(client.segments, shard),
                           own<shm::Segment>(client.outboxes, shard),
                           own<WaitingRing>(client.waiting_rings, shard), client.handle, client.space});
  }
  backend_->upload(shard.attachments, attachments.data(), attachments.size() * sizeof(PortBinding));
  if (!polled.empty()) backend_->upload(shard.polled, polled.data(), polled.size() * sizeof(uint16_t));
  shard.polled_count = static_cast<uint32_t>(polled.size());
  ++shard.attachments_version;
}

int64_t Engine::run(RoundObserver& observer) {
  if (shards() == 1) return launch(-1, park_after_ns_, observer);
  // Waking a thread for each shard costs far more than a lone event. So the shards first take a turn on this
  // one, and get their own only if one of them wants to go on.
  if (park_after_ns_ == kAdaptive && backend_->is_host()) {
    parking_.ask();
    const int64_t due_ns = launch(-1, park_after_ns_, observer);
    if (parking_.are_all_quiet()) return shares_workers() && parking_.has_worked() ? 0 : due_ns;
  }
  ParkingObserver both(parking_, observer);
  parking_.start();
  const int64_t due_ns = launch(-1, park_after_ns_, both);
  return parking_.has_asked() && parking_.has_worked() ? 0 : due_ns;
}

// Each team leaves when it is idle, and another may then free a worker's place that it could have used.
int64_t Engine::run_at(int64_t virtual_now_ns, RoundObserver& observer) {
  int64_t due_ns = launch(virtual_now_ns, 0, observer);
  while (shares_workers() && parking_.has_worked()) due_ns = launch(virtual_now_ns, 0, observer);
  return due_ns;
}

int64_t Engine::run_at(int64_t virtual_now_ns) {
  NoObserver observer;
  return run_at(virtual_now_ns, observer);
}

int64_t Engine::launch(int64_t virtual_now_ns, int64_t park_after_ns, RoundObserver& observer) {
  for (Shard& shard : shards_) {
    if (has_new_attachments_) upload_attachments(shard);
    shard.virtual_now_ns = virtual_now_ns;
    shard.park_after_ns = park_after_ns;
    shard.spin_window_ns = backend_->is_host() ? shm::kThreadSpinWindowNs : kKernelSpinWindowNs;
    shard.doze_ns = backend_->is_host() || virtual_now_ns >= 0 ? 0 : kDozeNs;
  }
  has_new_attachments_ = false;
  backend_->run(shards_, controls_, observer);
  int64_t due_ns = kNever;
  for (const Control& control : controls_)
    due_ns =
        std::min(due_ns, shm::load(control.next_due_ns, std::memory_order_relaxed));  // Its team has left.
  return due_ns;
}

}  // namespace agentgpu::device
