// Reads Langfuse's observations and traces: from its API, its downloads and its exports to blob storage.
#include "ctl/trace/langfuse.hpp"

#include <algorithm>

#include "ctl/trace/formats.hpp"
#include "ctl/trace/limits.hpp"
#include "ctl/trace/scalars.hpp"

namespace agentgpu::ctl::trace {
namespace {

// Exports write an empty string for what was not set.
Value if_set(Value value) { return value.kind() == Kind::kString && value.text().empty() ? Value() : value; }

Tokens tokens_of(Value observation) {
  const Tokens details = tokens_of_observation(observation["usage_details"]);
  if (details.input || details.output) return details;
  // These older fields are 0 where nothing was reported.
  const Value usage = observation["usage"].otherwise(observation);
  const auto count = [&](Key own, std::initializer_list<Key> others) {
    return count_of(observation["usage"][own].otherwise(usage.any(others)));
  };
  const Tokens older{count("input", {"prompt_tokens", "input_usage"}),
                     count("output", {"completion_tokens", "output_usage"})};
  return older.input > 0U || older.output > 0U ? older : Tokens{};
}

Output output_of(Value observation) {
  Output output;
  output.read(if_set(observation["output"]));
  Output named;
  named.read_tool_names(observation["tool_call_names"]);
  output.keep_fuller(named);
  if (observation["level"].is({"error"})) output.fail();
  return output;
}

// In the older exports only a trace's own record has the session. A score has a `trace_id` or a `data_type`.
bool read_trace(Value record, Collection& collection) {
  if (!record["id"] || !record["timestamp"] || record.any({"trace_id", "data_type", "type"}) ||
      !record.any({"project_id", "html_path", "bookmarked", "public"}))
    return false;
  if (const std::string_view session = record["session_id"].text(); !session.empty())
    collection.add_conversation(collection.sessions().number(record["id"]), session);
  return true;
}

}  // namespace

std::optional<Role> role_of_observation(Value type) {
  if (type.is({"generation"})) return Role::kModelCall;
  if (type.is({"agent", "tool", "guardrail", "evaluator"})) return Role::kOwnWork;
  if (type.is({"span", "event", "chain", "retriever", "embedding"})) return Role::kOther;
  return std::nullopt;
}

// Cached and reasoning tokens are counted apart. Langfuse adds up all whose names say "input" or "output".
Tokens tokens_of_observation(Value details) {
  const Embedded embedded(scalar_of(details).text());
  const Value counts = embedded.value().otherwise(details);
  const auto sum = [&](std::string_view word, Key otherwise) {
    std::optional<uint32_t> total;
    for (const Value part : counts) {
      const auto count = count_of(part);
      if (count && part.name().find(word) != std::string_view::npos)
        total = static_cast<uint32_t>(std::min<uint64_t>(uint64_t{total.value_or(0)} + *count, kCountMax));
    }
    return total ? total : count_of(counts[otherwise]);
  };
  return {sum("input", "prompt_tokens"), sum("output", "completion_tokens")};
}

bool read_langfuse(const Record& record, Collection& collection) {
  const Value value = record.value;
  if (value.any({"attributes", "span_id", "context"})) return false;
  const auto role = role_of_observation(value["type"]);
  if (!role) return read_trace(value, collection);
  const Value trace_id = if_set(value["trace_id"]).otherwise(record.envelope["id"]);
  if (!value["start_time"] || (!trace_id && role != Role::kModelCall)) return false;

  const Value conversation = if_set(value["session_id"]).otherwise(record.envelope["session_id"]);
  SpanRecord span{.role = *role, .trace_id = trace_id, .conversation = conversation.text()};
  span.call.id = span_id_of(value["id"]);
  span.call.parent = span_id_of(if_set(value["parent_observation_id"]));
  span.call.start_ns = nanoseconds_of(value["start_time"], Unit::kByMagnitude);
  span.call.end_ns = nanoseconds_of(if_set(value["end_time"]), Unit::kByMagnitude);
  if (role == Role::kModelCall) {
    const Tokens tokens = tokens_of(value);
    span.call.input_tokens = tokens.input;
    span.call.output_tokens = tokens.output;
    span.call.output = output_of(value);
  }
  collection.add_span(span);
  return true;
}

}  // namespace agentgpu::ctl::trace
