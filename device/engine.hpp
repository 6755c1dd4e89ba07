// Owns a shard's memory on some backend, and runs its team. Call nothing but `request_stop` and
// `counters` while `run` is in progress.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "device/backend.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::device {

struct Settings {
  uint32_t sessions_max = 1 << 21;
  int64_t retention_ms = 600'000;   // How long a final session stays readable.
  int64_t park_after_ns = 500'000;  // Or kNever.
  uint64_t first_run = 1;
};

class Engine {
 public:
  Engine(std::unique_ptr<Backend> backend, const Settings& settings);

  // Replaces the programs' tables with ones that extend them. If it throws, the old ones stay.
  void set_tables(const Tables& tables);

  // The segment must outlive the attachment. Returns its port; throws if all are taken.
  uint32_t attach(shm::Segment& segment);
  void detach(uint32_t port) noexcept;

  // Runs rounds until the team is idle or asked to stop. Returns when the next timer may be due.
  int64_t run(Watcher& watcher);
  // The same on a clock that stands still, until there is nothing left to do.
  int64_t run_at(int64_t virtual_now_ns);

  // From any thread. It holds for every run until it is taken back.
  void request_stop(bool stop);

  [[nodiscard]] std::string_view name() const { return backend_->name(); }
  [[nodiscard]] const shm::Counters& counters() const { return *counters_; }

 private:
  struct Client {
    Memory segment;
    uint32_t handle = 0;
  };

  template <typename T>
  T* allocate(size_t count = 1);
  template <typename T>
  T* copy_of(const std::vector<T>& items, std::vector<Memory>& owner);

  void allocate_timer_tree();
  void add_pools(const Tables& tables);
  void upload_roster();
  int64_t launch(int64_t virtual_now_ns, Watcher& watcher);

  // In the order of their dependence: memory goes before the backend that made it.
  std::unique_ptr<Backend> backend_;
  shm::Private<Control> control_;
  shm::Private<shm::Counters> counters_;
  std::vector<Memory> memory_;
  std::vector<Memory> table_memory_;
  std::vector<Client> clients_;
  std::vector<Pool> pools_;
  uint32_t last_handle_ = 0;
  bool has_new_roster_ = true;
  Shard shard_{};
};

}  // namespace agentgpu::device
