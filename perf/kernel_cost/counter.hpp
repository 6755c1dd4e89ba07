// Counts what one block does in each round.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "perf/kernel_cost/phases.hpp"
#include "tests/emulator/machine/machine.hpp"

namespace agentgpu::kernel_cost {

enum Count : uint8_t {
  kInstructions,
  kFirstWarpInstructions,
  kBarriers,
  kWarpBarriers,
  kLinesLoaded,
  kLinesStored,
  kSharedPasses,
  kTrips,
  kAcquires,
  kCounts
};
inline constexpr std::array<std::string_view, kCounts> kCountNames{
    "instructions", "first_warp_instructions", "barriers", "warp_barriers", "lines_loaded",
    "lines_stored", "shared_passes",           "trips",    "acquires"};

using Row = std::array<uint64_t, kCounts>;

struct Round {
  void add(const Round& other);

  std::array<Row, kPhaseNames.size()> by_phase{};
  std::map<std::string_view, Row> by_line;  // The keys are the counter's.
  uint64_t input_bytes = 0;
};

class Counter final : public emulator::Tracer {
 public:
  explicit Counter(bool is_by_line) : is_by_line_(is_by_line) {}

  // Those since the last call that are complete: each ends where the next begins.
  std::vector<Round> take_rounds();

 private:
  // Trips to the host are counted along the longest chain in which each waits for the one before. A warp
  // waits for a load where it first uses the result, and for a fence or a barrier at once.
  struct Warp {
    Phase phase = kOther;
    uint64_t trips = 0;              // That it has waited for.
    uint64_t trips_asked = 0;        // With those that are under way.
    std::vector<uint64_t> ready_at;  // By register.
  };

  void on_instruction(const emulator::Program& program, uint32_t pc, uint32_t warp,
                      emulator::Lanes lanes) override;
  void on_access(emulator::Region::Kind kind, uint64_t address) override;
  void on_barrier() override;

  void add(Count count);
  void use_banks(uint64_t address);
  uint64_t make_trip();
  void order_with_host();

  bool is_by_line_;
  std::vector<Role> roles_;
  std::array<Warp, 32> warps_;
  uint64_t trips_ = 0;

  // Of the instruction at hand.
  const emulator::Instruction* instruction_ = nullptr;
  Warp* warp_ = nullptr;
  std::set<uint64_t> lines_;
  std::set<uint64_t> shared_words_;
  std::array<uint32_t, 32> bank_passes_{};
  uint32_t passes_ = 0;
  bool has_reached_host_ = false;

  Round since_barrier_;
  bool starts_round_ = false;
  std::vector<Round> rounds_;
};

}  // namespace agentgpu::kernel_cost
