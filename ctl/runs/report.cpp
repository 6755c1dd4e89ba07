#include "ctl/runs/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "ctl/output/html.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/output/units.hpp"
#include "ctl/runs/report_style.hpp"
#include "ctl/runs/time_axis.hpp"
#include "ctl/runs/wording.hpp"

namespace agentgpu::ctl::runs {
namespace {

// A browser lays out only the parts that are open, and each has a time axis of its own.
constexpr size_t kStepsInPart = 100;
constexpr size_t kPartsMax = 200;
// Long texts are cut to one length, which is the longest at which all together fit.
constexpr size_t kAllTextBytesMax = 16 << 20;
constexpr size_t kTextBytesMax = 100'000;
constexpr size_t kFoldedBytesMin = 3000;
constexpr size_t kNameBytesMax = 600;

// On one line, with what is invisible spelled out.
std::string name_html(std::string_view name) {
  const std::string_view shown = first_bytes(name, kNameBytesMax);
  return html(printable(shown, Escape::kAllInvisible)) + (shown.size() < name.size() ? "…" : "");
}

// Keeps lines and tabs.
std::string lines_html(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\t\r"), text.size());
    safe += html(printable(text.substr(0, end)));
    text.remove_prefix(end);
    if (text.empty()) break;
    safe += text.starts_with('\t') ? "\t" : text.starts_with("\r\n") ? "" : "\\r";
    text.remove_prefix(1);
  }
  return safe;
}

bool has_gone_wrong(const Step& step) {
  if (step.is_wait() || step.kind == Step::kSignal) return false;  // A flow may count on a timeout.
  return step.session.empty() && !outcome_phrase(step).empty() && step.outcome != "done" &&
         step.outcome != "paused";
}

const char* hue_of(const Step& step) {
  if (has_gone_wrong(step)) return "bad";
  if (step.is_wait() || step.kind == Step::kSignal) return step.kind == Step::kSleep ? "sleep" : "receive";
  return step.kind == Step::kUser     ? "user"
         : step.kind == Step::kReply  ? "model"
         : step.kind == Step::kResult ? "tool"
                                      : "good";
}

size_t text_bytes_for(std::span<const std::span<const NestedStep>> parts) {
  std::vector<size_t> sizes;
  for (const auto& part : parts) {
    for (const NestedStep& nested : part) {
      sizes.push_back(nested.step->shown_text().size());
      if (nested.step->call) sizes.push_back(nested.step->call->arguments.dump().size());
    }
  }
  std::ranges::sort(sizes);
  size_t room = kAllTextBytesMax;
  for (size_t at = 0; at < sizes.size(); room -= sizes[at++]) {
    const size_t share = std::min(room / (sizes.size() - at), kTextBytesMax);
    if (sizes[at] > share) return share;
  }
  return kTextBytesMax;
}

class ReportWriter {
 public:
  explicit ReportWriter(const RunView& view) : view_(view), steps_(all_steps(view.transcript)) {
    const size_t count = (steps_.size() + kStepsInPart - 1) / kStepsInPart;
    for (size_t at = 0; at < count; ++at) {
      const std::span rest = std::span(steps_).subspan(at * kStepsInPart);
      if (at < kPartsMax / 2 || count - at <= kPartsMax / 2)
        parts_.emplace_back(rest.begin(), std::min(rest.size(), kStepsInPart));
    }
    text_bytes_ = text_bytes_for(parts_);
  }

  std::string page() && {
    put(R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{} · agentgpu</title>
<style>{}</style>
</head>
<body>
)",
        name_html(view_.summary.row.key), kReportStyle);
    put_heading();
    put_tiles();
    if (!steps_.empty()) {
      put("<section id=\"timeline\">\n<h2>Timeline</h2>\n");
      put_timeline();
      put("</section>\n<section id=\"transcript\">\n<h2>Transcript</h2>\n");
      put_parts([this](Part part) {
        for (const NestedStep& step : part) put_step(step);
      });
      put("</section>\n");
    }
    put("<p class=\"soft\">Written at {}.</p>\n</body>\n</html>\n", date_phrase(date_ms()));
    return std::move(page_);
  }

 private:
  using Part = std::span<const NestedStep>;

  template <typename... Values>
  void put(fmt::format_string<Values...> format, Values&&... values) {
    fmt::format_to(std::back_inserter(page_), format, std::forward<Values>(values)...);
  }

  [[nodiscard]] size_t number_of(const NestedStep& step) const { return &step - steps_.data() + 1; }
  [[nodiscard]] std::string offset(int64_t ms) const {
    return length_phrase(ms - view_.summary.row.began_ms);
  }

  void put_heading() {
    const auto& [summary, transcript] = view_;
    const RunRow& row = summary.row;
    const std::string advice = state_advice(summary.state);
    const char* const hue = row.ending == "done"                   ? "good"
                            : row.ending.empty() && advice.empty() ? "open"
                                                                   : "bad";
    put("<p class=\"soft\">{} <bdi>{}</bdi>, begun at {}</p>\n",
        transcript.is_chat   ? "A chat of"
        : transcript.is_flow ? "A run of the flow"
                             : "A run of",
        name_html(row.agent), date_phrase(row.began_ms));
    put("<h1>{}</h1>\n<p><span id=\"status\" class=\"pill {}\">{}</span>", name_html(row.key), hue,
        name_html(summary.status()));
    for (const auto& [name, value] : row.labels)
      put(" <bdi class=\"label\">{}={}</bdi>", name_html(name), name_html(value));
    put("</p>\n");
    for (const std::string& note : {row.reason, advice, transcript.gap}) {
      if (!note.empty())
        put("<p class=\"reason text {}\">{}</p>\n", hue, lines_html(first_bytes(note, kTextBytesMax)));
    }
  }

  void put_tiles() {
    const RunRow& row = view_.summary.row;
    const auto tile = [this](std::string_view name, const std::string& value) {
      put("<div><span>{}</span><b>{}</b></div>\n", name, value);
    };
    put("<div class=\"tiles\">\n");
    if (view_.summary.state != "lost")
      tile(row.ending.empty() ? "So far" : "Took", length_phrase(view_.summary.length_ms()));
    tile("Model replies", grouped(row.usage.steps));
    tile(view_.transcript.is_flow ? "Other steps" : "Tool calls", grouped(row.usage.tool_calls));
    tile("Input tokens", grouped(row.usage.input_tokens));
    tile("Output tokens", grouped(row.usage.output_tokens));
    tile("Cost", cost_phrase(row.usage.cost, row.is_estimated));
    put("</div>\n");
  }

  void put_timeline() {
    if (!has_spans(steps_))
      return put("<p class=\"soft\">These steps were stored without their times.</p>\n");
    const auto entry = [this](const char* hue, const char* name, std::initializer_list<Span::Kind> kinds) {
      if (const auto stretches = covered(steps_, kinds); !stretches.empty())
        put("<span><i class=\"{}\"></i>{} <b>{}</b></span>", hue, name, length_phrase(length_of(stretches)));
    };
    put("<div class=\"legend\">");
    entry("model", "Model", {Span::kModel});
    entry("tool", view_.transcript.is_flow ? "Steps" : "Tools", {Span::kTool});
    entry("failed", "Failed attempts", {Span::kFailed});
    entry("stopped", "Stopped attempts", {Span::kStopped});
    entry("backoff", "Before retries", {Span::kBackoff, Span::kMore});
    entry("approval", "Approvals", {Span::kApproval});
    entry("limit", "Shared limits", {Span::kLimit});
    entry("sleep", "Sleeps", {Span::kSleep});
    entry("receive", "Waits for signals", {Span::kReceive});
    put("</div>\n");
    put_parts([this](Part part) { put_chart(part); });
  }

  static bool has_spans(Part part) {
    return std::ranges::any_of(part, [](const NestedStep& one) { return !one.step->spans.empty(); });
  }

  // Of several, the last is open.
  void put_parts(const std::function<void(Part)>& put_part) {
    if (parts_.size() == 1) return put_part(parts_.front());
    size_t next = 1;
    for (const Part& part : parts_) {
      const size_t first = number_of(part.front());
      if (first != next)
        put("<p class=\"soft\">{} to {} are left out; <code>run --json</code> has them.</p>\n", grouped(next),
            grouped(first - 1));
      next = first + part.size();
      put(R"(<details class="part"{}><summary>{} to {})", &part == &parts_.back() ? " open" : "",
          grouped(first), grouped(next - 1));
      if (const size_t count = failures_in(part); count > 0)
        put(" <span class=\"pill bad\">{}</span>", counted(count, "failure"));
      put("</summary>\n");
      put_part(part);
      put("</details>\n");
    }
  }

  static size_t failures_in(Part part) {
    size_t count = 0;
    for (const NestedStep& one : part)
      count += std::ranges::count(one.step->spans, Span::kFailed, &Span::kind) +
               (has_gone_wrong(*one.step) ? 1 : 0);
    return count;
  }

  void put_chart(Part part) {
    if (!has_spans(part)) return;
    const TimeAxis axis(part);
    put(R"(<div class="chart"><div class="pauses">)");
    for (const auto& [from_ms, to_ms] : axis.shortened()) put("<i {}></i>", place_of(axis, from_ms, to_ms));
    put(R"(</div><div class="axis"><span></span><span class="track">)");
    for (int percent = 0; percent <= 100; percent += 25)
      put(R"(<span style="left:{}%">{}</span>)", percent, offset(axis.date_at(percent)));
    put("</span></div>\n");
    for (const NestedStep& step : part) {
      if (!step.step->spans.empty()) put_row(step, axis);
    }
    put("</div>\n");
    if (!axis.shortened().empty())
      put("<p class=\"soft\">Shaded stretches, in which no call ran, are drawn shorter.</p>\n");
  }

  static std::string place_of(const TimeAxis& axis, int64_t from_ms, int64_t to_ms) {
    return fmt::format(R"(style="left:{:.2f}%;width:{:.2f}%")", axis.percent(from_ms),
                       axis.percent(to_ms) - axis.percent(from_ms));
  }

  void put_row(const NestedStep& nested, const TimeAxis& axis) {
    const Step& step = *nested.step;
    const std::string title = name_html(title_of_spans(step));
    put(R"(<a class="row" href="#step-{}" style="--depth:{}"><bdi>{}</bdi><span class="track">)",
        number_of(nested), nested.depth, title);
    for (const Span& span : step.spans) {
      const bool is_tool = span.kind == Span::kTool;
      const bool has_failed = span.is_own() && step.kind == Step::kResult && has_gone_wrong(step);
      put(R"(<i class="{}{}" {} title="{} · {}{}"></i>)", has_failed ? "failed" : span.name(),
          is_tool && step.sub_agent ? " delegated" : "", place_of(axis, span.from_ms, span.to_ms),
          length_phrase(span.to_ms - span.from_ms), span.is_open ? "so far · " : "",
          name_html(span_phrase(span)));
    }
    put("</span><span>{}{}</span></a>\n", length_phrase(step.spans.back().to_ms - step.spans.front().from_ms),
        step.spans.back().is_open ? "…" : "");
  }

  void put_step(const NestedStep& nested) {
    const Step& step = *nested.step;
    put(R"(<article id="step-{}" class="step {}" style="--depth:{}">)", number_of(nested), hue_of(step),
        nested.depth);
    put_step_heading(nested);
    put_notes(step);
    const bool is_unparsed = step.call && step.call->arguments.is_string();
    put_text("pre", "arguments",
             printable(is_unparsed ? step.call->arguments.get<std::string>() : arguments_text(step),
                       Escape::kAllInvisible));
    const bool is_prose = step.kind == Step::kUser || step.kind == Step::kReply || step.kind == Step::kEnd;
    put_text(is_prose ? "div" : "pre", "text", step.shown_text());
    if (step.kind == Step::kReply && !step.calls.empty())
      put("<p class=\"soft\">{}</p>", name_html(calls_phrase(step)));
    put("</article>\n");
  }

  void put_step_heading(const NestedStep& nested) {
    const Step& step = *nested.step;
    put("<header><b><bdi>{}</bdi></b>", name_html(title_of(step)));
    if (const std::string outcome = outcome_phrase(step); !outcome.empty())
      put(R"(<span class="pill{}">{}</span>)", step.session.empty() ? "" : " open", name_html(outcome));
    if (nested.run != &view_.transcript) put("<span>in <bdi>{}</bdi></span>", name_html(nested.run->agent));
    if (step.turn > 0 && (step.kind == Step::kUser || step.kind == Step::kEnd))
      put("<span>{} {}</span>", nested.run->is_chat ? "turn" : "retry", step.turn);
    if (!step.spans.empty()) {
      const Span& last = step.spans.back();
      put("<span>at {}</span>", offset(step.spans.front().from_ms));
      if (last.is_own())
        put("<span>{} {}</span>", last.is_open ? "so far" : "took", length_phrase(last.to_ms - last.from_ms));
    }
    if (step.usage.input_tokens > 0 || step.usage.output_tokens > 0)
      put("<span>{} tokens in, {} out</span>", grouped(step.usage.input_tokens),
          grouped(step.usage.output_tokens));
    if (step.usage.cost > 0) put("<span>cost {}</span>", cost_phrase(step.usage.cost, false));
    if (step.answered_by) put("<span>answered by <bdi>{}</bdi></span>", name_html(*step.answered_by));
    put("</header>");
  }

  void put_notes(const Step& step) {
    std::vector<std::string> notes;
    for (const Span& span : step.spans) {
      if (!span.is_own())
        notes.push_back(fmt::format("{} · {}", length_phrase(span.to_ms - span.from_ms), span_phrase(span)));
    }
    if (step.call && !step.is_wait() && !step.session.empty())
      notes.push_back(fmt::format("id {}", call_id_in(step.session)));
    std::ranges::move(remarks_on(step), std::back_inserter(notes));
    for (const Attachment& one : step.attachments)
      notes.push_back(
          fmt::format("attached: {}, {}", one.type.empty() ? "an image" : one.name, brief_bytes(one.bytes)));
    if (step.sub_agent && !step.sub_agent->gap.empty())
      notes.push_back("the sub-agent's steps end early: " + step.sub_agent->gap);
    if (notes.empty()) return;
    put("<ul class=\"soft\">");
    for (const std::string& note : notes) put("<li>{}</li>", name_html(note));
    put("</ul>");
  }

  // A parser drops the line feed after <pre>, and so keeps one that the text starts with.
  void put_text(std::string_view tag, std::string_view kind, std::string_view text) {
    if (text.empty()) return;
    const std::string_view shown = first_bytes(text, text_bytes_);
    const bool is_folded = shown.size() >= kFoldedBytesMin;
    if (is_folded)
      put("<details><summary class=\"soft\"><bdi>{}</bdi>… ({})</summary>", name_html(preview_of(text, 100)),
          brief_bytes(text.size()));
    put(R"(<{0} class="{1}">{2}{3}</{0}>)", tag, kind, tag == "pre" ? "\n" : "", lines_html(shown));
    if (shown.size() < text.size())
      put("<p class=\"soft\">{} more are left out; <code>run --json</code> has them.</p>",
          brief_bytes(text.size() - shown.size()));
    if (is_folded) put("</details>");
  }

  const RunView& view_;
  std::vector<NestedStep> steps_;
  std::vector<Part> parts_;
  size_t text_bytes_ = 0;
  std::string page_;
};

}  // namespace

std::string report_page(const RunView& view) { return ReportWriter(view).page(); }

}  // namespace agentgpu::ctl::runs
