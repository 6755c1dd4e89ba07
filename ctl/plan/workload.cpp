#include "ctl/plan/workload.hpp"

#include <fmt/format.h>

#include <stdexcept>
#include <unordered_map>

#include "ctl/commands.hpp"
#include "ctl/plan/grouping.hpp"
#include "ctl/text.hpp"
#include "ctl/trace/trace.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::plan {
namespace {

void check_options(const LoadOptions& options, bool has_sessions) {
  if (options.files.empty() && !options.primary) throw UsageError("a FILE or --primary is required");
  if (options.primary && (options.group != "route" || !options.program.empty())) {
    throw UsageError("the primary load's routes have no class, so --group class and --program need a FILE");
  }
  if (options.duration_ns && !options.primary && !has_sessions) {
    throw UsageError("--duration is that of a generated load, so it needs --sessions");
  }
  if (options.duration_ns == 0) throw UsageError("--duration must be above 0");
}

// Numbers names in the order in which they appear.
class Numbering {
 public:
  uint32_t number_of(const std::string& name) {
    const auto [entry, is_new] = numbers_.try_emplace(name, names_.size());
    if (is_new) names_.push_back(name);
    if (names_.size() <= kRoutesMax) return entry->second;
    throw std::runtime_error(
        fmt::format("the traces have more routes than the limit of {}", grouped(kRoutesMax)));
  }

  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

 private:
  std::unordered_map<std::string, uint32_t> numbers_;
  std::vector<std::string> names_;
};

std::vector<Panel::Recording> read_recordings(const std::vector<std::string>& files, Numbering& routes) {
  const trace::Trace trace = trace::read(files);
  for (const std::string& note : trace.notes) fmt::print(stderr, "{}\n", printable(note));
  std::vector<Panel::Recording> recordings;
  for (const auto& [session, calls] : trace.recordings) {
    if (calls.front().time_ns < 0) {
      throw std::runtime_error(fmt::format("the session {} has a call at {} s, and times start at 0",
                                           program::quote(session),
                                           static_cast<double>(calls.front().time_ns) / 1e9));
    }
    Panel::Recording& recording = recordings.emplace_back();
    for (const trace::Call& call : calls) recording.push_back({call.time_ns, routes.number_of(call.route)});
  }
  return recordings;
}

}  // namespace

Panel make_panel(const LoadOptions& options, bool has_sessions) {
  check_options(options, has_sessions);
  if (options.primary) return Panel::primary();

  Numbering routes;
  std::vector<Panel::Recording> recordings = read_recordings(options.files, routes);
  Numbering groups;
  std::vector<uint32_t> group_of;
  for (const std::string& name : group_names(options, routes.names()))
    group_of.push_back(groups.number_of(name));
  for (Panel::Recording& recording : recordings) {
    for (Panel::Call& call : recording) call.route = group_of[call.route];
  }
  return {std::move(recordings), groups.names()};
}

Load make_load(const Panel& panel, const LoadOptions& options, uint32_t sessions) {
  if (sessions == kAsRecorded && !options.primary) return panel.as_recorded();
  return panel.generate(sessions == kAsRecorded ? kPrimarySessions : sessions,
                        options.duration_ns.value_or(kDurationNs), options.seed);
}

Load make_load(const LoadOptions& options, uint32_t sessions) {
  return make_load(make_panel(options, sessions != kAsRecorded), options, sessions);
}

}  // namespace agentgpu::ctl::plan
