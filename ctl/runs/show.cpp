// `agentgpuctl run KEY`: one run with its steps, as text, as JSON or as a report.
#include <fmt/format.h>

#include <array>

#include "ctl/output/printable.hpp"
#include "ctl/output/styled_table.hpp"
#include "ctl/output/text.hpp"
#include "ctl/runs/commands.hpp"
#include "ctl/runs/private_file.hpp"
#include "ctl/runs/report.hpp"
#include "ctl/runs/run_view.hpp"
#include "ctl/runs/wording.hpp"

namespace agentgpu::ctl::runs {
namespace {

constexpr size_t kStepsShown = 100;
constexpr size_t kTextWidth = 80;
constexpr size_t kTitleWidth = 32;
constexpr int kIndentsMax = 8;

Json call_json(const Call& call) {
  return Json::object().set("tool", call.tool).set("arguments", Json::of(call.arguments)).set("id", call.id);
}

Json span_json(const Span& span) {
  Json object = Json::object();
  object.set("kind", span.name())
      .set("from_ms", span.from_ms)
      .set("to_ms", span.is_open ? Json(nullptr) : Json(span.to_ms));
  return span.text.empty() ? object : object.set("text", span.text);
}

Json attachment_json(const Attachment& one) {
  return Json::object().set("name", one.name).set("type", one.type).set("bytes", one.bytes);
}

template <typename Item>
Json array_of(const std::vector<Item>& items, Json (*json_of)(const Item&)) {
  Json array = Json::array();
  for (const Item& item : items) array.push(json_of(item));
  return array;
}

void set_flow_fields(Json& object, const Step& step) {
  if (step.inside != 0) object.set("in", step.inside);
  if (step.kind == Step::kSignal) object.set("name", step.signal);
  if (!step.edits.empty()) object.set("edits", Json::of(step.edits));
  if (step.due_ms) object.set("due_ms", *step.due_ms);
  if (step.output) object.set("output", *step.output);
  if (step.is_abandoned) object.set("abandoned", true);
  if (const auto& run = step.run)
    object.set("run",
               Json::object().set("key", run->key).set("ending", run->ending).set("reason", run->reason));
}

Json step_json(const Step& step);

Json with_steps(Json object, const Transcript& run) {
  object.set("steps", array_of(run.steps, step_json));
  if (!run.gap.empty()) object.set("incomplete", run.gap);
  return object;
}

Json step_json(const Step& step) {
  constexpr std::array kKinds{"user", "reply", "result", "end", "sleep", "receive", "signal"};
  constexpr std::array kOutcomes{"", "stop", "outcome", "ending", "outcome", "outcome", ""};
  Json object = Json::object();
  object.set("kind", kKinds.at(step.kind)).set("turn", step.turn);
  if (step.number > 0) object.set("step", step.number);
  if (!step.session.empty()) {
    object.set("state", step.outcome).set("session", step.session);
  } else {
    if (const std::string_view name = kOutcomes.at(step.kind); !name.empty()) object.set(name, step.outcome);
    object.set(step.kind == Step::kEnd ? "reason" : "text", step.text);
  }
  if (step.kind == Step::kReply && step.session.empty()) {
    object.set("calls", array_of(step.calls, call_json)).set("input_tokens", step.usage.input_tokens);
    object.set("output_tokens", step.usage.output_tokens).set("cost", step.usage.cost);
  }
  if (step.call) object.set("call", call_json(*step.call));
  set_flow_fields(object, step);
  if (step.answered_by) object.set("answered_by", *step.answered_by);
  if (!step.attachments.empty()) object.set("attachments", array_of(step.attachments, attachment_json));
  if (!step.spans.empty()) object.set("spans", array_of(step.spans, span_json));
  if (const auto& sub_agent = step.sub_agent)
    object.set("sub_agent", with_steps(Json::object().set("agent", sub_agent->agent), *sub_agent));
  return object;
}

Line preview(std::string_view text) { return Line(preview_of(text, 4 * kTextWidth)).clip(kTextWidth); }

Line summary_of(const Step& step) {
  Line line;
  const auto part = [&line]() -> Line& { return line.width() == 0 ? line : line.add("  "); };
  if (const std::string outcome = outcome_phrase(step); !outcome.empty()) part().add(outcome);
  if (step.answered_by) part().add("answered by ").append(preview(*step.answered_by));
  if (const std::string arguments = arguments_text(step); !arguments.empty())
    part().append(preview(arguments));
  if (step.call && step.outcome == "asking") part().add(fmt::format("id {}", call_id_in(step.session)));
  for (const std::string& remark : remarks_on(step)) part().append(preview(remark));
  if (const std::string& text = step.shown_text(); !text.empty()) part().append(preview(text));
  if (step.kind == Step::kReply && !step.calls.empty()) part().add(calls_phrase(step));
  if (!step.attachments.empty()) part().add(counted(step.attachments.size(), "attachment"));
  return line;
}

// A row for each wait and failed attempt, and then the step's own.
void add_rows(Grid& grid, const NestedStep& nested, int64_t began_ms) {
  const Step& step = *nested.step;
  const auto add = [&](const Span* span, const Line& what) {
    Line title(std::string(2 * static_cast<size_t>(std::min(nested.depth, kIndentsMax)), ' '));
    title.append(preview(span != nullptr ? title_of_spans(step) : title_of(step))).clip(kTitleWidth);
    grid.rows.push_back({span != nullptr ? length_phrase(span->from_ms - began_ms) : "",
                         span != nullptr ? length_phrase(span->to_ms - span->from_ms) : "", title, what});
  };
  const Span* own = nullptr;
  for (const Span& span : step.spans) {
    if (span.is_own() || (span.is_open && span.text.empty())) {
      own = &span;
    } else {
      add(&span, preview(span_phrase(span)));
    }
  }
  add(own, summary_of(step));
}

void print_run(const RunView& view) {
  const auto& [summary, transcript] = view;
  const RunRow& row = summary.row;
  const auto print = [](std::string_view label, const std::string& value) {
    if (!value.empty()) fmt::print("{:<8} {}\n", label, printable(value, Escape::kAllInvisible));
  };
  print(transcript.is_chat ? "chat" : "run", Json(row.key).text());
  print(transcript.is_flow ? "flow" : "agent", row.agent);
  print("status", summary.status());
  print("reason", row.reason.empty() ? state_advice(summary.state) : row.reason);
  print("labels", labels_phrase(row.labels));
  print("began", date_phrase(row.began_ms));
  if (summary.state != "lost")
    print(row.ending.empty() ? "so far" : "took", length_phrase(summary.length_ms()));
  print("usage",
        fmt::format("{}, {}, {} input and {} output tokens, cost {}", counted(row.usage.steps, "step"),
                    counted(row.usage.tool_calls, "tool call"), grouped(row.usage.input_tokens),
                    grouped(row.usage.output_tokens), cost_phrase(row.usage.cost, row.is_estimated)));
  print("note", transcript.gap);

  const std::vector<NestedStep> steps = all_steps(transcript);
  if (steps.empty()) return;
  fmt::print("\n");
  const size_t hidden = steps.size() - std::min(steps.size(), kStepsShown);
  if (hidden > 0) fmt::print("--json and --report also have the {} before these\n", grouped(hidden));
  Grid grid{{{"at", Grid::kNumber}, {"took", Grid::kNumber}, {"step", Grid::kName}, {"", Grid::kName}}};
  for (const NestedStep& step : std::span(steps).subspan(hidden)) add_rows(grid, step, row.began_ms);
  print_lines(grid.lines());
}

}  // namespace

int show(const Options& options, const std::string& key, PrivateFile* report) {
  const RunView view = view_run(options, key);
  if (report != nullptr) report->write(report_page(view));
  if (options.json) {
    const Transcript& run = view.transcript;
    with_steps(view.summary.json().set("chat", run.is_chat).set("flow", run.is_flow), run).print();
  } else if (report != nullptr) {
    fmt::print("wrote {}\n", printable(report->path(), Escape::kAllInvisible));
  } else {
    print_run(view);
  }
  return kDone;
}

}  // namespace agentgpu::ctl::runs
