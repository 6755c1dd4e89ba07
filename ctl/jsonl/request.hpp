// What one line of JSON asks for.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::ctl {

// A line that can't be used.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Request {
  std::optional<int64_t> wait_ms;  // If set, nothing else is.

  std::optional<std::string> key;
  Input input{};     // Complete but for the names, and for the session if the line has its key.
  std::string name;  // The program, the event or the queue.
  std::vector<std::pair<std::string, int64_t>> values;
};

// Throws a `Refusal`. `request` then holds the key, if the line has one.
void parse_request(std::string_view line, Request& request);

}  // namespace agentgpu::ctl
