// Makes text safe in a page of HTML.
#pragma once

#include <string>
#include <string_view>

namespace agentgpu::ctl {

// For an element's content, or an attribute's value in quotes.
inline std::string html(std::string_view text) {
  std::string safe;
  safe.reserve(text.size());
  for (const char c : text) {
    if (c == '<' || c == '>' || c == '&' || c == '"' || c == '\'') {
      safe.append("&#").append(std::to_string(c)) += ';';
    } else {
      safe += c;
    }
  }
  return safe;
}

}  // namespace agentgpu::ctl
