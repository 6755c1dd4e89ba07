#include "perf/kernel_cost/counter.hpp"

#include <algorithm>
#include <functional>
#include <utility>

namespace agentgpu::kernel_cost {
namespace {

using emulator::kNoRegister;
using emulator::Op;

constexpr uint64_t kLineBytes = 128;
constexpr uint64_t kBankBytes = 4;

}  // namespace

void Round::add(const Round& other) {
  const auto add_row = [](Row& sum, const Row& row) {
    std::ranges::transform(sum, row, sum.begin(), std::plus());
  };
  for (size_t phase = 0; phase < by_phase.size(); ++phase) add_row(by_phase[phase], other.by_phase[phase]);
  for (const auto& [lines, row] : other.by_line) add_row(by_line[lines], row);
  input_bytes += other.input_bytes;
}

std::vector<Round> Counter::take_rounds() {
  if (!rounds_.empty()) rounds_.pop_back();
  return std::exchange(rounds_, {});
}

void Counter::on_instruction(const emulator::Program& program, uint32_t pc, uint32_t warp,
                             emulator::Lanes lanes) {
  if (roles_.empty()) roles_ = find_roles(program);
  instruction_ = &program.code[pc];
  warp_ = &warps_.at(warp);
  warp_->phase = roles_[instruction_->statement].phase.value_or(warp_->phase);
  warp_->ready_at.resize(program.registers);
  lines_.clear();
  shared_words_.clear();
  bank_passes_ = {};
  passes_ = 0;
  has_reached_host_ = false;

  add(kInstructions);
  if (warp == 0) add(kFirstWarpInstructions);
  const auto wait_for = [&](emulator::Register r) {
    if (r != kNoRegister) warp_->trips = std::max(warp_->trips, warp_->ready_at[r]);
  };
  wait_for(instruction_->guard);
  std::ranges::for_each(instruction_->inputs, wait_for);
  if (lanes == 0) return;
  if (instruction_->op == Op::kWarpBarrier) add(kWarpBarriers);
  if (instruction_->op == Op::kFence && instruction_->scope == emulator::Scope::kSystem) order_with_host();
}

void Counter::on_access(emulator::Region::Kind kind, uint64_t address) {
  const Op op = instruction_->op;
  if (kind == emulator::Region::Kind::kDevice && lines_.insert(address / kLineBytes).second) {
    if (op != Op::kStore) add(kLinesLoaded);
    if (op == Op::kStore || op == Op::kAtomic) add(kLinesStored);
  }
  if (kind == emulator::Region::Kind::kShared) use_banks(address);
  if (kind != emulator::Region::Kind::kHost) return;
  const Role& role = roles_[instruction_->statement];
  starts_round_ |= role.starts_round;
  if (role.reads_slot) since_barrier_.input_bytes += instruction_->bytes();
  if (std::exchange(has_reached_host_, true)) return;
  if (op == Op::kLoad) {
    const uint64_t ready_at = make_trip();
    for (const emulator::Register r : instruction_->outputs) {
      if (r != kNoRegister) warp_->ready_at[r] = ready_at;
    }
  }
  order_with_host();
}

void Counter::on_barrier() {
  add(kBarriers);
  for (Warp& warp : warps_) warp.trips = trips_;
  if (std::exchange(starts_round_, false)) rounds_.emplace_back();
  const Round done = std::exchange(since_barrier_, {});
  if (!rounds_.empty()) rounds_.back().add(done);
}

void Counter::add(Count count) {
  if (warp_->phase == kParking) return;
  ++since_barrier_.by_phase[warp_->phase][count];
  if (is_by_line_) ++since_barrier_.by_line[roles_[instruction_->statement].lines][count];
}

// A bank serves one word in a pass, to all the lanes that want it. Atomics on one word go one at a time.
void Counter::use_banks(uint64_t address) {
  const uint64_t last = (address + instruction_->bytes() - 1) / kBankBytes;
  for (uint64_t word = address / kBankBytes; word <= last; ++word) {
    if (!shared_words_.insert(word).second && instruction_->op != Op::kAtomic) continue;
    if (++bank_passes_[word % bank_passes_.size()] <= passes_) continue;
    ++passes_;
    add(kSharedPasses);
  }
}

// Returns when it is back.
uint64_t Counter::make_trip() {
  const uint64_t back_at = warp_->trips + 1;
  warp_->trips_asked = std::max(warp_->trips_asked, back_at);
  if (back_at > trips_) {
    trips_ = back_at;
    add(kTrips);
  }
  return back_at;
}

// Either order waits for the warp's earlier loads. A release then waits for its stores to reach the host.
void Counter::order_with_host() {
  const bool acquires = emulator::acquires(instruction_->order);
  const bool releases = emulator::releases(instruction_->order);
  if (acquires || releases) warp_->trips = std::max(warp_->trips, warp_->trips_asked);
  if (releases) warp_->trips = make_trip();
  if (acquires) add(kAcquires);
}

}  // namespace agentgpu::kernel_cost
