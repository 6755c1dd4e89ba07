// How a failure crosses the C ABI: a code, and a cause kept for the thread.
#pragma once

#include <stdexcept>
#include <string_view>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::client {

// Returns `code`. It does not allocate, since a full ring is reported on the hot path.
[[gnu::cold]] int fail(int code, std::string_view cause) noexcept;

// Returns 0, or the code of what `action` threw.
template <typename Action>
int guarded(Action action) noexcept {
  try {
    action();
    return 0;
  } catch (const Error& error) {
    return fail(error.code(), error.what());
  } catch (const std::invalid_argument& error) {
    return fail(AGENTGPU_ERROR_INVALID, error.what());
  } catch (const std::exception& error) {
    return fail(AGENTGPU_ERROR_SYSTEM, error.what());
  }
}

}  // namespace agentgpu::client
