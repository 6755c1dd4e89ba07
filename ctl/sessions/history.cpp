// `agentgpuctl history KEY`: it reads the journal's files itself, so the daemon may be busy, stuck or gone.
#include "core/durable/history.hpp"

#include <fmt/core.h>

#include "ctl/monitor/status_page.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/sessions/phrases.hpp"
#include "shm/protocol.hpp"
#include "store/layout.hpp"

namespace agentgpu::ctl {
namespace {

using core::PastStep;

std::string daemons_folder(const Options& options) {
  if (is_in_cluster(options.socket)) {
    throw std::runtime_error(
        "this daemon's journal is in its cluster's database. Copy it with `agentgpuctl cluster export URL "
        "DIR`, "
        "which leaves the cluster running, and read that with --state-dir DIR");
  }
  const std::string folder = text_of(map_status_page(shm::socket_path(options.socket))->state_dir);
  if (!folder.empty()) return folder;
  throw std::runtime_error(
      "this daemon has no state folder, so it keeps no history; `agentgpuctl tail` shows steps as they "
      "happen");
}

// A compaction that ends between listing the files and opening them takes one away.
journal::Reader open_journal(journal::Disk& disk) {
  for (int tries_left = 3;; --tries_left) {
    try {
      return journal::Reader(disk);
    } catch (const journal::DiskError&) {
      if (tries_left == 0) throw;
    }
  }
}

core::History history_in(const std::string& folder, const HistoryOptions& wanted) {
  const Session session = session_of(wanted.key);
  const auto disk = journal::open_folder(store::journal_folder(folder), journal::Use::kRead);
  journal::Reader reader = open_journal(*disk);
  if (reader.is_empty()) throw std::runtime_error(fmt::format("{} holds no journal", folder));
  return core::read_history(reader, {session.low, session.high}, wanted.limit);
}

InputFacts input_of(const PastStep& step) { return {step.cause, step.name, step.answered_call, step.index}; }
bool has_moved(const PastStep& step) {
  return step.status <= shm::Status::kTimer && (!step.rules.empty() || step.cause == shm::Cause::kOpen);
}
const char* status_of(const PastStep& step) { return agentgpu_status_text(static_cast<int>(step.status)); }

Json named_json(const core::NamedValues& values) {
  Json object = Json::object();
  for (const auto& [name, value] : values) object.set(name, value);
  return object;
}

Json rules_json(const PastStep& step) {
  Json rules = Json::array();
  for (const core::PastRule& rule : step.rules) {
    Json entry = Json::object().set("line", rule.line).set("state", rule.state);
    if (rule.is_global) entry.set("global", true);
    for (const auto& [key, text] :
         {std::pair{"on", &rule.on}, {"when", &rule.when}, {"goto", &rule.target}}) {
      if (!text->empty()) entry.set(key, *text);
    }
    rules.push(entry);
  }
  return rules;
}

Json step_json(const PastStep& step) {
  Json input = input_of(step).json();
  if (!step.fields.empty()) input.set("fields", named_json(step.fields));
  Json object = Json::object().set("time", timestamp(step.wall_ns)).set("namespace", step.space);
  if (step.run != 0) object.set("run", step.run);
  if (!step.program.empty()) object.set("program", step.program).set("version", step.version);
  object.set("input", input).set("status", status_of(step));
  if (step.reason != shm::Reason::kNone)
    object.set(step.status == shm::Status::kRefused ? "reason" : "fault",
               reason_phrase(step.reason, step.subject));
  if (!step.from.empty()) object.set("from", step.from);
  if (!step.to.empty()) object.set("state", step.to);
  if (step.is_final) object.set("final", true);
  if (has_moved(step)) object.set("rules", rules_json(step));
  if (step.more_rules > 0) object.set("more_rules", step.more_rules);
  if (step.issued_call != 0)
    object.set("call", Json::object().set("id", step.issued_call).set("effect", step.effect));
  if (!step.changes.empty()) object.set("changes", named_json(step.changes));
  return object;
}

void print_history_json(const std::string& key, const core::History& history) {
  Json steps = Json::array();
  for (const PastStep& step : history.steps) steps.push(step_json(step));
  Json live_in = Json::array();
  for (const std::string& space : history.live_in) live_in.push(space);
  Json object = Json::object().set("session", key).set("since", timestamp(history.since_wall_ns));
  object.set("live_in", live_in)
      .set("earlier_steps", history.earlier_steps)
      .set("steps", std::move(steps))
      .print();
}

std::string listed(const core::NamedValues& values) {
  std::string text;
  for (const auto& [name, value] : values)
    text += fmt::format("{}{}={}", text.empty() ? "" : ", ", name, value);
  return text;
}

std::string outcome_of(const PastStep& step) {
  if (step.cause == shm::Cause::kNone) return "it was final, and its time ran out or the table was full";
  if (step.status == shm::Status::kRefused) return "refused, " + reason_phrase(step.reason, step.subject);
  if (!has_moved(step)) {
    return fmt::format("{} in {}{}", status_of(step), step.to,
                       step.status == shm::Status::kIgnored && step.cause != shm::Cause::kResume
                           ? ", as no rule matched"
                           : "");
  }
  std::string text = fmt::format("{}{}-> {}{}", step.from, step.from.empty() ? "" : " ", step.to,
                                 step.is_final ? " (final)" : "");
  if (step.reason != shm::Reason::kNone) text += ", " + reason_phrase(step.reason, "");
  return step.issued_call == 0 ? text : fmt::format("{}, call {} {}", text, step.issued_call, step.effect);
}

// A guard may span lines.
std::string on_one_line(std::string_view text) {
  std::string line;
  for (const char c : text) {
    const bool is_blank = c == ' ' || c == '\t' || c == '\n' || c == '\r';
    if (!is_blank || (!line.empty() && line.back() != ' ')) line += is_blank ? ' ' : c;
  }
  return printable(line.ends_with(' ') ? line.substr(0, line.size() - 1) : line);
}

void print_step(const PastStep& step) {
  const auto detail = [](const std::string& text) { fmt::print("    {}\n", on_one_line(text)); };
  const auto clause = [](std::string_view word, const std::string& text) {
    return text.empty() ? "" : fmt::format(" {} {}", word, text);
  };
  const std::string fields = step.fields.empty() ? "" : fmt::format("({})", listed(step.fields));
  fmt::print("{} {}\n", timestamp(step.wall_ns),
             on_one_line(fmt::format("{}: {}", input_of(step).phrase(fields), outcome_of(step))));
  for (const core::PastRule& rule : step.rules) {
    detail(fmt::format("rule at line {}, in {}:{}{}{}{}", rule.line, rule.state,
                       rule.on.empty() ? " automatic" : "", clause("on", rule.on), clause("when", rule.when),
                       clause("goto", rule.target)));
  }
  if (step.more_rules > 0) detail(fmt::format("and {}", counted(step.more_rules, "more automatic rule")));
  if (!step.changes.empty()) detail("now " + listed(step.changes));
}

void print_history_text(const std::string& key, const core::History& history) {
  fmt::print("{}, as far as the journal goes back: to {}\n", Json(key).text(),
             timestamp(history.since_wall_ns));
  if (history.earlier_steps > 0)
    fmt::print("{} left out; see --limit\n", counted(history.earlier_steps, "earlier step"));
  if (history.steps.empty())
    fmt::print("no step since then, but it has a session in {}\n", history.live_in.front());
  const PastStep* last = nullptr;
  for (const PastStep& step : history.steps) {
    if (last == nullptr || last->space != step.space || last->run != step.run) {
      const std::string version =
          step.program.empty() ? "" : fmt::format(" of {}, version {},", step.program, step.version);
      fmt::print("\n{} in {}\n",
                 step.run == 0 ? "no session" : on_one_line(fmt::format("run {}{}", step.run, version)),
                 printable(step.space));
    }
    print_step(step);
    last = &step;
  }
}

}  // namespace

int run_history(const Options& options, const HistoryOptions& history) {
  const core::History found =
      history_in(history.state_dir ? *history.state_dir : daemons_folder(options), history);
  if (found.steps.empty() && found.live_in.empty()) {
    throw std::runtime_error(fmt::format("the journal has nothing of {}; it goes back to {}",
                                         Json(history.key).text(), timestamp(found.since_wall_ns)));
  }
  (options.json ? print_history_json : print_history_text)(history.key, found);
  return kDone;
}

}  // namespace agentgpu::ctl
