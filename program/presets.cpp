#include "program/presets.hpp"

#include <array>

namespace agentgpu::program {
namespace {

struct Preset {
  std::string_view name;
  std::string_view text;
};

constexpr std::array kPresets = {
#include "presets.inc"
};

}  // namespace

std::optional<std::string_view> preset(std::string_view name) {
  for (const Preset& one : kPresets) {
    if (one.name == name) return one.text;
  }
  return std::nullopt;
}

std::vector<std::string_view> preset_names() {
  std::vector<std::string_view> names;
  names.reserve(kPresets.size());
  for (const Preset& one : kPresets) names.push_back(one.name);
  return names;
}

}  // namespace agentgpu::program
