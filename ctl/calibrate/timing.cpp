#include "ctl/calibrate/timing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "ctl/calibrate/step_search.hpp"

namespace agentgpu::ctl::calibrate {

Timing::Timing(harness::Harness& harness, const program::Program& program, const std::vector<Path>& paths)
    : harness_(harness), group_(harness, program), paths_(paths), samples_ns_(paths.size()) {}

void Timing::repeat() {
  group_.run(paths_.front(), kSizes.back());
  for (size_t path = 0; path < paths_.size(); ++path) {
    for (size_t i = 0; i < kSizes.size(); ++i) samples_ns_[path][i].push_back(time(paths_[path], kSizes[i]));
    harness_.wait(harness_.now_ns());  // Lets it see a signal.
  }
}

int64_t Timing::time(const Path& path, uint32_t size) {
  const Trial trial = group_.run(path, size);
  steps_ += size;
  if (path.expected.empty() || trial.whole_ns >= kSteadyNs) return trial.step_ns;
  if (!std::ranges::equal(trial.digests, std::span(path.expected).first(size))) {
    throw std::runtime_error(
        fmt::format("in a cohort of {} at {}, the {} engine decided otherwise than `simulate` does", size,
                    path.route, harness_.engine()));
  }
  compared_ += size;
  return trial.step_ns;
}

Times Timing::times() const {
  Times times{};
  for (size_t i = 0; i < kSizes.size(); ++i) {
    for (const auto& by_size : samples_ns_) {
      std::vector<int64_t> samples_ns = by_size[i];
      const auto middle = samples_ns.begin() + std::ssize(samples_ns) / 2;
      std::ranges::nth_element(samples_ns, middle);
      times[i] += *middle;
    }
    times[i] /= std::ssize(paths_);
  }
  return times;
}

std::optional<uint32_t> measured_min_batch(const Times& cpu, const Times& gpu) {
  std::optional<uint32_t> smallest;
  for (size_t end = kSizes.size(); end > 0 && gpu[end - 1] < cpu[end - 1]; --end) smallest = kSizes[end - 1];
  return smallest;
}

}  // namespace agentgpu::ctl::calibrate
