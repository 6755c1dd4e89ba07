#include "ctl/trace/conventions.hpp"

#include <string>

#include "ctl/trace/langfuse.hpp"
#include "ctl/trace/limits.hpp"
#include "ctl/trace/parser.hpp"
#include "ctl/trace/scalars.hpp"

namespace agentgpu::ctl::trace {
namespace {

template <typename Visit>
void for_each_attribute(Value attributes, const Visit& visit) {
  for (const Value attribute : attributes) {
    if (attributes.kind() == Kind::kObject) {
      visit(attribute.name(), attribute);
    } else {
      visit(attribute["key"].text(), attribute["value"]);
    }
  }
}

Value attribute_of(Value attributes, Key key) {
  Value found;
  for_each_attribute(attributes, [&](std::string_view name, Value value) {
    if (key_of(name) == key.hash) found = value;
  });
  return found;
}

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return text.starts_with(prefix); });
}

// any-agent writes the answer itself, or else a list of {"tool.name": ...}.
Output any_agent_output(Value value) {
  Output output;
  if (!value) return output;
  output.add_text();
  const Embedded embedded(scalar_of(value).text());
  for (const Value item : items_of(embedded.value().otherwise(value))) {
    if (const Value name = member_of(item, "tool.name")) output.add_tool(scalar_of(name).text());
  }
  return output;
}

// An attribute of a flattened message, such as gen_ai.completion.0.tool_calls.1.name. Calls that stand
// outside that list go to `other_calls`, because a message may give them in both places.
void read_flattened(std::string_view name, Value value, Output& output, Output& other_calls) {
  output.add_text();
  if (name.ends_with(".finish_reason")) output.read_finish(value);
  if (name.ends_with(".tool_calls")) output.read_tool_calls(value);
  const std::string_view text = scalar_of(value).text();
  const bool is_elsewhere =
      name.ends_with(".function_call.name") || name.ends_with(".function_call_name") ||
      (name.ends_with(".tool_call.function.name") && name.find(".contents.") != std::string_view::npos);
  if (is_elsewhere && !text.empty()) other_calls.add_tool(text);

  constexpr std::string_view kList = ".tool_calls.";
  const size_t list = name.find(kList);
  if (list == std::string_view::npos) return;
  output.suspect_tool();
  const std::string_view field = name.substr(name.find('.', list + kList.size()) + 1);
  if (field == "name" || field == "function.name" || field == "tool_call.function.name")
    output.add_tool(text);
}

}  // namespace

void Attributes::read(Value attributes) {
  for_each_attribute(attributes, [this](std::string_view name, Value value) { read(name, value); });
}

void Attributes::read(std::string_view name, Value value) {
  const bool is_nested = name == "gen_ai" || name == "llm" || name == "openinference" || name == "session" ||
                         name == "anthropic" || name == "ai" || name == "agentgpu" ||
                         (name == "llm.output_messages" && value.kind() == Kind::kArray);
  is_nested ? read_nested(std::string(name), value) : read_one(name, value);
}

// Some stores turn dotted names into nested objects.
void Attributes::read_nested(const std::string& name, Value value) {
  if (!value.front() || name == "gen_ai.output.messages" || name.ends_with(".finish_reasons") ||
      name.ends_with(".tool_names") || name == "ai.response.toolCalls" || name == "ai.response.object")
    return read_one(name, value);
  if (name.size() > kNameBytesMax) return;
  for (const Value part : value)
    read_nested(name + "." + std::string(value.kind() == Kind::kArray ? "0" : part.name()), part);
}

void Attributes::read_one(std::string_view name, Value value) {
  if (!value ||
      !starts_with_any(name, {"gen_ai.", "llm.", "openinference.", "error", "otel.", "traceloop.", "gcp.",
                              "ai.", "output.", "session.", "anthropic.", "langfuse.", "agentgpu."}))
    return;
  if (name.starts_with("gen_ai.completion.")) return read_flattened(name, value, completions_, other_calls_);
  if (name.starts_with("llm.output_messages."))
    return read_flattened(name, value, output_messages_, other_calls_);

  const Value scalar = scalar_of(value);
  switch (key_of(name)) {
    case key_of("gen_ai.operation.name"): operation_ = scalar; break;
    case key_of("openinference.span.kind"): kind_ = scalar; break;
    case key_of("llm.request.type"): request_type_ = scalar; break;
    case key_of("traceloop.span.kind"):
      is_own_work_ |= scalar.is({"workflow", "task", "agent", "tool"});
      break;
    case key_of("gen_ai.tool.name"):
    case key_of("ai.toolCall.name"): is_own_work_ = true; break;
    case key_of("gen_ai.request.model"):
    case key_of("gen_ai.response.model"): names_model_ = true; break;
    case key_of("gen_ai.response.id"): response_id_ = scalar; break;
    case key_of("langfuse.observation.type"): observation_type_ = scalar; break;

    case key_of("gen_ai.conversation.id"): conversation_ = scalar.text().empty() ? Value() : scalar; break;
    case key_of("session.id"):
    case key_of("langfuse.session.id"):
    case key_of("traceloop.association.properties.session_id"):
    case key_of("ai.telemetry.metadata.sessionId"):
      session_ = scalar.text().empty() ? session_ : scalar;
      break;

    case key_of("gen_ai.usage.input_tokens"): input_tokens_ = scalar; break;
    case key_of("gen_ai.usage.output_tokens"): output_tokens_ = scalar; break;
    case key_of("gen_ai.usage.prompt_tokens"):
    case key_of("llm.usage.prompt_tokens"):
    case key_of("llm.token_count.prompt"): input_tokens_ = input_tokens_.otherwise(scalar); break;
    case key_of("gen_ai.usage.completion_tokens"):
    case key_of("llm.usage.completion_tokens"):
    case key_of("llm.token_count.completion"): output_tokens_ = output_tokens_.otherwise(scalar); break;
    case key_of("langfuse.observation.usage_details"): usage_details_ = value; break;

    case key_of("gen_ai.output.messages"): messages_ = value; break;
    case key_of("gen_ai.completion"):
    case key_of("gcp.vertex.agent.llm_response"): response_ = value; break;
    case key_of("llm.function_call"): function_call_ = scalar; break;
    case key_of("langfuse.observation.output"):
    case key_of("output.value"): raw_output_ = value; break;
    case key_of("gen_ai.output"): any_agent_output_ = value; break;
    case key_of("ai.response.toolCalls"): tool_calls_ = value; break;
    case key_of("ai.response.text"):
    case key_of("ai.response.object"): has_text_ = true; break;
    case key_of("agentgpu.response.tool_names"): tool_names_ = value; break;
    case key_of("anthropic.message.stop_reason"):
    case key_of("llm.response.stop_reason"):
    case key_of("ai.response.finishReason"): stop_reason_ = scalar; break;
    case key_of("gen_ai.response.finish_reasons"):
    case key_of("llm.response.finish_reason"):
    case key_of("llm.finish_reason"): finish_reasons_ = value; break;

    case key_of("error.type"): has_failed_ |= !scalar.text().empty(); break;
    case key_of("error"):
      has_failed_ |= !scalar.text().empty() && !scalar.is({"false", "0", "none", "null"});
      break;
    case key_of("langfuse.observation.level"):
    case key_of("otel.status_code"): has_failed_ |= scalar.is({"error"}); break;
    default: break;
  }
}

bool Attributes::read_event(Value name, Value attributes, Value body) {
  // Jaeger makes the name a field, and logs had it as an attribute.
  name = name.otherwise(
      scalar_of(attribute_of(attributes, "event").otherwise(attribute_of(attributes, "event.name"))));
  if (name.is({"gen_ai.client.inference.operation.details", "gen_ai.content.completion"})) {
    const Value messages = attribute_of(attributes, "gen_ai.output.messages");
    messages_ = messages_.otherwise(messages);
    response_ = response_.otherwise(attribute_of(attributes, "gen_ai.completion"));
    input_tokens_ = input_tokens_.otherwise(scalar_of(attribute_of(attributes, "gen_ai.usage.input_tokens")));
    output_tokens_ =
        output_tokens_.otherwise(scalar_of(attribute_of(attributes, "gen_ai.usage.output_tokens")));
    return messages || response_ || input_tokens_ || output_tokens_;
  }
  if (!name.is({"gen_ai.choice"})) return false;

  // A span's event has no body, so each library finds it a place among the attributes.
  events_.add_text();
  const Value content = body.otherwise(attribute_of(attributes, "gen_ai.event.content"));
  events_.read(content.otherwise(attribute_of(attributes, "message")));
  if (events_.evidence() < Evidence::kTools) {
    for_each_attribute(attributes, [this](std::string_view field, Value value) {
      read_flattened(std::string(".").append(field), value, events_, other_calls_);
    });
  }
  return true;
}

std::optional<Role> Attributes::declared_role() const {
  if (operation_.is({"chat", "text_completion", "generate_content", "call_llm"})) return Role::kModelCall;
  if (operation_.is({"execute_tool", "invoke_agent", "create_agent", "invoke_workflow", "plan"}))
    return Role::kOwnWork;
  // To fetch a response generates nothing, though the span has the model and the output of a call that did.
  if (operation_.is({"embeddings", "retrieval", "rerank", "fetch_response", "agent_step"}) ||
      operation_.text().find("_memory") != std::string_view::npos)
    return Role::kOther;
  if (kind_.is({"llm"})) return Role::kModelCall;
  if (kind_.is({"tool", "agent", "guardrail", "evaluator"})) return Role::kOwnWork;
  if (kind_.is({"chain", "embedding", "retriever", "reranker", "prompt"})) return Role::kOther;
  if (request_type_.is({"chat", "completion"})) return Role::kModelCall;
  if (request_type_.is({"embedding", "rerank"})) return Role::kOther;
  // Langfuse's SDK calls whatever it wasn't told more about a "span".
  return observation_type_.is({"span"}) ? std::nullopt : role_of_observation(observation_type_);
}

Role Attributes::role(std::string_view span_name) const {
  if (const auto declared = declared_role()) return *declared;
  if (is_own_work_ ||
      starts_with_any(span_name, {"execute_tool", "invoke_agent", "create_agent", "agent_run"}))
    return Role::kOwnWork;
  if (span_name.find("mbedding") != std::string_view::npos) return Role::kOther;

  // The conventions had no operation at first, and let a provider name its own.
  const bool has_output =
      messages_ || response_ ||
      std::max({completions_.evidence(), output_messages_.evidence(), events_.evidence()}) != Evidence::kNone;
  const bool is_named = span_name == "call_llm" ||
                        starts_with_any(span_name, {"chat ", "text_completion ", "generate_content "});
  const bool has_answered = has_output || output_tokens_ || finish_reasons_ || stop_reason_;
  const bool is_call = names_model_ ? has_answered || (!operation_ && (is_named || has_failed_))
                                    : has_output && (is_named || output_tokens_);
  return is_call ? Role::kModelCall : Role::kOther;
}

Tokens Attributes::tokens() const {
  if (!input_tokens_ && !output_tokens_ && usage_details_) return tokens_of_observation(usage_details_);
  return {count_of(input_tokens_), count_of(output_tokens_)};
}

Output Attributes::output() const {
  Output output = any_agent_output(any_agent_output_);
  for (const Output* flattened : {&completions_, &output_messages_, &other_calls_, &events_})
    output.keep_fuller(*flattened);
  for (const Value whole : {messages_, response_}) {
    Output parsed;
    parsed.read(whole);
    output.keep_fuller(parsed);
  }
  if (tool_calls_ && output.evidence() < Evidence::kTools) output.read_tool_calls(tool_calls_);
  // Our own list is whole even where the messages were cut.
  Output named;
  named.read_tool_names(tool_names_);
  output.keep_fuller(named);
  if (function_call_ && output.evidence() < Evidence::kTools) {
    const Embedded call(function_call_.text());
    if (const Value name = call.value().any({"name", "function_name"})) output.add_tool(name.text());
  }
  if (output.evidence() == Evidence::kNone) output.read(raw_output_);
  if (has_text_ || tool_names_) output.add_text();
  output.read_finish(finish_reasons_);
  output.read_finish(stop_reason_);
  if (has_failed_) output.fail();
  return output;
}

}  // namespace agentgpu::ctl::trace
