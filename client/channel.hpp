// The client's end of a segment: inputs into one ring, decisions out of the other. No socket here.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <unordered_map>

#include "agentgpu/agentgpu.h"
#include "shm/catalog.hpp"
#include "shm/segment.hpp"

namespace agentgpu::client {

// Why an input can't be put in a ring, or null if it can.
const char* problem_with(const agentgpu_input& input);

class Channel {
 public:
  Channel(shm::Segment& segment, const shm::Catalog& catalog) : segment_(segment), catalog_(catalog) {}

  // Stops at the first input that has a problem or doesn't fit. Returns how many went in.
  size_t submit(std::span<const agentgpu_input> inputs);

  // Returns how many it read. An inspection is always the last of them.
  size_t poll(std::span<agentgpu_decision> decisions);

  // Whether the engine has parked and must be woken: for new inputs, or for the room that a poll made.
  bool must_ring_for_inputs();
  bool must_ring_for_room();

  // Asks to be woken by the next decision. Returns false if there is no need to wait.
  bool announce_sleep();

  [[nodiscard]] shm::Closure closure() const;

  agentgpu_name find_name(std::string_view text);
  [[nodiscard]] const char* name_text(agentgpu_name name) const;

 private:
  bool has_room(uint32_t slots);
  bool write(const agentgpu_input& input);
  void read(agentgpu_decision& decision);
  void read_extra_slots(uint16_t flags, uint32_t state, agentgpu_decision& decision);
  void read_inspection(uint32_t at, const shm::Catalog::State& state);
  bool must_ring(uint32_t wanted_bits);

  shm::Segment& segment_;
  const shm::Catalog& catalog_;

  // Private copies, so that the hot path seldom touches a line that the engine writes.
  uint32_t input_tail_ = 0;
  uint32_t input_head_ = 0;
  uint32_t decision_head_ = 0;
  uint32_t rung_for_ = 0;
  uint32_t sleeps_ = 0;

  agentgpu_inspection inspection_{};
  std::array<agentgpu_value, limits::kVars> inspected_vars_{};
  std::unordered_map<std::string_view, agentgpu_name> names_;
};

}  // namespace agentgpu::client
