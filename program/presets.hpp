// The programs that come with the product: the files in program/presets, built in.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace agentgpu::program {

// The preset's text, for `compile`.
std::optional<std::string_view> preset(std::string_view name);

// In alphabetical order.
std::vector<std::string_view> preset_names();

}  // namespace agentgpu::program
