// Builds one block of records.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/durable/records.hpp"
#include "core/durable/shape_numbers.hpp"
#include "core/registry.hpp"
#include "device/observe/change_log.hpp"
#include "journal/pairing.hpp"
#include "journal/writer.hpp"

namespace agentgpu::core {

class Encoder {
 public:
  explicit Encoder(const Registry& registry) : registry_(&registry) {}

  void clock(int64_t now_ns, int64_t wall_ns, uint64_t last_run);
  void session(const device::Image& image);
  void step(const device::Note& note);
  // Takes the changes that lie side by side there, and returns how many they are.
  uint32_t changes(std::span<const device::LogUnit> units);
  void erasure(const device::Erasure& erasure);
  void lease(const device::Lease& lease);
  void space(device::Space space, std::string_view name);
  void name(const program::NameRecord& name);
  void program(const program::Version& version);
  void freeing(const program::Version& version);
  void client(const Client& client);
  // Includes the client's last `slots` decision slots.
  void rings(const Rings& client, uint32_t slots);
  void departure(uint32_t handle);
  void mark(const journal::StorePosition& mark);
  void start();
  void whole();

  // The size of the records, without the header.
  [[nodiscard]] size_t bytes() const;
  // The records, with room for the block's header before them.
  [[nodiscard]] std::span<char> block() { return {buffer_.data(), used_}; }
  void clear();

 private:
  // Returns where the record's contents go, with room for so many numbers and bytes of text, and a key.
  char* begin(size_t numbers, size_t text_bytes = 0);
  void end(record::Kind kind, const char* past);
  void shape(const device::ChangeShape& shape);
  void plain(record::Kind kind, std::span<const int64_t> numbers, std::string_view text = {});

  const Registry* registry_;
  std::vector<char> buffer_ = std::vector<char>(journal::kBlockHeaderBytes);
  size_t used_ = journal::kBlockHeaderBytes;
  int64_t now_ns_ = 0;
  uint64_t last_run_ = 0;
  ShapeNumbers shapes_;
  std::vector<uint32_t> shape_of_change_;
};

}  // namespace agentgpu::core
