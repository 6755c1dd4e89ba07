// How the compiler's stages refuse a text. `compile` adds the file's name.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <utility>

#include "program/program.hpp"

namespace agentgpu::program {

template <typename... Args>
[[noreturn]] void refuse(uint32_t line, fmt::format_string<Args...> cause, Args&&... args) {
  throw Error({}, line, fmt::format(cause, std::forward<Args>(args)...));
}

}  // namespace agentgpu::program
