// `agentgpuctl approve`, `deny` and `cancel`. They follow python/agentgpu/_runs/approval_answers.py, so that
// the first answer counts, whichever side gives it.
//
// The daemon picks between a yes and a no. Among several who say yes, the store picks before that.
#include <fmt/format.h>

#include <random>
#include <thread>

#include "ctl/output/printable.hpp"
#include "ctl/runs/commands.hpp"
#include "ctl/runs/daemon_link.hpp"
#include "ctl/runs/schema.hpp"
#include "ctl/runs/typed_text.hpp"
#include "ctl/runs/wording.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::runs {
namespace {

constexpr int64_t kNoteMax = int64_t{1} << 46;
// One whose yes is stored, and who has not told the daemon after this long, has died.
constexpr std::chrono::seconds kRivalPatience{2};
constexpr std::chrono::milliseconds kLookPeriod{10};

Record signed_by(const std::optional<std::string>& name) {
  if (!name) return Record::object();
  return {{"answered_by", checked_name("--by", *name)}};
}

Record edits_in(const std::optional<std::string>& text) {
  try {
    Record edits = parse_exactly(text.value_or("{}"));
    if (!edits.is_object()) throw std::invalid_argument(R"(write an object, such as {"euros": 20})");
    return edits;
  } catch (const std::invalid_argument& error) {
    throw UsageError(fmt::format("--arguments: {}", error.what()));
  }
}

// Without those that change nothing. The tool's own validators see them before it runs.
Record checked_edits(const Record& edits, const Record& approval) {
  const Record& before = approval.at("arguments");
  Record schema = approval.value("schema", Record::object());
  schema.erase("required");
  Record changed = Record::object();
  std::string problem;
  for (const auto& [name, value] : edits.items()) {
    if (before.contains(name) && before.at(name) == value) continue;
    changed[name] = value;
    const bool is_known =
        before.contains(name) || (schema.contains("properties") && schema["properties"].contains(name));
    if (!is_known && problem.empty()) problem = "there is no " + program::escape(name);
  }
  try {
    if (problem.empty() && !changed.empty()) problem = problem_with(changed, schema);
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(fmt::format(
        "the call still waits, since only Runtime.approve() can check these arguments: {}", error.what()));
  }
  if (problem.empty()) return changed;
  throw std::runtime_error("the call still waits, since these arguments are invalid: " +
                           printable(problem, Escape::kAllInvisible));
}

class WaitingCall {
 public:
  WaitingCall(const Options& options, std::string_view id)
      : link_(options.socket), key_(tool_call_key(id.starts_with(kToolCallPrefix) ? call_id_in(id) : id)) {
    if (!is_asking()) return;
    approval_ = link_.read(key_, "approval");
    // The run would never see who answered, nor an edit or a reason.
    if (!approval_ && is_asking())
      throw std::runtime_error("this call's records are not in the daemon's store, so answer it from Python");
    if (approval_ && !is_acting(approval_->value("key", ""))) approval_.reset();
  }

  bool approve(Record verdict, const Record& edits) {
    if (!approval_) return false;
    if (Record changed = checked_edits(edits, *approval_); !changed.empty())
      verdict["arguments"] = std::move(changed);
    if (link_.add(key_, "verdict", verdict)) return tell("approve");
    using Clock = std::chrono::steady_clock;
    for (const auto deadline = Clock::now() + kRivalPatience; Clock::now() < deadline;) {
      if (!is_asking()) return false;
      std::this_thread::sleep_for(kLookPeriod);
    }
    const std::optional<Record> stored = link_.read(key_, "verdict");
    is_rivals_ = link_.tell(key_, "approve");
    return is_rivals_ && stored && *stored == verdict;
  }

  bool deny(const Record& denial) {
    if (!approval_) return false;
    if (denial == Record{{"text", ""}}) return link_.tell(key_, "deny");
    // Of two who deny at once, the daemon picks one, and with it that one's reason.
    std::random_device random;
    const int64_t note = std::uniform_int_distribution<int64_t>(1, kNoteMax)(random);
    link_.add(key_, numbered("denial", note), denial);
    return tell("deny", note);
  }

  int report(const Options& options, const char* verb, bool counts) const {
    const std::string_view id = call_id_in(key_);
    if (options.json) {
      Json::object().set("id", id).set(verb, counts).print();
    } else if (counts) {
      fmt::print("{} {} in the run {}{}\n", verb,
                 printable(approval_->value("tool", ""), Escape::kAllInvisible),
                 printable(text_of(approval_->at("key")), Escape::kAllInvisible),
                 has_process_ ? "" : "; it goes on when a process serves or recovers its agent");
    } else if (is_rivals_) {
      throw std::runtime_error("an earlier approval counts, with its own name and arguments");
    } else {
      throw std::runtime_error(fmt::format("no call with the id {} waits for approval{}", program::quote(id),
                                           elsewhere_hint(options)));
    }
    return counts ? kDone : kFailed;
  }

 private:
  bool is_asking() {
    const std::optional<SessionView> session = link_.inspect(key_);
    has_process_ = session && session->is_owned;
    return session && session->state == "asking";
  }

  // A run that has moved on without its process has not yet cancelled its tool calls.
  bool is_acting(const std::string& run) {
    const std::optional<SessionView> session = link_.inspect(run);
    return session && session->state == "acting";
  }

  bool tell(const char* event, int64_t note = 0) {
    const bool is_first = link_.tell(key_, event, {"note", note});
    // The call has ended, and nobody else would remove our record.
    if (!is_first && !link_.read(key_, "approval")) link_.forget(key_);
    return is_first;
  }

  DaemonLink link_;
  std::string key_;
  std::optional<Record> approval_;  // None unless it was waiting.
  bool has_process_ = false;
  bool is_rivals_ = false;  // We have passed on another's yes.
};

// As `Control._cancel_unopened` does.
bool cancel_unopened(DaemonLink& link, const std::string& key) {
  constexpr int64_t kLateMs = 2000;
  const std::vector<RunRow> rows = list_runs(link.store(), {.key = key, .is_under_way = true}, 1);
  if (rows.empty() || !link.add(key, numbered("cancel", rows[0].turn), Record::object())) return false;
  if (!link.read(key, "start")) {
    link.forget(key, INT64_MAX);
    return false;
  }
  const RunFilter same{.key = key, .until_ms = rows[0].began_ms, .until_id = rows[0].id + 1};
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    const bool is_late = date_ms() - rows[0].began_ms > kLateMs;
    if (const std::optional<SessionView> session = link.inspect(key))
      return link.tell(key, "cancel") || session->state == "cancelled";
    const std::vector<RunRow> now = list_runs(link.store(), same, 1);
    if (now.empty() || !now[0].ending.empty()) return !now.empty() && now[0].ending == "cancelled";
    if (is_late) return true;
  }
}

}  // namespace

int approve(const Options& options, const AnswerOptions& answer) {
  Record verdict = signed_by(answer.by);
  const Record edits = edits_in(answer.arguments);
  WaitingCall call(options, answer.id);
  const bool counts = call.approve(std::move(verdict), edits);
  return call.report(options, "approved", counts);
}

int deny(const Options& options, const AnswerOptions& answer) {
  Record denial = signed_by(answer.by);
  denial["text"] = checked_text("--reason", answer.reason);
  WaitingCall call(options, answer.id);
  const bool counts = call.deny(denial);
  return call.report(options, "denied", counts);
}

int cancel(const Options& options, const std::string& key) {
  DaemonLink link(options.socket);
  const std::optional<SessionView> session = link.inspect(key);
  const bool is_cancelled = link.tell(key, "cancel") || (!session && cancel_unopened(link, key));
  if (options.json) {
    Json::object().set("key", key).set("cancelled", is_cancelled).print();
  } else if (is_cancelled) {
    fmt::print("cancelled {}{}\n", printable(Json(key).text(), Escape::kAllInvisible),
               !session || !session->is_owned
                   ? "; its end is stored when a process serves or recovers its agent"
                   : "");
  } else {
    throw std::runtime_error(
        fmt::format("no run with the key {} is under way{}", program::quote(key), elsewhere_hint(options)));
  }
  return is_cancelled ? kDone : kFailed;
}

}  // namespace agentgpu::ctl::runs
