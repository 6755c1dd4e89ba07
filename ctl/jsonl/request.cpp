#include "ctl/jsonl/request.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "ctl/jsonl/reader.hpp"
#include "ctl/output/identity.hpp"
#include "ctl/output/text.hpp"
#include "program/suggest.hpp"
#include "shm/limits.hpp"

namespace agentgpu::ctl {
namespace {

using nlohmann::json;
using program::quote;

// A usable line has a depth of 2 and about 100 values.
constexpr int kDepthMax = 8;
constexpr int kValuesMax = 1024;
constexpr size_t kCauseBytesMax = 300;  // The parser repeats the token at fault, however long.

struct Verb {
  std::string_view name;
  uint8_t kind;
  std::array<std::string_view, 7> other_keys;
};
constexpr std::array<Verb, 6> kVerbs{{
    {"open", AGENTGPU_OPEN, {"session", "vars", "keep", "child"}},
    {"event", AGENTGPU_EVENT, {"session", "hash", "fields", "run", "call", "index", "seq"}},
    {"resume", AGENTGPU_RESUME, {"session", "hash", "run"}},
    {"close", AGENTGPU_CLOSE, {"session", "hash", "run"}},
    {"serve", AGENTGPU_SERVE, {"capacity"}},
    {"wait_ms", 0, {}},
}};

bool takes(const Verb& verb, std::string_view key) {
  return !key.empty() && (key == verb.name || std::ranges::count(verb.other_keys, key) > 0);
}

// Watches the parser for what it would let through.
class Guard {
 public:
  bool operator()(int depth, json::parse_event_t event, const json& parsed) {
    using Event = json::parse_event_t;
    if (event == Event::object_end) keys_.pop_back();
    if (event == Event::object_end || event == Event::array_end) return true;
    if (event == Event::key) {
      const auto& text = parsed.get_ref<const std::string&>();
      if (!keys_.back().insert(text).second) throw Refusal(fmt::format("{} is given twice", quote(text)));
      return true;
    }
    if (event == Event::object_start) keys_.emplace_back();
    if (depth > kDepthMax) throw Refusal(fmt::format("nested deeper than the limit of {}", kDepthMax));
    if (++values_ > kValuesMax) throw Refusal(fmt::format("more values than the limit of {}", kValuesMax));
    return true;
  }

 private:
  std::vector<std::set<std::string>> keys_;  // Of each open object.
  int values_ = 0;
};

json parse_object(std::string_view line) {
  if (line.size() > kLineBytesMax) {
    throw Refusal(fmt::format("the line is longer than the limit of {} bytes", grouped(kLineBytesMax)));
  }
  // The parser would take a zero byte for the end.
  if (line.find('\0') != std::string_view::npos) {
    throw Refusal("the line has a zero byte; the input must be UTF-8, not UTF-16");
  }
  try {
    json object = json::parse(line, Guard());
    if (!object.is_object()) throw Refusal("a line must be one JSON object");
    return object;
  } catch (const json::exception& error) {
    // Before the cause come the exception's id and a line number that is always 1.
    const std::string_view what = error.what();
    const size_t column = what.find("column");
    throw Refusal(fmt::format(
        "bad JSON: {}",
        what.substr(column == std::string_view::npos ? what.find(' ') + 1 : column, kCauseBytesMax)));
  }
}

[[noreturn]] void refuse_type(std::string_view key, std::string_view wanted, const json& value) {
  const bool shown = value.is_primitive() && !value.is_string();
  throw Refusal(fmt::format("{} must be {}, not {}{}", quote(key), wanted, shown ? "" : "a JSON ",
                            shown ? value.dump() : value.type_name()));
}

int64_t integer(std::string_view key, const json& value) {
  const bool too_large =
      value.is_number_unsigned() && value.get<uint64_t>() > uint64_t{std::numeric_limits<int64_t>::max()};
  if (!value.is_number_integer() || too_large) refuse_type(key, "a signed 64-bit integer", value);
  return value.get<int64_t>();
}

std::string text(std::string_view key, const json& value) {
  if (!value.is_string()) refuse_type(key, "a string", value);
  return value.get<std::string>();
}

Session hash(const json& value) {
  const std::optional<Session> session = parse_hash(text("hash", value));
  if (!session) throw Refusal("'hash' must be 32 hexadecimal digits");
  return *session;
}

uint32_t capacity(const json& value) {
  const int64_t copies = integer("capacity", value);
  if (copies < 0 || copies > limits::kCapacity)
    refuse_type("capacity", fmt::format("0 to {}", limits::kCapacity), value);
  return static_cast<uint32_t>(copies);
}

// A number that no session can have becomes the type's largest, which none has either. Left as it
// is, it would mean "any", or wrap around to a real one.
template <typename Id>
Id id(int64_t number, int64_t first) {
  return number >= first && std::in_range<Id>(number) ? static_cast<Id>(number)
                                                      : std::numeric_limits<Id>::max();
}

void refuse_unknown_keys(const json& object) {
  for (const auto& item : object.items()) {
    if (std::ranges::any_of(kVerbs, [&](const Verb& verb) { return takes(verb, item.key()); })) continue;
    std::vector<std::string_view> known;
    for (const Verb& verb : kVerbs) {
      known.push_back(verb.name);
      std::ranges::remove_copy(verb.other_keys, std::back_inserter(known), "");
    }
    throw Refusal(fmt::format("unknown key {}{}", quote(item.key()), program::suggest(item.key(), known)));
  }
}

const Verb& verb_of(const json& object) {
  const Verb* found = nullptr;
  for (const Verb& verb : kVerbs) {
    if (!object.contains(verb.name)) continue;
    if (found != nullptr) {
      throw Refusal(fmt::format("'{}' and '{}' need a line each", found->name, verb.name));
    }
    found = &verb;
  }
  if (found == nullptr)
    throw Refusal("a line needs one of 'open', 'event', 'resume', 'close', 'serve' and 'wait_ms'");
  return *found;
}

void read_values(std::string_view key, const json& value, Request& request) {
  if (!value.is_object()) refuse_type(key, "an object", value);
  for (const auto& item : value.items()) {
    request.values.emplace_back(item.key(), integer(item.key(), item.value()));
  }
}

void read_member(const std::string& key, const json& value, Request& request) {
  Input& input = request.input;
  if (key == "open" || key == "event" || key == "serve") {
    request.name = text(key, value);
  } else if (key == "hash") {
    input.session = hash(value);
  } else if (key == "capacity") {
    input.index = capacity(value);
  } else if (key == "resume" || key == "close") {
    if (value != true) refuse_type(key, "true", value);
  } else if (key == "vars" || key == "fields") {
    read_values(key, value, request);
  } else if (key == "keep" || key == "child") {
    if (!value.is_boolean()) refuse_type(key, "true or false", value);
    const uint8_t flag = key == "keep" ? AGENTGPU_KEEP : AGENTGPU_CHILD;
    if (value.get<bool>()) input.flags |= flag;
  } else if (key == "seq") {
    input.seq = integer(key, value);
    input.flags |= AGENTGPU_HAS_SEQ;
  } else if (key == "run") {
    input.run = id<uint64_t>(integer(key, value), 1);
  } else if (key == "call") {
    input.call = id<uint32_t>(integer(key, value), 1);
  } else if (key == "index") {
    input.index = id<uint32_t>(integer(key, value), 0);
  } else if (key == "wait_ms") {
    if (integer(key, value) < 0) refuse_type(key, "0 or more", value);
    request.wait_ms = value.get<int64_t>();
  }
}

}  // namespace

void parse_request(std::string_view line, Request& request) {
  const json object = parse_object(line);
  if (object.contains("session")) request.key = text("session", object["session"]);
  refuse_unknown_keys(object);

  const Verb& verb = verb_of(object);
  request.input.kind = verb.kind;
  if (verb.kind == AGENTGPU_SERVE) request.input.index = 1;
  for (const auto& item : object.items()) {
    if (!takes(verb, item.key())) {
      throw Refusal(fmt::format("'{}' does not go with '{}'", item.key(), verb.name));
    }
    read_member(item.key(), item.value(), request);
  }
  const bool has_hash = object.contains("hash");
  if (request.key && has_hash) throw Refusal("'hash' stands in for 'session', so give only one");
  if (takes(verb, "session") && !request.key && !has_hash) {
    throw Refusal(fmt::format("'{}' needs a 'session'", verb.name));
  }
}

}  // namespace agentgpu::ctl
