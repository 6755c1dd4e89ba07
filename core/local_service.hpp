// A runtime and its clients in one process, on a virtual clock and one thread. `simulate`, the self-test and
// the tests use it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "client/channel.hpp"
#include "core/runtime.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::core {

class LocalService {
 public:
  // The virtual clock counts nanoseconds in 63 bits.
  static constexpr int64_t kClockMsMax = 9'000'000'000'000;

  LocalService(std::unique_ptr<device::Backend> backend, const device::Settings& settings);
  LocalService(std::unique_ptr<device::Backend> backend, Options options, journal::Disk* disk = nullptr);

  // A journal needs the program's `text`.
  program::Loaded load(const program::Program& program, const std::string& space = "",
                       std::string_view text = {});

  // The channel lives as long as the service.
  client::Channel& connect(const std::string& space = "");
  void disconnect(const client::Channel& channel);
  shm::Segment& segment_of(const client::Channel& channel, uint32_t shard = 0);

  // Runs until all that was submitted or is due has been stepped, or waits for room in a ring.
  void run();

  // Moves the clock towards `until_ms`, but no further than the next timer, and runs. Returns whether
  // there is further to go. Read the channels between calls, and `run` again while they yield any.
  bool advance(int64_t until_ms);
  // The same, to the nanosecond. It also stops where an event has waited enough.
  bool advance_ns(int64_t until_ns);
  // Moves the clock as that does, but runs nothing, so that the inputs of that moment can be submitted first.
  void skip_to_ns(int64_t until_ns) { now_ns_ = std::max(now_ns_, std::min(until_ns, next_due_ns_)); }

  [[nodiscard]] int64_t now_ms() const { return now_ns_ / device::kNsPerMs; }
  [[nodiscard]] int64_t now_ns() const { return now_ns_; }
  // Nothing happens before this, unless something is submitted. It may be `device::kNever`.
  [[nodiscard]] int64_t next_due_ns() const { return next_due_ns_; }
  [[nodiscard]] const shm::Counters& counters(uint32_t shard = 0) const { return runtime_.counters()[shard]; }
  [[nodiscard]] uint32_t shards() const { return runtime_.shards(); }

 private:
  struct Connection {
    shm::PerShard<shm::Segment> segments;
    std::unique_ptr<client::Channel> channel = {};
    uint32_t port = 0;
  };

  Options on_own_clock(Options options);
  Connection& find(const client::Channel& channel);

  std::deque<Connection> connections_;
  int64_t now_ns_ = 0;
  Runtime runtime_;
  int64_t next_due_ns_ = device::kNever;
};

}  // namespace agentgpu::core
