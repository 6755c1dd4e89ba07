#include "ctl/plan/wording.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ctl/output/text.hpp"
#include "program/suggest.hpp"
#include "shm/duration.hpp"

namespace agentgpu::ctl::plan {
namespace {

std::string source_of(const Corpus& corpus, const LoadOptions& options) {
  if (options.primary) return "the primary load";
  const std::string files =
      options.files.size() == 1 ? options.files.front() : counted(options.files.size(), "path");
  return fmt::format("{} of {}, from {}", counted(corpus.calls(), "call"),
                     counted(corpus.recordings(), "session"), files);
}

std::string times_of(const Corpus& corpus, const LoadOptions& options, const Findings& findings) {
  const std::string duration = shm::format_duration(findings.load.duration_ns);
  if (findings.best.setting.sessions == kAsRecorded) return fmt::format("as recorded, over {}", duration);
  std::string generated = fmt::format("generated for {} with seed {}", duration, options.seed);
  if (options.primary) return generated;
  return fmt::format("{}; a session lasts {}s on average", generated,
                     rough_number(corpus.mean_length_ns() / 1e9));
}

std::string routes_of(const LoadOptions& options, const Findings& findings) {
  std::string routes = grouped(findings.routes.size());
  if (!options.program.empty()) routes += ", as compiled in " + options.program;
  if (options.group == "class") routes += ", by class";
  if (findings.best.events == 0) return routes;
  const RouteShares& largest = findings.routes.front();
  return fmt::format("{}; the largest, {}, has {:.1f}%", routes, program::quote(largest.name),
                     100 * static_cast<double>(largest.events) / static_cast<double>(findings.best.events));
}

std::string load_sentence(const Findings& findings) {
  const Row& row = findings.best;
  if (row.events == 0) return "The load is too short to hold an event; raise --duration.";
  if (!findings.core_share) return "All events are at one instant, so they have no rate.";
  return fmt::format(
      "{} events a second take {} of one core here, at tool_loop's {:.0f} ns an event in full rounds.",
      rate_text(*row.events_per_second), rough_percent(*findings.core_share), findings.step_cost.cpu_ns);
}

std::string share_sentence(const Row& row) {
  const std::string cohorts = fmt::format("cohorts of {} within {}", grouped(row.setting.min_batch),
                                          shm::format_duration(row.setting.deadline_ns));
  if (row.shares.exact == 0) return fmt::format("No event could run in {}.", cohorts);
  return fmt::format("At best {:.2f}% of the events could run in {}.", 100 * row.shares.exact, cohorts);
}

std::string onset_sentence(const Row& row) {
  if (!row.onset_sessions) return "No number of sessions was found from which such cohorts appear.";
  return fmt::format("Cohorts of {} appear from about {} session{} at once.", grouped(row.setting.min_batch),
                     rough_number(*row.onset_sessions), *row.onset_sessions == 1 ? "" : "s");
}

std::string advice_sentence(const Findings& findings) {
  const uint32_t sessions = findings.best.setting.sessions;
  if (findings.verdict == Verdict::kTryGpu) {
    return "Run agentgpuctl calibrate on the GPU to see from what size of cohort it wins, if it does.";
  }
  if (findings.verdict == Verdict::kMoreCores) {
    return "Most events would reach a GPU alone. Spread the sessions over daemons, or raise the deadline.";
  }
  if (!findings.core_share || sessions == kAsRecorded) return "";
  return fmt::format("At the same cost an event, one core would be full at about {} sessions.",
                     rough_number(sessions / findings.core_share.value()));
}

}  // namespace

std::string rough_number(double number) {
  if (number == 0) return "0";
  const int last_digit = static_cast<int>(std::floor(std::log10(number))) - 1;
  if (last_digit >= 0) {
    const double unit = std::pow(10.0, last_digit);
    return grouped(static_cast<size_t>(std::round(number / unit) * unit));
  }
  std::string text = fmt::format("{:.{}f}", number, -last_digit);
  if (text.ends_with(".0")) text.resize(text.size() - 2);
  return text;
}

std::string rough_percent(double share) { return rough_number(100 * share) + '%'; }

std::string rate_text(double events_per_second) {
  return events_per_second < 10 ? rough_number(events_per_second) : grouped(std::llround(events_per_second));
}

std::vector<std::pair<std::string, std::string>> describe(const Corpus& corpus, const LoadOptions& options,
                                                          const Findings& findings) {
  return {{"events", source_of(corpus, options)},
          {"times", times_of(corpus, options, findings)},
          {"routes", routes_of(options, findings)}};
}

Table table_of(const std::vector<Row>& rows) {
  const auto percent = [](double share) { return fmt::format("{:.2f}%", 100 * share); };
  Table table{{"sessions", "deadline", "K", "events", "a second", "F", "P*", "U", "cohorts from"}};
  for (const Row& row : rows) {
    const Setting& setting = row.setting;
    table.push_back({setting.sessions == kAsRecorded ? "recorded" : grouped(setting.sessions),
                     shm::format_duration(setting.deadline_ns), grouped(setting.min_batch),
                     grouped(row.events), row.events_per_second ? rate_text(*row.events_per_second) : "-",
                     percent(row.shares.fixed), percent(row.shares.exact), percent(row.shares.upper),
                     row.onset_sessions ? rough_number(*row.onset_sessions) : "-"});
  }
  return table;
}

const char* headline_of(Verdict verdict) {
  constexpr std::array kHeadlines{
      "This load can't say whether a GPU would pay.",
      "This workload needs no GPU.",
      "This workload keeps a core busy, but it does not suit a GPU.",
      "This workload may suit a GPU.",
  };
  return kHeadlines.at(static_cast<size_t>(verdict));
}

std::vector<std::string> reasons_of(const Findings& findings) {
  const Row& row = findings.best;
  std::vector<std::string> reasons{load_sentence(findings), share_sentence(row), onset_sentence(row),
                                   advice_sentence(findings)};
  if (row.setting.sessions == kAsRecorded) {
    reasons.emplace_back(
        "Unless a CSV's times part them, all sessions start together here. For your real load, give "
        "--sessions C.");
  }
  std::erase(reasons, "");
  if (findings.rows.size() > 1) {
    const uint32_t sessions = row.setting.sessions;
    reasons.insert(
        reasons.begin(),
        fmt::format("Of the rows, a GPU fares best with {}K = {} and a deadline of {}.",
                    sessions == kAsRecorded ? "" : counted(sessions, "session") + ", ",
                    grouped(row.setting.min_batch), shm::format_duration(row.setting.deadline_ns)));
  }
  return reasons;
}

}  // namespace agentgpu::ctl::plan
