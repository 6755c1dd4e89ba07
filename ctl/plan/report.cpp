#include "ctl/plan/report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <span>

#include "ctl/output/html.hpp"
#include "ctl/output/progress.hpp"
#include "ctl/output/text.hpp"
#include "ctl/plan/plot.hpp"
#include "ctl/plan/wording.hpp"
#include "program/suggest.hpp"
#include "shm/duration.hpp"

namespace agentgpu::ctl::plan {
namespace {

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Cohort plan · agentgpu</title>
<style>
:root { color-scheme: light dark; --page: #fff; --card: #f4f6f9; --ink: #1b2330; --soft: #5a6576;
  --rule: #dce1e9; --exact: #1463d8; --fixed: #d2640a; --upper: #7d8899; }
@media (prefers-color-scheme: dark) { :root { --page: #12161c; --card: #1c222b; --ink: #e7ebf1;
  --soft: #9ea9b9; --rule: #323b48; --exact: #62a4ff; --fixed: #f5a04c; } }
body { max-width: 920px; margin: 0 auto; padding: 32px 20px; background: var(--page); color: var(--ink);
  font: 16px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0 0 12px; font-size: 30px; line-height: 1.2; }
h2 { margin: 40px 0 4px; font-size: 20px; } h3 { margin: 18px 0 0; font-size: 16px; }
p, ul { margin: 0 0 8px; } ul { padding-left: 20px; }
.soft, dt, th, .tiles span { color: var(--soft); font-size: 14px; font-weight: normal; }
.tiles, .pair, dl { display: grid; gap: 0 16px; }
.tiles { grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)); }
.pair { grid-template-columns: repeat(auto-fit, minmax(min(340px, 100%), 1fr)); }
.tiles div { margin-top: 16px; padding: 12px 16px; border-radius: 8px; background: var(--card); }
.tiles b { display: block; font-size: 26px; }
dl { grid-template-columns: max-content 1fr; font-size: 14px; } dd { margin: 0; }
.scroll { overflow-x: auto; } .scroll svg { min-width: 640px; }
table { width: 100%; border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 8px; border-bottom: 1px solid var(--rule); text-align: right; white-space: nowrap; }
.routes :is(th, td):first-child { max-width: 280px; overflow: hidden; text-overflow: ellipsis;
  text-align: left; }
.routes td:last-child { width: 45%; min-width: 120px; }
.bar, .bar div { height: 12px; background: var(--rule); } .bar div { background: var(--exact); }
svg { display: block; width: 100%; }
text { fill: var(--soft); font-size: 12px; text-anchor: middle; } text.y { text-anchor: end; }
.grid { stroke: var(--rule); } path.mark { stroke: var(--ink); stroke-dasharray: 2 3; }
text.mark { fill: var(--ink); }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; }
circle { fill: var(--exact); stroke: transparent; stroke-width: 12; }
.exact { color: var(--exact); stroke-width: 2.5; } .fixed { color: var(--fixed); }
.upper { color: var(--upper); stroke-dasharray: 5 4; }
.key b::before { content: ""; display: inline-block; width: 22px; margin-right: 6px; border-top: 2px solid;
  vertical-align: middle; }
.key .upper::before { border-top-style: dashed; } .key span { display: inline-block; margin-right: 20px; }
</style>
</head>
<body>
<p class="soft">agentgpuctl plan</p>
)";

constexpr std::string_view kKey = R"(<h2>The share of events in cohorts</h2>
<p class="key soft">
<span><b class="exact">P*</b> the best schedule</span>
<span><b class="fixed">F</b> fixed windows</span>
<span><b class="upper">U</b> an upper bound</span></p>
)";

constexpr std::string_view kFoot = R"(<h2>Terms</h2>
<p class="soft">An event is the end of a model call, and must start within the deadline. A cohort is at
least K events of one route that start together. Cohorts appear where P* reaches 1%. The share of a core
counts the scheduler's own time in full rounds, with the tool_loop program, on the machine that wrote this
page; a daemon that polls for events spends more. The definitions and the generated load are those of the
<i>Ready Cohorts</i> study, github.com/josefchen/ready-cohorts.</p>
</body>
</html>
)";

constexpr double kWideWidth = 920;
constexpr double kHalfWidth = 452;
constexpr size_t kRoutesShown = 10;

// Any bytes become plain text, also within an attribute.
std::string html(std::string_view text) { return ctl::html(program::escape(text)); }

std::string count_label(double x) { return grouped(std::llround(x)); }
std::string duration_label(double x) { return shm::format_duration(std::llround(x)); }

// Round numbers from `low` to `high`, evenly spaced on a logarithmic axis, and `also`.
std::set<int64_t> steps(double low, double high, int64_t also) {
  constexpr int kSteps = 32;
  std::set<int64_t> values{std::max<int64_t>(also, 1)};
  low = std::max(low, 1.0);
  for (int step = 0; step <= kSteps; ++step) {
    const double value = low * std::pow(high / low, step / double{kSteps});
    const double unit = std::pow(10.0, std::floor(std::log10(value)) - 1);
    values.insert(std::llround(std::round(value / unit) * unit));
  }
  return values;
}

// It ends at the first value for which `shares_at` has no answer.
std::vector<Plot::Point> curve(const std::set<int64_t>& values,
                               const std::function<std::optional<Shares>(int64_t)>& shares_at) {
  Progress progress("Plotting", values.size());
  std::vector<Plot::Point> points;
  for (const int64_t value : values) {
    const std::optional<Shares> shares = shares_at(value);
    if (!shares) break;
    points.push_back({static_cast<double>(value), *shares});
    progress.update(points.size());
  }
  return points;
}

std::string section(std::string_view title, std::string_view caption, std::string_view body) {
  return fmt::format("<section><h3>{}</h3>\n<p class=\"soft\">{}</p>\n{}</section>\n", title, caption, body);
}

std::string scrolling(std::string_view body) { return fmt::format("<div class=\"scroll\">{}</div>", body); }

std::string by_sessions(const Corpus& corpus, const Row& row, uint64_t seed) {
  if (!row.onset_sessions || !corpus.has_length()) return "";
  const uint32_t asked = row.setting.sessions;
  const double onset = *row.onset_sessions;
  const uint32_t marked = asked == kAsRecorded ? *row.onset_sessions : asked;
  const double high = std::min<double>(std::max(100 * onset, 2.0 * marked), kSessionsMax);
  const auto points =
      curve(steps(std::min<double>(onset / 3, marked / 1.5), high, marked), [&](int64_t sessions) {
        Setting setting = row.setting;
        setting.sessions = static_cast<uint32_t>(sessions);
        return sessions == asked ? row.shares : sampled_shares(corpus, setting, seed);
      });
  if (points.size() < 2) return "";
  constexpr std::string_view kTitle = "By the number of sessions";
  return section(kTitle,
                 fmt::format("With K = {} and a deadline of {}. Each point is a generated load.",
                             grouped(row.setting.min_batch), shm::format_duration(row.setting.deadline_ns)),
                 scrolling(Plot(points, count_label, kWideWidth).svg(kTitle, asked)));
}

std::string by_deadline(const Load& load, const Setting& asked) {
  const double middle = std::max(static_cast<double>(asked.deadline_ns), 50.0);
  const auto points = curve(steps(middle / 10, middle * 100, asked.deadline_ns), [&](int64_t deadline_ns) {
    return figures_of(load, {asked.sessions, asked.min_batch, deadline_ns}).shares;
  });
  constexpr std::string_view kTitle = "By the deadline";
  return section(
      kTitle, fmt::format("This load, with K = {}.", grouped(asked.min_batch)),
      Plot(points, duration_label, kHalfWidth).svg(kTitle, static_cast<double>(asked.deadline_ns)));
}

std::string by_min_batch(const Load& load, const Setting& asked) {
  const auto points =
      curve(steps(1, std::max(1024.0, 4.0 * asked.min_batch), asked.min_batch), [&](int64_t size) {
        return figures_of(load, {asked.sessions, static_cast<uint32_t>(size), asked.deadline_ns}).shares;
      });
  constexpr std::string_view kTitle = "By K, the smallest cohort";
  return section(kTitle,
                 fmt::format("This load, with a deadline of {}.", shm::format_duration(asked.deadline_ns)),
                 Plot(points, count_label, kHalfWidth).svg(kTitle, asked.min_batch));
}

std::string summary(const Findings& findings) {
  const Row& row = findings.best;
  std::string page = fmt::format("<h1>{}</h1>\n<ul>\n", headline_of(findings.verdict));
  for (const std::string& reason : reasons_of(findings)) page += fmt::format("<li>{}</li>\n", html(reason));
  page += "</ul>\n<div class=\"tiles\">\n";
  const auto tile = [&](std::string_view figure, std::string_view meaning) {
    page += fmt::format("<div><b>{}</b><span>{}</span></div>\n", figure, meaning);
  };
  if (findings.core_share) {
    tile(rate_text(*row.events_per_second), "events a second");
    tile(rough_percent(*findings.core_share), "of one core");
  }
  tile(fmt::format("{:.1f}%", 100 * row.shares.exact), "in cohorts, at best");
  if (row.onset_sessions) tile(rough_number(*row.onset_sessions), "sessions for cohorts");
  return page + "</div>\n";
}

std::string routes_table(const Findings& findings) {
  const auto events = static_cast<double>(findings.best.events);
  if (events == 0) return "";
  const std::vector<RouteShares>& routes = findings.routes;
  const size_t shown = std::min(routes.size(), kRoutesShown);
  std::string rows = "<tr><th>route<th>events<th>share<th>its P*<th>\n";
  for (const RouteShares& route : std::span(routes).first(shown)) {
    const auto percent = [&](double whole) { return 100 * static_cast<double>(route.events) / whole; };
    rows += fmt::format(
        "<tr><td title=\"{0}\">{0}<td>{1}<td>{2:.1f}%<td>{3:.1f}%"
        "<td><div class=\"bar\" style=\"width:{4:.1f}%\"><div style=\"width:{3:.1f}%\"></div></div>\n",
        html(route.name), grouped(route.events), percent(events), 100 * route.shares.exact,
        percent(static_cast<double>(routes.front().events)));
  }
  const std::string which =
      shown < routes.size() ? fmt::format("The {} largest of {}. ", shown, grouped(routes.size())) : "";
  return fmt::format(
      "<h2>Routes</h2>\n<p class=\"soft\">{}A bar is a route's events, and its blue part could run in "
      "cohorts.</p>\n{}\n",
      which, scrolling("<table class=\"routes\">\n" + rows + "</table>"));
}

std::string settings_table(const Corpus& corpus, const LoadOptions& options, const Findings& findings) {
  std::string facts;
  for (const auto& [label, value] : describe(corpus, options, findings)) {
    facts += fmt::format("<dt>{}<dd>{}\n", label, html(value));
  }
  std::string rows;
  for (const std::vector<std::string>& cells : table_of(findings.rows)) {
    const char* tag = rows.empty() ? "<th>" : "<td>";
    rows += fmt::format("<tr>{}{}\n", tag, fmt::join(cells, tag));
  }
  return fmt::format("<h2>The load</h2>\n<dl>\n{}</dl>\n{}\n", facts,
                     scrolling("<table>\n" + rows + "</table>"));
}

}  // namespace

std::string report_page(const Corpus& corpus, const LoadOptions& options, const Findings& findings) {
  const Setting& setting = findings.best.setting;
  return fmt::format("{}{}{}{}<div class=\"pair\">\n{}{}</div>\n{}{}{}", kHead, summary(findings), kKey,
                     by_sessions(corpus, findings.best, options.seed), by_deadline(findings.load, setting),
                     by_min_batch(findings.load, setting), routes_table(findings),
                     settings_table(corpus, options, findings), kFoot);
}

}  // namespace agentgpu::ctl::plan
