// How long a cohort takes on one engine, and from what size the GPU is the quicker.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "ctl/calibrate/session_group.hpp"

namespace agentgpu::ctl::calibrate {

inline constexpr std::array<uint32_t, 8> kSizes{8, 16, 32, 64, 128, 256, 512, limits::kCohort};
using Times = std::array<int64_t, kSizes.size()>;  // In ns, by size.

class Timing {
 public:
  Timing(harness::Harness& harness, const program::Program& program, const std::vector<Path>& paths);

  // Warms the engine up, and then times each path once at each size. Throws if a result is not as expected.
  void repeat();

  // For each size, the mean over the paths of the median over the repeats.
  [[nodiscard]] Times times() const;
  // Timed steps, and those whose results could be compared.
  [[nodiscard]] uint64_t steps() const { return steps_; }
  [[nodiscard]] uint64_t compared() const { return compared_; }

 private:
  int64_t time(const Path& path, uint32_t size);

  harness::Harness& harness_;
  SessionGroup group_;
  const std::vector<Path>& paths_;
  std::vector<std::array<std::vector<int64_t>, kSizes.size()>> samples_ns_;  // By path and size.
  uint64_t steps_ = 0;
  uint64_t compared_ = 0;
};

// The smallest size from which the GPU wins at every larger size.
std::optional<uint32_t> measured_min_batch(const Times& cpu, const Times& gpu);

}  // namespace agentgpu::ctl::calibrate
