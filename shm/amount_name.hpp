// How an amount is shown to people. The Python package says in a key what it counts.
#pragma once

#include <cstdint>
#include <string_view>

#include "shm/sharding.hpp"

namespace agentgpu::shm {

struct AmountName {
  explicit constexpr AmountName(std::string_view key)
      : text(key.starts_with(kSharedPrefix) ? key.substr(kSharedPrefix.size()) : key),
        is_cost(text.starts_with("cost/") || key.starts_with("agentgpu/budget/cost/")) {}

  // Money is counted in billionths.
  [[nodiscard]] constexpr double in_units(int64_t count) const {
    return static_cast<double>(count) / (is_cost ? 1e9 : 1);
  }

  std::string_view text;  // Such as "cost/acme" or "rate/openai".
  bool is_cost;
};

}  // namespace agentgpu::shm
