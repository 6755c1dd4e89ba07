// Single requests to a daemon's payload store.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "agentgpu/agentgpu_store.hpp"

namespace agentgpu::test {

// False if the quota refuses it.
[[nodiscard]] inline bool put(Store& store, std::string_view key, std::string_view data) {
  return store.carry_out(std::array{store_request(AGENTGPU_PUT, key, "", data)}).empty();
}

inline std::optional<std::string> get(Store& store, std::string_view key) {
  const auto answers = store.carry_out(std::array{store_request(AGENTGPU_GET, key)});
  return answers.empty() ? std::nullopt : std::optional(std::string(data_of(answers[0])));
}

// Returns what the wait does: 1 if it is stored, or an error.
inline int try_to_put(Store& store, std::string_view key, std::string_view data) {
  const StoreRequest request = store_request(AGENTGPU_PUT, key, "", data);
  const int error = agentgpu_store_submit(store.get(), &request, 1);
  return error < 0 ? error : agentgpu_store_wait(store.get(), -1, nullptr);
}

}  // namespace agentgpu::test
