#include "shm/policy.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "shm/duration.hpp"

namespace agentgpu::shm {

Policy::Kind kind_named(std::string_view name) {
  return static_cast<Policy::Kind>(std::ranges::find(Policy::kNames, name) - Policy::kNames.begin());
}

void check(const Policy& policy) {
  const auto require = [](bool holds, const std::string& cause) {
    if (!holds) throw std::invalid_argument(cause);
  };
  require(policy.min_batch >= 1, "the smallest cohort is at least 1");
  require(policy.max_batch <= limits::kCohort,
          "the largest cohort is at most " + std::to_string(limits::kCohort));
  require(policy.min_batch <= policy.max_batch, "the smallest cohort, " + std::to_string(policy.min_batch) +
                                                    ", is above the largest, " +
                                                    std::to_string(policy.max_batch));
  if (policy.kind == Policy::Kind::kEager && !policy.has_deadline()) return;
  require(policy.has_deadline(), "the " + std::string(policy.name()) + " policy needs a deadline");
  require(policy.deadline_ns >= 0 && policy.deadline_ns <= limits::kDeadlineNs,
          "a deadline is from 0 to " + format_duration(limits::kDeadlineNs));
}

}  // namespace agentgpu::shm
