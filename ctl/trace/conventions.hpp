// What a span's attributes mean: OpenTelemetry's GenAI conventions, old and new, OpenLLMetry and
// OpenInference.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ctl/trace/output.hpp"
#include "ctl/trace/value.hpp"

namespace agentgpu::ctl::trace {

enum class Role : uint8_t {
  kModelCall,
  kOwnWork,  // A tool or an agent: a model call inside it is not the one outside it.
  kOther,
};

// Valid as long as the values that it has read.
class Attributes {
 public:
  // Takes an object, or a list of {key, value}.
  void read(Value attributes);
  void read(std::string_view name, Value value);
  // Takes a span's event or a log record. False if that is not about the model's output.
  bool read_event(Value name, Value attributes, Value body = {});

  void fail() { has_failed_ = true; }

  [[nodiscard]] Role role(std::string_view span_name) const;
  [[nodiscard]] Output output() const;

  [[nodiscard]] Value input_tokens() const { return input_tokens_; }
  [[nodiscard]] Value output_tokens() const { return output_tokens_; }
  [[nodiscard]] Value response_id() const { return response_id_; }

  // For Phoenix, which moves this attribute into the span.
  void assume_kind(Value kind) { kind_ = kind_.otherwise(kind); }

 private:
  void read_one(std::string_view name, Value value);
  void read_nested(const std::string& name, Value value);
  [[nodiscard]] std::optional<Role> declared_role() const;

  Value operation_;
  Value kind_;
  Value request_type_;
  Value input_tokens_;
  Value output_tokens_;
  Value response_id_;
  bool names_model_ = false;
  bool is_own_work_ = false;
  bool has_failed_ = false;

  // Only a model call's are worth parsing.
  Value messages_;
  Value response_;
  Value raw_output_;
  Value any_agent_output_;
  Value tool_calls_;
  Value function_call_;
  Value finish_reasons_;
  Output completions_;
  Output output_messages_;
  Output other_calls_;
  Output events_;
};

}  // namespace agentgpu::ctl::trace
