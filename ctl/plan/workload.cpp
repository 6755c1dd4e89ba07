#include "ctl/plan/workload.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_map>

#include "ctl/commands.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/plan/grouping.hpp"
#include "ctl/trace/trace.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::plan {
namespace {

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

std::vector<Corpus::Recording> read_recordings(const std::vector<std::string>& files, Numbering& routes) {
  std::vector<Corpus::Recording> recordings;
  std::string last_session;
  const auto add = [&](const std::string& session, const trace::Call& call) {
    if (call.time_ns < 0) {
      throw std::runtime_error(fmt::format("the session {} has a call at {} s, and times start at 0",
                                           program::quote(session), static_cast<double>(call.time_ns) / 1e9));
    }
    if (recordings.empty() || session != last_session) {
      recordings.emplace_back();
      last_session = session;
    }
    recordings.back().push_back({call.time_ns, routes.number_of(call.route)});
  };
  for (const std::string& note : trace::for_each_call(files, add))
    fmt::print(stderr, "agentgpuctl: {}\n", printable(note));
  return recordings;
}

Corpus read_corpus(const LoadOptions& options) {
  Numbering routes;
  std::vector<Corpus::Recording> recordings = read_recordings(options.files, routes);
  Numbering groups;
  std::vector<uint32_t> group_of;
  for (const std::string& name : group_names(options, routes.names())) {
    group_of.push_back(groups.number_of(name));
  }
  for (Corpus::Recording& recording : recordings) {
    for (Corpus::Call& call : recording) call.route = group_of[call.route];
  }
  return {std::move(recordings), groups.names()};
}

}  // namespace

Sweep checked(Sweep sweep, const LoadOptions& options) {
  if (options.files.empty() && !options.primary) throw UsageError("a FILE or --primary is required");
  if (options.primary && (options.group != "route" || !options.program.empty())) {
    throw UsageError("the primary load's routes have no class, so --group class and --program need a FILE");
  }
  if (options.primary && sweep.sessions.front() == kAsRecorded) sweep.sessions = {kPrimarySessions};
  if (options.duration_ns && sweep.sessions.front() == kAsRecorded) {
    throw UsageError("--duration is that of a generated load, so it needs --sessions");
  }
  if (options.duration_ns == 0) throw UsageError("--duration must be above 0");
  if (sweep.size() > Sweep::kSettingsMax) {
    throw UsageError(fmt::format("the sweep has {} settings, and the limit is {}", grouped(sweep.size()),
                                 grouped(Sweep::kSettingsMax)));
  }
  return sweep;
}

Corpus make_corpus(const LoadOptions& options, const Sweep& sweep) {
  Corpus corpus = options.primary ? Corpus::primary() : read_corpus(options);
  const uint32_t most = std::ranges::max(sweep.sessions);
  if (most != kAsRecorded) corpus.check_size(most, options.duration_ns.value_or(kDurationNs));
  return corpus;
}

Load make_load(const Corpus& corpus, const LoadOptions& options, uint32_t sessions) {
  if (sessions == kAsRecorded) return corpus.as_recorded();
  return corpus.generate(sessions, options.duration_ns.value_or(kDurationNs), options.seed);
}

}  // namespace agentgpu::ctl::plan
