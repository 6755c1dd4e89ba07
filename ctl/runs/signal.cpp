// `agentgpuctl signal`. It follows `deliver` in python/agentgpu/_runs/control.py: the store numbers the
// signals, and the flow's session then hears of the number.
#include <fmt/format.h>

#include "ctl/output/printable.hpp"
#include "ctl/runs/commands.hpp"
#include "ctl/runs/daemon_link.hpp"
#include "ctl/runs/typed_text.hpp"
#include "ctl/runs/wording.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::runs {
namespace {

// The flow must be able to read it, and pydantic reads no JSON that is much deeper.
constexpr int kValueNestingMax = 100;

// A string is stored as it is, and any other value as JSON, with its keys in their order.
Record value_record(const std::string& typed) try {
  const Record value = parse_exactly(typed, kValueNestingMax);
  if (value.is_string()) return {{"text", value}};
  return {{"text", nlohmann::ordered_json::parse(typed).dump()}, {"as", "json"}};
} catch (const std::invalid_argument& error) {
  throw UsageError(
      fmt::format(R"(the value must be JSON, such as true, '"yes"' or '{{"euros": 20}}': {})", error.what()));
}

bool deliver(DaemonLink& link, const std::string& key, const Record& signal) {
  const std::optional<SessionView> session = link.inspect(key);
  const std::optional<Record> start = link.read(key, "start");
  if (start && !start->contains("flow")) {
    throw std::runtime_error(fmt::format(
        "the key {} names a run of an agent, and only a flow receives signals", program::quote(key)));
  }
  if (!session || session->is_final || session->is_lock()) return false;
  if (!start) {
    const std::optional<SessionView> again = link.inspect(key);
    if (!again || again->run != session->run || again->is_final) return false;  // It has just ended.
    throw std::runtime_error(
        fmt::format("the key {} names a session that is no run in the daemon's store; if it is a flow, use "
                    "Runtime.signal()",
                    program::quote(key)));
  }
  int64_t number = session->var("messages") + 1;
  while (!link.add(key, numbered("message", number), signal)) ++number;
  if (link.tell(key, "message", {"number", number}, session->run)) return true;
  // If it has just been forgotten, nobody else would remove our record. A run without a key keeps its row.
  if (!link.read(key, "start")) link.forget(key, INT64_MAX);
  return false;
}

}  // namespace

int send_signal(const Options& options, const SignalOptions& signal) {
  Record record = value_record(signal.value);
  if (signal.name.empty()) throw UsageError("NAME: it is empty");
  record["signal"] = checked_name("NAME", signal.name);
  if (signal.id) record["id"] = checked_name("--id", *signal.id);

  DaemonLink link(options.socket);
  record["at"] = date_ms();
  const bool is_sent = deliver(link, signal.key, record);
  if (options.json) {
    Json::object().set("key", signal.key).set("name", signal.name).set("sent", is_sent).print();
  } else if (is_sent) {
    const std::optional<SessionView> session = link.inspect(signal.key);
    fmt::print("sent {} to the flow {}{}\n", printable(Json(signal.name).text(), Escape::kAllInvisible),
               printable(Json(signal.key).text(), Escape::kAllInvisible),
               session && !session->is_owned ? "; it goes on when a process serves or recovers it" : "");
  } else {
    throw std::runtime_error(fmt::format("no flow with the key {} is under way{}", program::quote(signal.key),
                                         elsewhere_hint(options)));
  }
  return is_sent ? kDone : kFailed;
}

}  // namespace agentgpu::ctl::runs
