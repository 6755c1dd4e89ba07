// `agentgpuctl session KEY`: what the daemon knows of one session.
#include <fmt/format.h>

#include <chrono>
#include <span>
#include <stdexcept>

#include "ctl/output/decision.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/runs/call_index.hpp"
#include "ctl/sessions/phrases.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl {
namespace {

constexpr std::chrono::seconds kAnswerTimeout{10};

using Origin = std::optional<runs::CallOrigin>;

void print_session_json(const std::string& key, const Origin& origin, const Decision& decision,
                        const NameText& text) {
  const agentgpu_inspection& session = *decision.inspection;
  Json vars = Json::object();
  for (const Value& var : std::span(session.vars, session.var_count)) vars.set(text(var.name), var.value);
  Json timers = Json::object();
  if (session.timeout_in_ms >= 0) timers.set("timeout_in_ms", session.timeout_in_ms);
  if (session.deadline_in_ms >= 0) timers.set("deadline_in_ms", session.deadline_in_ms);

  Json object = Json::object();
  object.set("session", key).set("run", decision.run);
  if (origin) object.set("tool", origin->tool).set("of", origin->key);
  object.set("program", text(session.program)).set("version", session.version);
  add_outcome(object, decision, text);
  if (session.queue != 0) object.set("queue", text(session.queue));
  object.set("vars", vars).set("timers", timers).set("age_ms", session.age_ms);
  if (session.has_seq != 0) object.set("seq", session.seq);
  object.set("keep", session.kept != 0).set("owned", session.owned != 0).print();
}

void print_session_text(const std::string& key, const Origin& origin, const Decision& decision,
                        const NameText& text) {
  const agentgpu_inspection& session = *decision.inspection;
  const auto row = [](std::string_view label, std::string_view value) {
    fmt::print("{:<9} {}\n", label, printable(value));
  };
  row("session", fmt::format("{}, run {}, opened {} ms ago", Json(key).text(), decision.run, session.age_ms));
  if (origin) row("tool", origin->phrase());
  row("program", fmt::format("{}, version {}", text(session.program), session.version));
  row("state",
      fmt::format("{}{}", text(decision.state), (decision.flags & AGENTGPU_FINAL) != 0 ? " (final)" : ""));
  if (decision.reason != AGENTGPU_REASON_NONE) row("fault", agentgpu_reason_text(decision.reason));
  if ((decision.flags & AGENTGPU_CALL) != 0) {
    row("call",
        fmt::format("{}: {} {}", decision.call, text(decision.effect), values_json(decision, text).text()));
    row("awaits", fmt::format("copies {} of {}", open_indexes_json(decision).text(), decision.count));
  }
  if (session.queue != 0) row("queue", text(session.queue));
  if ((decision.flags & AGENTGPU_RESULT) != 0) row("result", values_json(decision, text).text());
  if ((decision.flags & AGENTGPU_REPORT) != 0) row("report", values_json(decision, text).text());
  if (session.timeout_in_ms >= 0) row("timeout", fmt::format("in {} ms", session.timeout_in_ms));
  if (session.deadline_in_ms >= 0) row("deadline", fmt::format("in {} ms", session.deadline_in_ms));
  if (session.has_seq != 0) row("seq", fmt::to_string(session.seq));
  if (session.kept != 0) row("keep", "until closed");
  row("owner", session.owned != 0 ? "connected" : "none");
  for (uint32_t i = 0; i < session.var_count; ++i) {
    row(i == 0 ? "vars" : "", fmt::format("{} = {}", text(session.vars[i].name), session.vars[i].value));
  }
}

}  // namespace

int run_session(const Options& options, const std::string& key) {
  const Session session = session_of(key);
  Client client(options.socket);
  client.submit(inspect(session));
  const std::optional<Decision> decision = client.wait(kAnswerTimeout);
  if (!decision) {
    throw Error(
        AGENTGPU_ERROR_NO_DAEMON,
        fmt::format("the daemon gave no answer in {} s; see `agentgpuctl status`", kAnswerTimeout.count()));
  }
  if (decision->inspection == nullptr) {
    throw std::runtime_error(fmt::format("{}: {}{}", agentgpu_reason_text(decision->reason),
                                         program::quote(key), namespace_hint(options)));
  }
  (options.json ? print_session_json : print_session_text)(key, runs::CallIndex(options.socket).find(key),
                                                           *decision,
                                                           [&](Name name) { return client.text(name); });
  return kDone;
}

}  // namespace agentgpu::ctl
