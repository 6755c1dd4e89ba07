#include "ctl/trace/output.hpp"

#include "ctl/trace/parser.hpp"

namespace agentgpu::ctl::trace {
namespace {

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Most outputs are text, which this spares the parser.
bool may_hold_tool_calls(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos || (text[first] != '[' && text[first] != '{')) return false;
  const char last = text[text.find_last_not_of(" \t\r\n")];
  return contains(text, "tool") || contains(text, "function") || (last != ']' && last != '}');
}

Value member_among(Value value, std::initializer_list<Key> keys) {
  for (const Key key : keys) {
    if (const Value member = member_of(value, key)) return member;
  }
  return {};
}

}  // namespace

Value scalar_of(Value value) {
  if (value.kind() == Kind::kArray) return {};
  if (value.kind() != Kind::kObject) return value;
  // The last is how Go's SDK prints it.
  const Value inner = value.any({"string_value", "int_value", "double_value", "bool_value", "value"});
  return inner.kind() < Kind::kArray ? inner : Value();
}

Value items_of(Value value) {
  if (value.kind() == Kind::kArray) return value;
  return value["type"].is({"stringslice"}) ? value["value"] : value["array_value"]["values"];
}

Value member_of(Value value, Key key) {
  const Value pairs = value["kvlist_value"]["values"];
  if (!pairs) return value[key];
  for (const Value pair : pairs) {
    if (pair["key"].is({key})) return pair["value"];
  }
  return {};
}

void Output::read(Value value) {
  const std::string_view text = scalar_of(value).text();
  // What OpenInference and Google's ADK write when they are told to record no content.
  if (text == "__REDACTED__" || text == "{}") return;
  if (!may_hold_tool_calls(text)) {
    if (value) add_text();
    return search(value);
  }
  const Embedded embedded(text);
  // What was cut off may have held a call.
  if (embedded.is_whole()) add_text();
  search(embedded.value());
}

void Output::read_tool_calls(Value list) {
  const Embedded embedded(scalar_of(list).text());
  for (const Value call : items_of(embedded.value().otherwise(list))) add_call(call);
}

void Output::read_tool_names(Value list) {
  const Embedded embedded(scalar_of(list).text());
  for (const Value name : items_of(embedded.value().otherwise(list))) add_tool(scalar_of(name).text());
}

void Output::read_finish(Value reasons) {
  for (const Value reason : items_of(reasons)) read_finish(reason);
  // A list may have been turned into a string.
  const std::string_view text = scalar_of(reasons).text();
  for (const std::string_view word : {"tool_call", "tool-call", "tool_use", "function_call", "TOOL_CALL"}) {
    if (contains(text, word)) suspect_tool();
  }
}

// It never looks into text or arguments, where the same words may stand as data.
void Output::search(Value value) {
  for (const Value item : items_of(value)) search(item);
  if (value.kind() != Kind::kObject) return;

  const Value type = scalar_of(member_of(value, "type"));
  if (type.is({"tool_call", "tool-call", "tool_use", "function_call", "custom_tool_call"}))
    return add_call(value);

  const uint32_t before = tool_calls_;
  for (const Key key : std::initializer_list<Key>{"parts", "content", "message", "choices", "candidates",
                                                  "output", "generations", "kwargs", "additional_kwargs"})
    search(member_of(value, key));
  // A message may list its calls again in an older form.
  if (tool_calls_ == before) {
    for (const Value call : items_of(member_of(value, "tool_calls"))) add_call(call);
  }
  if (const Value call = member_among(value, {"function_call", "tool_use"});
      tool_calls_ == before && member_of(call, "name"))
    add_call(call);
  read_finish(member_among(value, {"finish_reason", "stop_reason"}));
}

void Output::add_call(Value call) {
  const Value named = member_among(call, {"function", "custom", "tool_call"}).otherwise(call);
  const Value name = member_among(call, {"name", "tool_name"}).otherwise(member_of(named, "name"));
  add_tool(scalar_of(name).text());
}

void Output::add_tool(std::string_view name) {
  if (++tool_calls_ == 1) tool_ = name;
  raise(tool_calls_ == 1 && name.empty() ? Evidence::kUnnamedTool : Evidence::kTools);
}

void Output::keep_fuller(const Output& other) {
  if (std::pair(other.evidence_, other.tool_calls_) > std::pair(evidence_, tool_calls_)) *this = other;
}

std::string Output::route() const {
  if (evidence_ == Evidence::kFailure) return "error";
  if (evidence_ == Evidence::kUnnamedTool) return "tool:<unknown>";
  if (tool_calls_ == 0) return "final_or_text";
  return tool_calls_ == 1 ? "tool:" + tool_ : "tool:<multi>";
}

uint32_t Output::tool_calls() const {
  if (evidence_ == Evidence::kFailure) return 0;
  return evidence_ == Evidence::kUnnamedTool && tool_calls_ == 0 ? Observation::kUnknown : tool_calls_;
}

}  // namespace agentgpu::ctl::trace
