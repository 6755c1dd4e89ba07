// A simulated machine: the real runtime on a simulated disk, with its clients and clocks. The runtime crashes
// again and again inside these calls, and each call goes on with a new runtime until it is done.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "agentgpu/agentgpu.hpp"
#include "client/channel.hpp"
#include "core/runtime.hpp"
#include "shm/mapping.hpp"
#include "tests/journal/simulated_disk.hpp"

namespace agentgpu::test {

template <typename... Args>
void require(bool condition, fmt::format_string<Args...> otherwise, Args&&... args) {
  if (!condition) throw std::runtime_error(fmt::format(otherwise, std::forward<Args>(args)...));
}

// What a simulation went through.
struct Tally {
  std::array<uint64_t, 4> crashes{};  // By `Fault`.
  uint64_t in_recovery = 0;
  uint64_t in_compaction = 0;
  uint64_t out_of_order = 0;  // Clients that came back with inputs stepped ahead of a waiting one.
  uint64_t torn_tails = 0;
  uint64_t files = 0;
  uint64_t decisions = 0;
  uint64_t redeliveries = 0;
  uint64_t late_timers = 0;
  uint64_t full_rings = 0;
  uint64_t freed_versions = 0;
  uint64_t grants = 0;
  uint64_t abandoned_claims = 0;
  uint64_t reshardings = 0;
  uint64_t salvages = 0;
};

struct Peer {
  uint64_t id;
  std::string space;
  std::function<void(const Decision&)> on_decision;
  shm::PerShard<shm::Segment> segments;
  std::unique_ptr<client::Channel> channel = {};  // Its names can be used only while it has a port.
  std::optional<uint32_t> port = {};              // None while it is away.
  bool is_reading = true;
  bool may_stay_away = false;  // For some runs after a restart, unless it has inputs waiting.
};

class Host final : device::RoundObserver {
 public:
  Host(uint64_t seed, const device::Settings& settings, Tally& tally);

  // Returns the version.
  uint32_t load(const std::string& space, const std::string& text);
  Peer& connect(const std::string& space, std::function<void(const Decision&)> on_decision);
  void disconnect(Peer& peer);

  // Until the engine has nothing to do, and those who read have read it all. The clock stands still.
  void run();
  // Moves the clock towards `until_ms`, but no further than the next timer, and runs.
  void advance(int64_t until_ms);
  // Kills the runtime or cuts the power. The next call starts another, this much later.
  void crash(int64_t downtime_ms = 0);
  // After these no client can return, so all peers are gone.
  void reshard(uint32_t shards);
  void salvage(bool is_damaged);
  void without_faults(const std::function<void()>& work);

  // Lets a compaction finish, and then checks the journal's size against that of the live state.
  void check_disk_use(uint64_t live_bytes);

  [[nodiscard]] int64_t now_ms() const { return now_ms_; }
  [[nodiscard]] uint64_t lives() const { return lives_; }

 private:
  void retry_through_crashes(const std::function<void()>& work);
  void arm();
  void start();
  void discard_runtime();
  void reattach(Peer& peer);
  void run_once();
  void watch(int64_t now_ns, bool may_have_decided) override;
  void read(Peer& peer, size_t count_max);
  [[nodiscard]] uint64_t released_slots() const;
  [[nodiscard]] int64_t host_ns() const;

  oracle::Rng rng_;
  Tally& tally_;
  SimulatedDisk disk_;
  core::Options options_;
  uint32_t sessions_per_shard_;
  int64_t now_ms_ = 0;
  int64_t host_offset_ms_ = 0;
  int64_t next_due_ms_ = 0;
  uint64_t lives_ = 0;
  uint32_t deaths_in_compaction_ = 0;  // In a row.
  uint64_t last_id_ = 0;
  uint64_t released_at_fault_ = 0;

  // The runtime goes before the segments that it uses.
  std::list<Peer> peers_;
  std::list<Peer> in_transit_;  // Their attach or detach has not returned.
  std::unique_ptr<core::Runtime> runtime_;
};

// The workloads. Each throws at the first broken promise.
void simulate_oracle(uint64_t seed, Tally& tally);
void simulate_queues(uint64_t seed, Tally& tally);
void simulate_claims(uint64_t seed, Tally& tally);

}  // namespace agentgpu::test
