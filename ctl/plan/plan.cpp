#include "ctl/plan/plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "ctl/json.hpp"
#include "ctl/plan/findings.hpp"
#include "ctl/plan/report.hpp"
#include "ctl/plan/wording.hpp"
#include "ctl/plan/workload.hpp"
#include "ctl/text.hpp"

namespace agentgpu::ctl::plan {
namespace {

void check_plan(const PlanOptions& plan) {
  const Sweep& sweep = plan.sweep;
  const size_t settings = sweep.sessions.size() * sweep.min_batch.size() * sweep.deadline_ns.size();
  if (settings > Sweep::kSettingsMax) {
    throw UsageError(fmt::format("the sweep has {} settings, and the limit is {}", grouped(settings),
                                 grouped(Sweep::kSettingsMax)));
  }
  // `--report *.csv` must not cost the user a trace.
  const std::string& path = plan.report;
  if (!path.ends_with(".html") && std::filesystem::is_regular_file(path) &&
      !std::filesystem::is_empty(path)) {
    throw UsageError(fmt::format("--report would replace {}, whose name does not end in .html", path));
  }
}

Json& set_shares(Json& json, const Shares& shares) {
  return json.set("fixed_share", shares.fixed)
      .set("exact_share", shares.exact)
      .set("upper_share", shares.upper);
}

Json json_of(const Row& row) {
  const Setting& setting = row.setting;
  Json json = Json::object();
  json.set("sessions", setting.sessions == kAsRecorded ? Json(nullptr) : Json(setting.sessions))
      .set("min_batch", setting.min_batch)
      .set("deadline_ns", setting.deadline_ns)
      .set("events", row.events)
      .set("events_per_second", row.events_per_second);
  return set_shares(json, row.shares).set("cohorts_from_sessions", row.onset_sessions);
}

Json json_of(const Findings& findings) {
  Json rows = Json::array();
  for (const Row& row : findings.rows) rows.push(json_of(row));
  Json routes = Json::array();
  for (const RouteShares& route : findings.routes) {
    routes.push(
        set_shares(Json::object().set("route", route.name).set("events", route.events), route.shares));
  }
  return json_of(findings.best)
      .set("duration_ns", findings.load.duration_ns)
      .set("cpu_ns_per_event", findings.step_cost.cpu_ns)
      .set("core_share", findings.core_share)
      .set("verdict", kVerdictKeys.at(static_cast<size_t>(findings.verdict)))
      .set("advice",
           fmt::format("{} {}", headline_of(findings.verdict), fmt::join(reasons_of(findings), " ")))
      .set("rows", rows)
      .set("routes", routes);
}

void print_table(const std::vector<Cells>& table) {
  std::vector<size_t> widths(table.front().size());
  for (const Cells& cells : table) {
    for (size_t at = 0; at < cells.size(); ++at) widths[at] = std::max(widths[at], cells[at].size());
  }
  for (const Cells& cells : table) {
    for (size_t at = 0; at < cells.size(); ++at)
      fmt::print("{:>{}}", cells[at], widths[at] + (at == 0 ? 0 : 2));
    fmt::print("\n");
  }
}

void print_findings(const Panel& panel, const LoadOptions& options, const Findings& findings) {
  for (const auto& [label, value] : describe(panel, options, findings)) print_row(label, value);
  fmt::print("\n");
  print_table(table_of(findings.rows));
  fmt::print("\nThe share of events in cohorts: F with fixed windows, P* at best, U as an upper bound.\n");
  fmt::print("\n{}\n  {}\n", headline_of(findings.verdict), fmt::join(reasons_of(findings), "\n  "));
}

}  // namespace

int run_plan(const Options& options, const PlanOptions& plan) {
  check_plan(plan);
  PlanOptions asked = plan;
  const bool has_sessions = plan.sweep.sessions.front() != kAsRecorded;
  if (plan.load.primary && !has_sessions) asked.sweep.sessions = {kPrimarySessions};

  const Panel panel = make_panel(asked.load, has_sessions);
  const Findings findings = examine(panel, asked);
  if (!asked.report.empty()) write_file(asked.report, report_page(panel, asked.load, findings));
  if (options.json) {
    json_of(findings).print();
  } else {
    print_findings(panel, asked.load, findings);
  }
  return kDone;
}

}  // namespace agentgpu::ctl::plan
