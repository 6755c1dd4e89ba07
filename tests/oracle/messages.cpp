#include "tests/oracle/messages.hpp"

#include <fmt/core.h>

#include <array>

namespace oracle {
namespace {

template <typename List>
std::string braced(const List& values) {
  std::string text;
  for (const auto& [name, value] : values)
    text += fmt::format("{}{}={}", text.empty() ? "" : " ", name, value);
  return "{" + text + "}";
}

std::string flag(const char* name, bool set) { return set ? fmt::format(" {}", name) : ""; }

template <typename T>
std::string member(const char* name, const T& value) {
  return value == T{} ? "" : fmt::format(" {}={}", name, value);
}

std::string member(const char* name, const std::optional<int64_t>& value) {
  return value ? fmt::format(" {}={}", name, *value) : "";
}

std::string describe(const Call& call) {
  std::string text =
      fmt::format(" call={} {}{} count={}", call.id, call.effect, braced(call.args), call.count);
  text += flag("elsewhere", call.elsewhere) + flag("redelivered", call.redelivered);
  text += flag("open:", !call.open_indexes.empty());
  for (const uint32_t index : call.open_indexes) text += fmt::format(" {}", index);
  return text;
}

}  // namespace

std::string describe(Status status) {
  static constexpr std::array kTexts{"applied", "timer", "duplicate", "stale", "ignored", "refused"};
  return kTexts.at(static_cast<size_t>(status));
}

std::string describe(Reason reason) {
  static constexpr std::array kTexts{
      "none",        "no session",         "unknown program", "unknown event",   "unknown field",
      "unknown var", "index out of range", "too many moves",  "too many copies", "not shared"};
  return kTexts.at(static_cast<size_t>(reason));
}

std::string describe(const Input& input) {
  static constexpr std::array kKinds{"open", "event", "resume", "close", "disown"};
  std::string text = fmt::format("'{}' {}", input.session, kKinds.at(static_cast<size_t>(input.kind)));
  if (!input.name.empty()) text += " " + input.name + braced(input.values);
  return text + flag("keep", input.keep) + flag("tell_close", input.tell_close) + member("run", input.run) +
         member("call", input.call) + member("index", input.index) + member("seq", input.seq) +
         member("tag", input.tag);
}

std::string describe(const Decision& decision) {
  std::string text = fmt::format("'{}' {}", decision.session, describe(decision.status));
  if (decision.reason != Reason::kNone) text += fmt::format(" ({})", describe(decision.reason));
  text += member("subject", decision.subject) + flag("notice", decision.notice) +
          member("run", decision.run) + member("tag", decision.tag) + member("state", decision.state) +
          flag("final", decision.final);
  if (decision.call) text += describe(*decision.call);
  if (decision.result) text += fmt::format(" result={}", braced(*decision.result));
  if (decision.report) text += fmt::format(" report={}", braced(*decision.report));
  return text;
}

std::string describe(const Delivery& delivery) {
  return fmt::format("to {}: {}", delivery.client, describe(delivery.decision));
}

std::string describe(const Inspection& inspection) {
  return fmt::format("{} version={} run={} state={} vars={} age_ms={}", inspection.program,
                     inspection.version, inspection.run, inspection.state, braced(inspection.vars),
                     inspection.age_ms) +
         (inspection.report ? fmt::format(" report={}", braced(*inspection.report)) : "") +
         member("timeout_in_ms", inspection.timeout_in_ms) +
         member("deadline_in_ms", inspection.deadline_in_ms) + member("seq", inspection.seq) +
         flag("kept", inspection.kept) + flag("owned", inspection.owned);
}

}  // namespace oracle
