// What a span's attributes mean: OpenTelemetry's GenAI conventions, old and new, OpenLLMetry,
// OpenInference, and what libraries add to them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ctl/trace/output.hpp"
#include "ctl/trace/value.hpp"

namespace agentgpu::ctl::trace {

struct Tokens {
  std::optional<uint32_t> input{};
  std::optional<uint32_t> output{};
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

  [[nodiscard]] Tokens tokens() const;
  [[nodiscard]] std::string_view conversation() const { return conversation_.otherwise(session_).text(); }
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
  Value observation_type_;
  Value conversation_;
  Value session_;
  Value usage_details_;
  Value input_tokens_;
  Value output_tokens_;
  Value response_id_;
  bool names_model_ = false;
  bool is_own_work_ = false;
  bool has_failed_ = false;
  bool has_text_ = false;

  // Only a model call's are worth parsing.
  Value messages_;
  Value response_;
  Value raw_output_;
  Value any_agent_output_;
  Value tool_calls_;
  Value tool_names_;
  Value function_call_;
  Value finish_reasons_;
  Value stop_reason_;  // The provider's own.
  Output completions_;
  Output output_messages_;
  Output other_calls_;
  Output events_;
};

}  // namespace agentgpu::ctl::trace
