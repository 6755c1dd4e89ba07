// The results as JSON. docs/internals/mechanisms.md has the keys.
#pragma once

#include <cmath>
#include <optional>

#include "ctl/output/json.hpp"
#include "perf/mechanisms/study.hpp"

namespace agentgpu::mechanisms {

class Report {
 public:
  Report(const Study& study, const Results& results) : study_(study), results_(results) {}

  [[nodiscard]] bool has_passed() const {
    return is_complete() && std::ranges::none_of(results_.records, &Record::has_failed);
  }

  [[nodiscard]] ctl::Json json() const {
    Json mechanisms = Json::array();
    for (size_t i = 0; i < study_.entries.size(); ++i) mechanisms.push(mechanism_json(i));
    Json rows = Json::array();
    for (size_t setting = 0; setting < results_.setting; ++setting) {
      for (size_t i = 0; i < study_.entries.size(); ++i) {
        if (has_row(i, setting)) rows.push(row_json(i, setting));
      }
    }
    return Json::object()
        .set("status", has_passed() ? "passed" : "failed")
        .set("turns", study_.trials)
        .set("times_sooner_cuda", times_sooner("cuda_resident_chained"))
        .set("times_sooner_cpu", times_sooner("cpu_resident_chained"))
        .set("mechanisms", mechanisms)
        .set("rows", rows);
  }

  void print_failures() const {
    for (size_t i = 0; i < study_.entries.size(); ++i) {
      const Record& record = results_.records[i];
      if (record.has_failed()) fmt::print(stderr, "{}: {}\n", study_.entries[i].name, record.cause.data());
    }
  }

 private:
  using Json = ctl::Json;

  [[nodiscard]] bool is_complete() const { return results_.setting == kSettings.size(); }

  [[nodiscard]] bool has_row(size_t i, size_t setting) const {
    return setting < results_.setting && results_.records[i].rows[setting].trials == study_.trials;
  }

  [[nodiscard]] Json mechanism_json(size_t i) const {
    const Entry& entry = study_.entries[i];
    const Record& record = results_.records[i];
    Json json =
        Json::object()
            .set("name", entry.name)
            .set("engine", entry.engine)
            .set("predicate", entry.predicate == Predicate::kAllSessions ? "all_sessions" : "own_session");
    if (record.is_active()) return json.set("status", is_complete() ? "passed" : "interrupted");
    return json.set("status", record.has_failed() ? "failed" : "skipped").set("cause", record.cause.data());
  }

  [[nodiscard]] Json row_json(size_t i, size_t setting) const {
    const Row& row = results_.records[i].rows[setting];
    Json trials_ns = Json::array();
    for (const int64_t ns : row.trials_ns()) trials_ns.push(ns);
    Json json = Json::object()
                    .set("mechanism", study_.entries[i].name)
                    .set("engine", study_.entries[i].engine)
                    .set("sessions", kSettings[setting].sessions)
                    .set("epochs", kSettings[setting].epochs)
                    .set("ns", median(row.trials_ns()))
                    .set("turns_ns", trials_ns)
                    .set("runs", row.runs);
    return row.launches == 0 ? json : json.set("launches", row.launches);
  }

  // A mechanism that failed later on counts for nothing here.
  [[nodiscard]] std::optional<double> goal_setting_ns(std::string_view name) const {
    const size_t i = std::ranges::find(study_.entries, name, &Entry::name) - study_.entries.begin();
    if (i == study_.entries.size() || !results_.records[i].is_active() || !has_row(i, kGoalSetting))
      return std::nullopt;
    return median(results_.records[i].rows[kGoalSetting].trials_ns());
  }

  // Rounded down, so that a goal is never met by rounding.
  [[nodiscard]] std::optional<double> times_sooner(std::string_view name) const {
    const std::optional ours_ns = goal_setting_ns(name);
    const std::optional tail_launch_ns = goal_setting_ns("tail_launch");
    if (!ours_ns || !tail_launch_ns) return std::nullopt;
    return std::floor(100 * *tail_launch_ns / *ours_ns) / 100;
  }

  const Study& study_;
  const Results& results_;
};

}  // namespace agentgpu::mechanisms
