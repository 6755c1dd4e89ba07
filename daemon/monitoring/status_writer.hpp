// Writes the status page, which agentgpuctl and the metrics read without a lock.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/runtime.hpp"
#include "shm/mapping.hpp"
#include "shm/segment.hpp"
#include "shm/status.hpp"

namespace agentgpu::daemon {

// For one thread at a time: the engine's, or another while the engine is paused.
class StatusWriter {
 public:
  struct Facts {
    std::string_view engine;
    std::string_view engine_reason;
    uint32_t sessions_max;
    std::string_view journal_io;
    std::string_view state_dir;
    std::string_view recovered_from;
    shm::Policy policy = shm::kDefaultPolicy;
    uint32_t shards = 1;
  };

  StatusWriter(const std::string& path, const Facts& facts);
  // In a file of zeros.
  StatusWriter(const shm::Descriptor& file, const Facts& facts);

  // For any thread.
  [[nodiscard]] const shm::StatusPage& page() const { return *page_; }
  void show_reload(bool has_failed);
  // A page in a memfd, with only what is this namespace's.
  [[nodiscard]] shm::Descriptor copy_for(core::Space space) const;

  [[nodiscard]] shm::Descriptor copy() const;
  void show_launch();
  void show_parked(int64_t now_ns);
  void show_counters(std::span<const shm::Counters> shards);
  void show_journal(const shm::StatusPage::Journal& journal, const shm::Histogram& commit_time);
  void show_definitions(const core::Runtime& runtime);
  void show_draining(bool is_draining);
  void show_client(uint32_t port, const shm::StatusPage::Client& client);
  void add_latency(int64_t ns);
  void show_rings(uint32_t port, std::span<const shm::Segment> segments,
                  std::span<const shm::Counters> shards);

 private:
  void show_totals(std::span<const shm::Counters> shards);
  void show_ledger(std::span<const shm::Counters> shards);
  void show_amounts(const shm::AmountTable& amounts);
  void show_versions(const program::Library& library);
  void show_queues(const program::Library& library);

  shm::Mapped<shm::StatusPage> page_;
  uint64_t launches_ = 0;
  shm::Histogram latency_{};
};

}  // namespace agentgpu::daemon
