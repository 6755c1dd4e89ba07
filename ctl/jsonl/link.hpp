// The scheduler as the JSON Lines driver sees it: a daemon, or one in this process.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::ctl {

class Transport {
 public:
  using OnNotice = std::function<void(const Decision&)>;

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  // As agentgpu_find_name and agentgpu_name_text.
  virtual Name find_name(const std::string& text) = 0;
  virtual std::string_view name_text(Name name) = 0;

  // Submits the input and returns its decision.
  virtual Decision exchange(const Input& input, const OnNotice& on_notice) = 0;
  // Called once a line's answer is printed, for the work that it set off where that is already known.
  virtual void finish_line(const OnNotice& /*on_notice*/) {}
  // Throws a `Refusal` if the clock can't go that far.
  virtual void pass_time(int64_t duration_ms, const OnNotice& on_notice) = 0;
  // Called before standard input is read. Where time passes by itself, it returns once there is input.
  virtual void await_input(const OnNotice& on_notice) = 0;
};

// Answers each line of standard input on standard output, and returns the exit code.
int drive(Transport& link);

}  // namespace agentgpu::ctl
