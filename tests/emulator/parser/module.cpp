#include "tests/emulator/parser/module.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <boost/core/demangle.hpp>

namespace agentgpu::emulator {

const Entry* Module::find(std::string_view entry) const {
  const auto found = std::ranges::find(entries, entry, &Entry::name);
  return found != entries.end() ? &*found : nullptr;
}

std::vector<Frame> Module::frames_of(const Statement& statement) const {
  std::vector<Frame> chain;
  for (uint32_t at = statement.frame; at != kNoFrame; at = frames[at].caller) chain.push_back(frames[at]);
  return chain;
}

std::string Module::function_of(const Frame& frame) const {
  return frame.function.empty() ? "" : boost::core::demangle(strings.at(frame.function).c_str());
}

std::string Module::describe(const Statement& statement) const {
  std::string lines = fmt::format("  PTX line {}: {}", statement.ptx_line, statement.text);
  for (const Frame& frame : frames_of(statement))
    lines += fmt::format("\n    at {}:{}", files.at(frame.file), frame.line);
  return lines;
}

}  // namespace agentgpu::emulator
