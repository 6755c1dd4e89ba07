// The tool calls in a model's output, in the shapes of OpenTelemetry, OpenAI, Anthropic, Gemini, Bedrock and
// LangChain.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ctl/trace/observation.hpp"
#include "ctl/trace/value.hpp"

namespace agentgpu::ctl::trace {

// OTLP wraps every value, as in {"intValue": "7"}. These see through that, and take plain JSON too.
Value scalar_of(Value value);
Value items_of(Value value);
Value member_of(Value value, Key key);

class Output {
 public:
  // Takes messages, choices, parts or a provider's whole response; structured, or as JSON in a string.
  void read(Value value);
  // Takes a list of nothing but tool calls, in the same two ways.
  void read_tool_calls(Value list);
  // Takes a list of the names of the tools that were called, likewise.
  void read_tool_names(Value list);
  // Takes a finish reason, or a list of them.
  void read_finish(Value reasons);

  void add_text() { raise(Evidence::kText); }
  void suspect_tool() { raise(Evidence::kUnnamedTool); }
  void add_tool(std::string_view name);
  void fail() { raise(Evidence::kFailure); }

  // Conventions overlap, so two accounts of one output are never added up: the fuller one stands.
  void keep_fuller(const Output& other);

  [[nodiscard]] Evidence evidence() const { return evidence_; }
  [[nodiscard]] std::string route() const;
  // `Observation::kUnknown` if only the finish reason tells of them.
  [[nodiscard]] uint32_t tool_calls() const;

 private:
  void raise(Evidence evidence) { evidence_ = std::max(evidence_, evidence); }
  void search(Value value);
  void add_call(Value call);

  Evidence evidence_ = Evidence::kNone;
  uint32_t tool_calls_ = 0;
  std::string tool_;
};

}  // namespace agentgpu::ctl::trace
