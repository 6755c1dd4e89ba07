#include "ctl/sessions/phrases.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <ctime>

#include "ctl/monitor/status_page.hpp"
#include "ctl/output/identity.hpp"
#include "ctl/programs/program_name.hpp"
#include "program/suggest.hpp"
#include "shm/protocol.hpp"
#include "shm/snapshot.hpp"

namespace agentgpu::ctl {
namespace {

Name number_of(const std::optional<std::string>& text, std::string_view what, client::QueryResults& results) {
  if (!text) return 0;
  if (const Name name = results.find_name(*text)) return name;
  std::vector<std::string> known;
  for (Name name = 1; *results.text(name) != '\0'; ++name) known.emplace_back(results.text(name));
  throw std::runtime_error(fmt::format("unknown {} {} in this namespace{}", what, program::quote(*text),
                                       program::suggest(*text, known)));
}

}  // namespace

std::vector<Name> programs_for(const Filter& filter, client::QueryResults& results) {
  std::vector<Name> programs;
  for (Name name = 1; filter.program && name < limits::kNames; ++name) {
    if (covers(*filter.program, results.text(name))) programs.push_back(name);
  }
  if (programs.empty()) programs.push_back(number_of(filter.program, "program", results));
  return programs;
}

client::Query query_for(const Filter& filter, client::QueryResults& results) {
  if (filter.prefix.size() > limits::kKeyBytes)
    throw UsageError(fmt::format("--prefix: a key has at most {} bytes", limits::kKeyBytes));
  constexpr int64_t kNsPerMs = 1'000'000;
  return {.state = number_of(filter.state, "state", results),
          .prefix = filter.prefix,
          .age_min_ms = filter.older_than_ns.value_or(0) / kNsPerMs,
          .age_max_ms = filter.newer_than_ns ? *filter.newer_than_ns / kNsPerMs : INT64_MAX,
          .is_ownerless = filter.ownerless,
          .is_orphan = filter.orphans};
}

std::string key_phrase(std::string_view key, Session session) {
  return key.empty() ? fmt::format("hash {}", hash_text(session)) : Json(key).text();
}

std::string namespace_hint(const Options& options) {
  // In a cluster, root has no namespace of its own.
  if (::geteuid() != 0 || is_in_cluster(options.socket)) return "";
  std::string others;
  for (const auto& space : shm::take_snapshot(*map_status_page(shm::socket_path(options.socket))).spaces) {
    if (space.sessions > 0 && space.name != "uid:0") others += (others.empty() ? "" : ", ") + space.name;
  }
  return others.empty()
             ? ""
             : fmt::format(" in root's namespace; --user shows another's, and these have sessions: {}",
                           others);
}

std::string timestamp(int64_t wall_ns) {
  const time_t seconds = std::max<int64_t>(wall_ns, 0) / 1'000'000'000;
  tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%T", ::gmtime_r(&seconds, &parts));
  return fmt::format("{}.{:06}Z", text.data(), std::max<int64_t>(wall_ns, 0) / 1000 % 1'000'000);
}

Json InputFacts::json() const {
  using enum shm::Cause;
  Json input = Json::object();
  switch (cause) {
    case kNone: return input.set("forget", true);
    case kOpen: return input.set("open", name);
    case kResume: return input.set("resume", true);
    case kClose: return input.set("close", true);
    case kTimeout: return input.set("timer", "timeout");
    case kDeadline: return input.set("timer", "deadline");
    case kWake: return input.set("timer", "wake");
    case kEvent: input.set("event", name);
  }
  return answered_call == 0 ? input : input.set("call", answered_call).set("index", index);
}

std::string InputFacts::phrase(std::string_view fields) const {
  constexpr std::array kVerbs{"forgotten", "open ", "", "resume", "close", "timeout", "deadline", "wake"};
  std::string text = fmt::format("{}{}{}", kVerbs.at(static_cast<size_t>(cause)), name, fields);
  if (answered_call != 0) text += fmt::format(" for call {}", answered_call);
  return answered_call == 0 || index == 0 ? text : fmt::format("{}, copy {}", text, index);
}

std::string reason_phrase(shm::Reason reason, std::string_view subject) {
  const std::string text = agentgpu_reason_text(static_cast<int>(reason));
  return subject.empty() ? text : fmt::format("{} {}", text, program::quote(subject));
}

}  // namespace agentgpu::ctl
