#include "ctl/doctor/doctor.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "ctl/doctor/checks.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"

namespace agentgpu::ctl {
namespace doctor {
namespace {

std::string_view name_of(Grade grade) {
  constexpr std::array<std::string_view, 4> kNames{"ok", "note", "warning", "problem"};
  return kNames[static_cast<size_t>(grade)];
}

size_t count_of(const Findings& findings, Grade grade) {
  return std::ranges::count(findings, grade, &Finding::grade);
}

void print_as_json(const Findings& findings) {
  Json list = Json::array();
  for (const Finding& finding : findings) {
    Json item = Json::object();
    item.set("check", finding.check).set("grade", name_of(finding.grade)).set("finding", finding.text);
    list.push(item.set("advice", finding.advice.empty() ? Json(nullptr) : Json(finding.advice)));
  }
  Json object = Json::object();
  object.set("problems", count_of(findings, Grade::kProblem));
  object.set("warnings", count_of(findings, Grade::kWarning)).set("findings", list).print();
}

void print_as_text(const Findings& findings) {
  for (const Finding& finding : findings) {
    fmt::print("{:<8} {:<13} {}\n", name_of(finding.grade), finding.check,
               printable(finding.text, Escape::kAllInvisible));
    if (!finding.advice.empty())
      fmt::print("{:>22} {}\n", "->", printable(finding.advice, Escape::kAllInvisible));
  }
  fmt::print("\n{}, {}\n", counted(count_of(findings, Grade::kProblem), "problem"),
             counted(count_of(findings, Grade::kWarning), "warning"));
}

Findings run_checks(const DaemonFacts& facts, const DoctorOptions& options) {
  Findings findings;
  for (const auto check : {check_daemon, check_cluster, check_socket, check_disk, check_host, check_gpu})
    std::ranges::move(check(facts, options), std::back_inserter(findings));
  return findings;
}

}  // namespace
}  // namespace doctor

int run_doctor(const Options& options, const DoctorOptions& doctor) {
  doctor::DaemonFacts facts(options.socket);
  facts.is_of_folder = options.folder.has_value();
  const doctor::Findings findings = doctor::run_checks(facts, doctor);
  if (options.json) {
    doctor::print_as_json(findings);
  } else {
    doctor::print_as_text(findings);
  }
  return doctor::count_of(findings, doctor::Grade::kProblem) > 0 ? kFailed : kDone;
}

}  // namespace agentgpu::ctl
