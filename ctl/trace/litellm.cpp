// Reads LiteLLM's standard logging payload.
#include <fmt/core.h>

#include "ctl/trace/formats.hpp"
#include "ctl/trace/scalars.hpp"

namespace agentgpu::ctl::trace {
namespace {

bool is_health_check(Value entry) {
  constexpr std::string_view kTag = "litellm-internal-health-check";
  for (const Value tag : entry["request_tags"]) {
    if (tag.text() == kTag) return true;
  }
  return entry["metadata"]["user_api_key_alias"].text() == kTag;
}

// Each has an asynchronous form, with an "a" before it.
bool generates_text(Value call_type) {
  const auto is_known = [](std::string_view name) {
    return is_among(key_of(name), {"completion", "text_completion", "responses", "anthropic_messages",
                                   "generate_content", "generate_content_stream"});
  };
  const std::string_view name = call_type.text();
  return is_known(name) || (name.starts_with('a') && is_known(name.substr(1)));
}

}  // namespace

void LiteLlmLogs::start_file(const std::string& path) {
  path_ = path;
  session_.reset();
}

// A copy of a log is the same session under any name. Another log of that name in another folder is not.
uint32_t LiteLlmLogs::session_of(uint64_t first_entry, Sessions& sessions) {
  const auto [known, is_new] = sessions_by_first_entry_.try_emplace(first_entry);
  if (!is_new) return known->second;
  const std::string folder = path_.substr(0, path_.rfind('/') + 1);
  const std::string name = path_.substr(folder.size(), path_.find('.', folder.size() + 1) - folder.size());
  const bool is_taken = folders_by_name_.try_emplace(name, folder).first->second != folder;
  return known->second = sessions.number(is_taken ? (folder.empty() ? "./" : folder) + name : name);
}

bool LiteLlmLogs::read(Value entry, Collection& collection) {
  const Value call_type = entry["call_type"];
  if (!call_type || !entry.any({"startTime", "endTime"})) return false;
  const auto start_ns = nanoseconds_of(entry["startTime"], Unit::kByMagnitude);
  const auto end_ns = nanoseconds_of(entry["endTime"], Unit::kByMagnitude);
  const std::string_view request = entry.any({"id", "request_id"}).text();
  // The attempts at one request may share its id.
  const uint64_t id =
      std::hash<std::string>()(fmt::format("{} {} {}", request, start_ns.value_or(0), end_ns.value_or(0)));
  const std::string_view named = entry["session_id"].text();
  if (named.empty() && !session_) session_ = session_of(id, collection.sessions());
  const uint32_t session = named.empty() ? session_.value_or(0) : collection.sessions().number(named);
  collection.note_start(session, start_ns.value_or(INT64_MAX));

  if (is_health_check(entry)) {
    collection.notes().count(Note::kHealthCheck);
    return true;
  }
  const bool has_failed = entry["status"].is({"failure"});
  // A request that the proxy turns away has no type.
  if (!generates_text(call_type) && !(has_failed && call_type.text().empty())) {
    collection.notes().count(Note::kOtherRequest);
    return true;
  }
  CallRecord call{.session = session, .id = id, .start_ns = start_ns, .end_ns = end_ns};
  if (has_failed) {
    call.output.fail();  // Its counts are 0, which stands for unknown.
  } else {
    call.response_id = request;
    call.output.read(entry["response"]);
    call.input_tokens = count_of(entry["prompt_tokens"]);
    call.output_tokens = count_of(entry["completion_tokens"]);
  }
  collection.add_call(call);
  return true;
}

}  // namespace agentgpu::ctl::trace
