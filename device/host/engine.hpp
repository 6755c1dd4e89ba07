// Owns the shards' memory on some backend, and runs their teams. Call nothing but `request_stop`,
// `set_committing` and `counters` while `run` is in progress.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/host/backend.hpp"
#include "device/host/parking.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::device {

struct Settings {
  uint32_t sessions_max = 1 << 21;
  int64_t retention_ms = 600'000;     // How long a final session stays readable.
  int64_t park_after_ns = kAdaptive;  // Or a fixed time, or kNever.
  uint64_t first_run = 1;
  shm::Policy policy = shm::kDefaultPolicy;
  Tuning tuning = kDefaultTuning;
  uint32_t shards = 1;  // They divide `sessions_max` and the quotas on sessions among them.
  std::optional<shm::Key> hash_seed = {};  // For a run that must repeat exactly. Otherwise it is secret.
};

// Tells any thread which clients have new decisions.
class News {
 public:
  explicit News(std::span<const Control> controls) : controls_(controls) {}

  // While this equals the sum of a client's decision tails, nothing is on its way to it.
  [[nodiscard]] uint32_t of(uint32_t port) const {
    uint32_t sum = shm::load(controls_.front().news[port], std::memory_order_relaxed);
    for (const Control& control : controls_.subspan(1))
      [[unlikely]] sum += shm::load(control.news[port], std::memory_order_relaxed);
    return sum;
  }

 private:
  std::span<const Control> controls_;
};

class Engine {
 public:
  Engine(std::unique_ptr<Backend> backend, const Settings& settings);

  // The most that an engine's table reserves, once its programs have records of so many sizes.
  static size_t address_space(const Settings& settings, uint32_t record_sizes);

  // Replaces the programs' tables with ones that keep the states and routes of every session. If it
  // throws, the old ones stay.
  void set_tables(const Tables& tables);

  // While it drains, only opens of children are let in.
  void set_draining(bool is_draining) {
    for (Shard& shard : shards_) shard.is_draining = is_draining;
  }

  // The next launch begins to count the orphans, for the census.
  void count_orphans() {
    for (Shard& shard : shards_) ++shard.orphan_count_requests;
  }

  // From here on each shard logs what it changes, and waits if its log is not drained.
  std::span<ChangeLog> open_logs();

  // For an engine on the host that has not run: takes everything to another backend.
  void move_to(std::unique_ptr<Backend> backend, const Tables& tables);

  // Takes a segment for each shard, and as many outboxes (see `Port`) or none. They must outlive the
  // attachment. Returns its port, which is the same on every shard; throws if all are taken.
  uint32_t attach(std::span<shm::Segment> segments, Space space = 0, std::span<shm::Segment> outboxes = {});
  // For a restored client, which has had only its outboxes.
  void give_segments(uint32_t port, std::span<shm::Segment> segments);
  void detach(uint32_t port) noexcept;
  [[nodiscard]] uint32_t handle_of(uint32_t port) const { return clients_[port].handle; }

  // Runs rounds until the teams are idle or asked to stop. Returns when they should run again.
  int64_t run(RoundObserver& observer);
  // The same on a clock that stands still, until there is nothing left to do.
  int64_t run_at(int64_t virtual_now_ns, RoundObserver& observer);
  int64_t run_at(int64_t virtual_now_ns);

  // From any thread. It holds for every run until it is taken back.
  void request_stop(bool stop) { give_command(controls_, Control::kStop, stop); }
  // Idle teams wait a while for a commit that is in flight.
  void set_committing(bool is_committing) { give_command(controls_, Control::kAwaitCommit, is_committing); }

  [[nodiscard]] News news() const { return News(controls_); }

  [[nodiscard]] std::string_view name() const { return backend_->name(); }
  [[nodiscard]] const shm::Policy& policy() const { return shards_.front().policy; }
  [[nodiscard]] uint32_t shards() const { return static_cast<uint32_t>(shards_.size()); }
  // Its pointers are the backend's.
  [[nodiscard]] const Shard& shard(uint32_t number) const { return shards_.at(number); }
  [[nodiscard]] std::span<const shm::Counters> counters() const { return counters_; }
  [[nodiscard]] std::span<std::thread> threads() { return backend_->threads(shards()); }

 private:
  friend class Restorer;

  using Pools = std::array<Pool, kAllPools>;
  struct Client {
    Memory segments;  // These three have one for each shard.
    Memory outboxes;
    Memory waiting_rings;
    uint32_t handle = 0;
    Space space = 0;
  };

  template <typename T>
  T* allocate(size_t count = 1);
  template <typename T>
  T* copy_of(const std::vector<T>& items, std::vector<Memory>& owner);

  template <typename T>
  void share(const shm::PerShard<T>& host, T* Shard::*member);
  template <typename Visit>
  static void each_fixed_array(Shard& shard, Visit visit);

  void set_up(Shard& shard, const Settings& settings);
  Memory share_segments(std::span<shm::Segment> segments);
  Memory new_waiting_rings();
  void add_pool(const Shard& shard, uint32_t number);
  void reset_free_routes(const std::vector<uint32_t>& route_code);
  void upload_attachments(Shard& shard);
  [[nodiscard]] bool shares_workers() const { return shards() > 1 && shards_.front().tables.queue_count > 0; }
  int64_t launch(int64_t virtual_now_ns, int64_t park_after_ns, RoundObserver& observer);

  // In the order of their dependence: memory goes before the backend that made it.
  std::unique_ptr<Backend> backend_;
  std::vector<Shard> shards_;
  shm::PerShard<Control> controls_;
  shm::PerShard<shm::Counters> counters_;
  shm::PerShard<ChangeLog> logs_;
  std::vector<Memory> memory_;
  std::vector<Memory> table_memory_;
  std::vector<Client> clients_;
  std::vector<Pools> pools_;  // By shard.
  Parking parking_;
  int64_t park_after_ns_;
  size_t route_count_ = 0;
  uint32_t last_handle_ = 0;
  bool has_new_attachments_ = true;
};

}  // namespace agentgpu::device
