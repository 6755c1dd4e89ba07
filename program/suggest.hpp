// For error messages: escapes and quotes what users typed, and suggests the name that they may have meant.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace agentgpu::program {

// Spells out control characters and bytes that are not UTF-8, as in "\n" and "\x1b".
std::string escape(std::string_view text);

// Escapes, cuts what is much longer than any name, and adds single quotes.
std::string quote(std::string_view text);

// The name that `typed` is most likely a slip for, if any is close. The first wins a tie.
std::optional<std::string_view> nearest(std::string_view typed, std::span<const std::string_view> names);

// The end of a message: "; did you mean 'x'?", or nothing if no name is close.
template <typename Names>
std::string suggest(std::string_view typed, const Names& names) {
  const std::vector<std::string_view> views(std::begin(names), std::end(names));
  const auto name = nearest(typed, views);
  return name ? "; did you mean " + quote(*name) + "?" : "";
}

}  // namespace agentgpu::program
