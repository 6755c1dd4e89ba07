// A GPU as the runtime shows it: memory, streams and graphs. One thread uses it at a time, and kernels run
// only inside `run`. Misuse throws Fault.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tests/emulator/machine/grid.hpp"

namespace agentgpu::emulator {

// A graph's nodes run in the order in which they were added, which any dependencies among them allow.
struct Node;
using Graph = std::vector<Node>;

// A launch, or else a choice: the first graph if its condition is set, and otherwise the second.
struct Node {
  Launch launch = {};
  uint64_t condition = 0;
  std::shared_ptr<std::array<Graph, 2>> choices = {};
};

struct Stream {
  explicit Stream(Machine& machine) : grid(machine) {}

  [[nodiscard]] bool is_busy() const { return grid.is_running() || !queue.empty(); }

  Grid grid;
  std::deque<Node> queue;
};

class Device {
 public:
  static constexpr uint32_t kMultiprocessors = 16;
  static constexpr uint64_t kMemoryBytes = uint64_t{16} << 30;

  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // None if there is no room. The bytes are uninitialised.
  std::optional<uint64_t> allocate(uint64_t bytes);
  void free(uint64_t address);
  void fill(uint64_t address, std::byte value, uint64_t bytes);
  void upload(uint64_t address, std::span<const std::byte> from);
  void download(std::span<std::byte> to, uint64_t address);
  [[nodiscard]] uint64_t free_bytes() const { return kMemoryBytes - allocated_bytes_; }

  void register_host(std::span<std::byte> host);
  void unregister_host(std::byte* host);
  [[nodiscard]] uint64_t address_of_host(std::byte* host) const;
  // Allocations and registrations.
  [[nodiscard]] size_t regions() const { return allocations_ + registrations_.size(); }

  Stream& add_stream() { return streams_.emplace_back(machine); }
  void remove_stream(const Stream& stream);
  uint64_t add_condition();
  // For a cooperative launch.
  uint64_t add_workspace();

  // Each busy stream gets about so many instructions of warps.
  void run(uint64_t instructions);
  [[nodiscard]] bool is_busy() const;

  // Drops all memory and work, as the end of a process does.
  void reset();

  Machine machine;
  std::optional<Schedule> schedule;  // Without one, each launch gets any.

 private:
  std::span<std::byte> device_bytes(uint64_t address, uint64_t bytes);
  void start_next(Stream& stream);
  uint64_t call(Stream& stream, std::string_view name, std::span<const uint64_t> arguments);

  uint64_t allocated_bytes_ = 0;
  size_t allocations_ = 0;
  std::map<std::byte*, uint64_t> registrations_;
  std::list<Stream> streams_;
  std::vector<bool> conditions_;
};

}  // namespace agentgpu::emulator
