#include "ctl/runs/transcript.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "ctl/runs/flow_log.hpp"
#include "ctl/runs/messages.hpp"
#include "ctl/runs/spans.hpp"
#include "ctl/runs/stored_run.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::runs {
namespace {

constexpr int kSubAgentDepthMax = 100;

// What the readers of a run and of its sub-agents share.
struct Source {
  DaemonLink& link;
  Payloads outlines = {};
};

class TranscriptReader {
 public:
  // The session is looked at first, so that the store has all that it counts.
  static std::optional<Transcript> read_key(Source& source, const std::string& key, int depth) {
    std::optional<SessionView> session = source.link.inspect(key);
    Payloads payloads = source.link.read_all(key);
    if (!payloads.contains("start")) return std::nullopt;
    for (auto at = payloads.lower_bound("outline ");
         at != payloads.end() && at->first.starts_with("outline ");)
      source.outlines.insert(payloads.extract(at++));
    return TranscriptReader(source, key, std::move(payloads), std::move(session), depth).read();
  }

 private:
  TranscriptReader(Source& source, const std::string& key, Payloads payloads,
                   std::optional<SessionView> session, int depth)
      : source_(source), stored_{std::move(payloads)}, session_(std::move(session)), depth_(depth) {
    run_.key = key;
  }

  Transcript read() && {
    try {
      read_turns();
      if (flow_) flow_->add_signals(run_.steps.empty() ? 0 : run_.steps.back().turn);
    } catch (const Gap& gap) {
      run_.gap = gap.what();
    } catch (const Record::exception& error) {
      run_.gap = fmt::format("a record is damaged, at or before {}: {}", program::quote(stored_.last_name),
                             error.what());
    } catch (const std::invalid_argument& error) {
      run_.gap =
          fmt::format("the record {} can't be read: {}", program::quote(stored_.last_name), error.what());
    }
    if (flow_) {
      flow_->arrange();
    } else {
      run_.usage.steps = steps_;
    }
    for (const Record& use : entries_) add_use(run_.usage, use);
    return std::move(run_);
  }

  // A plain run is turn 0, and each retry a further one. A chat's count from 1, or are all 0 in format 1.
  void read_turns() {
    const Record start = stored_.take("start");
    run_.is_chat = start.value("chat", false);
    run_.is_under_way = !(run_.is_chat && start.contains("format"));
    run_.is_flow = start.contains("flow");
    if (run_.is_flow) {
      flow_.emplace(source_.link, stored_, run_, [this](const std::string& key, bool may_be_under_way) {
        return read_sub_agent(key, may_be_under_way);
      });
    }
    begin(start);
    for (const Record& message : start.at("messages")) add(message_in(message), 0);
    Record anchor = start.value("by", Record());
    while (true) {
      if (run_.is_under_way) {
        std::optional<Record> end = stored_.find(numbered("end", turn_));
        if (!end && turn_ == 0) end = stored_.find("end");
        if (!end) return read_turn_under_way();
        read_ended_turn(*end);
        anchor = end->value("by", Record());
      }
      const std::optional<Record> begun = stored_.find(numbered("turn", ++turn_));
      if (!begun) return;
      const auto end = stored_.payloads.find(numbered("end", turn_));
      const bool is_void = end != stored_.payloads.end() && parse_record(end->second).contains("void");
      if (is_void || begun->at("after") != anchor) continue;
      if (begun->contains("closes")) return;
      begin_turn(*begun);
    }
  }

  void begin(const Record& begun) {
    run_.agent = begun.value("agent", "");
    run_.labels.clear();
    const Record labels = begun.value("labels", Record());
    for (const auto& [name, value] : labels.items()) run_.labels.emplace_back(name, value.get<std::string>());
  }

  void begin_turn(const Record& begun) {
    run_.is_under_way = true;
    begin(begun);
    if (flow_) return;
    add_messages(begun.at("messages").get<int64_t>());
    if (begun.contains("prompt")) {
      for (const Record& message : begun.at("prompt")) add(message_in(message), 0);
    } else if (!begun.at("text").is_null()) {
      add({.kind = Step::kUser, .text = begun.value("text", "")}, 0);
    }
  }

  void read_ended_turn(const Record& end) {
    run_.is_under_way = false;
    if (end.contains("spent")) {
      entries_ = {end.at("spent")};
      run_.is_estimated = end.at("spent").at(3).get<bool>();
    }
    if (flow_) {
      flow_->read_ended_turn(turn_, end.at("logged").get<int64_t>());
    } else {
      run_.usage.tool_calls = end.at("tool_calls").get<int64_t>();
      add_replies(end.at("steps").get<int64_t>());
      add_results();
      add_messages(end.at("messages").get<int64_t>());
    }
    Step last{.kind = Step::kEnd,
              .text = end.value("reason", ""),
              .outcome = end.value("ending", "done"),
              .spans = spans_of_end(end)};
    if (flow_ && last.outcome == "done") last.output = end.value("text", "");
    add(std::move(last), 0);
  }

  void read_turn_under_way() {
    add_entries();
    if (flow_) return flow_->read_turn_under_way(turn_);
    // Only its session says which of the stored replies count. That may still be the turn's before.
    if (session_ && (session_->is_lock() || session_->var("steps") < steps_)) session_.reset();
    if (session_) {
      run_.usage.tool_calls = session_->var("tool_calls");
      add_replies(session_->var("steps"));
    }
    while (!session_ && has_next_reply()) add_replies(steps_ + 1);
    add_results(true);
    if (!session_ || session_->is_final || session_->state == "acting" || session_->state == "listening")
      return;
    add_messages(session_->var("seen"));
    const bool is_left = session_->state == "thinking" && !session_->is_owned;
    add({.kind = Step::kReply,
         .outcome = is_left ? "no_process" : session_->state,
         .session = run_.key,
         .spans = spans_of_model_call(*session_, failed_attempts(), latest_ms_, date_ms())},
        steps_ + 1);
  }

  // Of the model call under way. The record may be an earlier call's.
  [[nodiscard]] Record failed_attempts() const {
    const auto found = stored_.payloads.find("attempts");
    if (found == stored_.payloads.end()) return Record::object();
    const Record record = parse_record(found->second);
    return record.at("turn") == turn_ && record.at("step") == steps_ + 1 ? record : Record::object();
  }

  void add_entries() {
    for (auto at = stored_.payloads.lower_bound("spend ");
         at != stored_.payloads.end() && at->first.starts_with("spend "); ++at) {
      const Record entry = parse_record(at->second);
      if (entry.at("turn") != turn_) continue;
      entries_.push_back(entry.at("use"));
      run_.is_estimated |= entry.at("use").at(3).get<bool>();
    }
  }

  // An earlier turn may have left one that came too late for it.
  [[nodiscard]] bool has_next_reply() const {
    const auto found = stored_.payloads.find(numbered("reply", steps_ + 1));
    return found != stored_.payloads.end() && parse_record(found->second).value("turn", int64_t{0}) == turn_;
  }

  // Up to that one, without its results.
  void add_replies(int64_t last) {
    while (steps_ < last) {
      add_results();
      reply_ = stored_.take(numbered("reply", steps_ + 1));
      add_messages(reply_.value("seen", int64_t{0}));
      Step reply = message_in(reply_);
      if (!reply_.contains("entered")) add_use(run_.usage, reply_.at("use"));
      awaited_ = reply.calls;
      add(std::move(reply), ++steps_);
    }
  }

  void add_results(bool may_be_under_way = false) {
    std::vector<Call> calls = std::exchange(awaited_, {});
    for (size_t index = 0; index < calls.size(); ++index) {
      const std::string name = fmt::format("result {} {}", steps_, index);
      const std::string id = call_id_of(reply_, session_ ? session_->run : 0, index);
      std::optional<Record> record =
          may_be_under_way ? stored_.find(name) : std::optional(stored_.take(name));
      Step step = may_be_under_way ? call_under_way(id, record) : message_in(*record);
      if (record && record->contains("use")) add_use(run_.usage, record->at("use"));
      step.call = std::move(calls[index]);
      if (auto sub_agent = read_sub_agent(sub_agent_key(id), !step.session.empty()))
        step.sub_agent = std::make_shared<Transcript>(std::move(*sub_agent));
      if (!step.session.empty()) complete_under_way(step, source_.link);
      add(std::move(step), steps_);
    }
  }

  // A failure may be followed by another attempt. Any other result is the last word.
  Step call_under_way(const std::string& id, const std::optional<Record>& record) {
    if (record && !record->contains("failure")) return message_in(*record);
    Step step{.kind = Step::kResult, .outcome = "not_started", .session = tool_call_key(id)};
    const std::optional<SessionView> call = source_.link.inspect(step.session);
    if (!call) {
      // It may have ended since the records were read.
      const auto latest = source_.link.read(run_.key, stored_.last_name);
      return latest ? message_in(*latest) : step;
    }
    if (record && record->value("outcome", "") == call->state) return message_in(*record);
    step.outcome = call->state == "running" && !call->is_owned ? "no_process" : call->state;
    step.spans = spans_of_tool_call(*call, record, date_ms());
    return step;
  }

  std::optional<Transcript> read_sub_agent(const std::string& key, bool may_be_under_way) {
    if (depth_ == kSubAgentDepthMax) return std::nullopt;
    if (may_be_under_way) {
      if (auto found = read_key(source_, key, depth_ + 1)) return found;
    }
    const auto outline = source_.outlines.extract("outline " + key);
    if (!outline) return std::nullopt;
    Payloads payloads;
    const Record records = parse_record(outline.mapped());
    for (const auto& [name, record] : records.items()) payloads[name] = record.dump();
    Transcript kept = TranscriptReader(source_, key, std::move(payloads), std::nullopt, depth_ + 1).read();
    if (!kept.gap.empty()) kept.gap = "no more of them were kept";
    return kept;
  }

  void add_messages(int64_t last) {
    for (; seen_ < last; ++seen_) add(message_in(stored_.take(numbered("message", seen_ + 1))), 0);
  }

  void add(Step step, int64_t number) {
    step.turn = turn_;
    step.number = number;
    if (!step.spans.empty()) latest_ms_ = std::max(latest_ms_, step.spans.back().to_ms);
    run_.steps.push_back(std::move(step));
  }

  Source& source_;
  StoredRun stored_;
  std::optional<SessionView> session_;
  int depth_;

  Transcript run_;
  std::optional<FlowLog> flow_;
  std::vector<Record> entries_;  // Of usage: the sum at the last end, and those since.
  Record reply_;
  std::vector<Call> awaited_;
  int64_t turn_ = 0, steps_ = 0, seen_ = 0, latest_ms_ = 0;
};

void add_steps(std::vector<NestedStep>& steps, const Transcript& run, int depth) {
  for (const Step& step : run.steps) {
    steps.push_back({&step, &run, depth + step.depth});
    if (step.sub_agent) add_steps(steps, *step.sub_agent, depth + step.depth + 1);
  }
}

}  // namespace

std::optional<Transcript> read_transcript(DaemonLink& link, const std::string& key) {
  Source source{link};
  return TranscriptReader::read_key(source, key, 0);
}

std::vector<NestedStep> all_steps(const Transcript& transcript) {
  std::vector<NestedStep> steps;
  add_steps(steps, transcript, 0);
  return steps;
}

}  // namespace agentgpu::ctl::runs
