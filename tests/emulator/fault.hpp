#pragma once

#include <fmt/core.h>

#include <stdexcept>

namespace agentgpu::emulator {

// Something that a GPU would get wrong, hang on or refuse, or that the emulator does not know.
class Fault : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Fault(fmt::format_string<Args...> what, Args&&... args)
      : std::runtime_error(fmt::format(what, std::forward<Args>(args)...)) {}
};

}  // namespace agentgpu::emulator
