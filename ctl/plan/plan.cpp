#include "ctl/plan/plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>

#include "ctl/output/json.hpp"
#include "ctl/output/text.hpp"
#include "ctl/plan/findings.hpp"
#include "ctl/plan/report.hpp"
#include "ctl/plan/wording.hpp"
#include "ctl/plan/workload.hpp"

namespace agentgpu::ctl::plan {
namespace {

// `--report *.csv` must not cost the user a trace.
void check_report_path(const std::string& path) {
  if (!path.ends_with(".html") && std::filesystem::is_regular_file(path) &&
      !std::filesystem::is_empty(path)) {
    throw UsageError(fmt::format("--report would replace {}, whose name does not end in .html", path));
  }
}

Json row_json(const Row& row) { return json_of(row).set("cohorts_from_sessions", row.onset_sessions); }

Json findings_json(const Findings& findings) {
  Json rows = Json::array();
  for (const Row& row : findings.rows) rows.push(row_json(row));
  Json routes = Json::array();
  for (const RouteShares& route : findings.routes) {
    routes.push(
        set_shares(Json::object().set("route", route.name).set("events", route.events), route.shares));
  }
  return row_json(findings.best)
      .set("duration_ns", findings.load.duration_ns)
      .set("cpu_ns_per_event", findings.step_cost.cpu_ns)
      .set("core_share", findings.core_share)
      .set("verdict", kVerdictKeys.at(static_cast<size_t>(findings.verdict)))
      .set("advice",
           fmt::format("{} {}", headline_of(findings.verdict), fmt::join(reasons_of(findings), " ")))
      .set("rows", rows)
      .set("routes", routes);
}

void print_findings(const Corpus& corpus, const LoadOptions& options, const Findings& findings) {
  for (const auto& [label, value] : describe(corpus, options, findings)) print_row(label, value);
  fmt::print("\n");
  print_table(table_of(findings.rows));
  fmt::print("\nThe share of events in cohorts: F with fixed windows, P* at best, U as an upper bound.\n");
  fmt::print("\n{}\n  {}\n", headline_of(findings.verdict), fmt::join(reasons_of(findings), "\n  "));
}

}  // namespace

int run_plan(const Options& options, const PlanOptions& plan) {
  const Sweep sweep = checked(plan.sweep, plan.load);
  check_report_path(plan.report);
  const Corpus corpus = make_corpus(plan.load, sweep);
  const Findings findings = analyse(corpus, plan.load, sweep);
  if (!plan.report.empty()) write_file(plan.report, report_page(corpus, plan.load, findings));
  if (options.json) {
    findings_json(findings).print();
  } else {
    print_findings(corpus, plan.load, findings);
  }
  return kDone;
}

}  // namespace agentgpu::ctl::plan
