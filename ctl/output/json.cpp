#include "ctl/output/json.hpp"

#include <fmt/format.h>

#include <utility>

#include "ctl/output/printable.hpp"

namespace agentgpu::ctl {

Json& Json::set(std::string_view key, Json value) {
  value_[std::string(key)] = std::move(value.value_);
  return *this;
}

Json& Json::push(Json value) {
  value_.push_back(std::move(value.value_));
  return *this;
}

// The library puts a space after a colon only when it also breaks lines, so the lines are joined again.
// A line feed within a string is escaped, and so is not among them.
std::string Json::text() const {
  std::string line = value_.dump(0, ' ', false, nlohmann::json::error_handler_t::replace);
  for (size_t at = line.find(",\n"); at != std::string::npos; at = line.find(",\n", at)) line[at + 1] = ' ';
  std::erase(line, '\n');
  return printable(line);
}

void Json::print() const { fmt::print("{}\n", text()); }

}  // namespace agentgpu::ctl
