// Whether this machine's cluster decides, and would survive the loss of a machine or of its database's
// primary.
#include <fmt/core.h>

#include <ctime>

#include "cluster/shared_library.hpp"
#include "ctl/cluster/url_argument.hpp"
#include "ctl/doctor/checks.hpp"
#include "ctl/monitor/facts.hpp"
#include "ctl/output/text.hpp"

namespace agentgpu::ctl::doctor {
namespace {

using enum Grade;

constexpr int64_t kRecentLossMs = 24 * 3'600'000;

Findings missing_libraries() {
  Findings findings;
  for (const auto& [file, package] : {std::pair("libpq.so.5", "libpq5"), {"libssl.so.3", "libssl3"}}) {
    try {
      (void)cluster::SharedLibrary(file, package);
    } catch (const std::runtime_error& error) {
      findings.push_back({"libraries", url_in_environment() ? kProblem : kNote, error.what(),
                          fmt::format("install {} before this machine joins a cluster", package)});
    }
  }
  return findings;
}

Finding leadership(const shm::Snapshot::Cluster& cluster) {
  if (!cluster.has_database) {
    return {"database", kProblem, "it can't use the database: " + cluster.problem,
            "see whether PostgreSQL runs, has room and takes writes; this machine goes on by itself then"};
  }
  if (!cluster.has_leader) {
    return {"leader", kProblem, "it has no leader: " + cluster.problem,
            cluster.candidates == 0
                ? "start a machine without --never-lead"
                : "if that outlasts a lease, see `agentgpuctl cluster status`, and whether "
                  "the leader's port is open to this machine"};
  }
  return {"leader", kOk,
          fmt::format("{} leads {} in {}", cluster.is_leader ? "this machine" : cluster.leader,
                      counted(cluster.machines, "machine"), cluster.url)};
}

}  // namespace

Findings check_cluster(const DaemonFacts& facts, const DoctorOptions& /*options*/) {
  if (!facts.status || !facts.status->cluster) return missing_libraries();
  const shm::Snapshot::Cluster& cluster = *facts.status->cluster;
  Findings findings{leadership(cluster)};
  if (cluster.candidates == 1 && cluster.has_database)
    findings.push_back(
        {"candidates", kWarning, monitor::kOneCandidate, "start another, without --never-lead"});
  if (cluster.has_asynchronous_standby) {
    findings.push_back({"standby", kWarning, monitor::kAsynchronousStandby,
                        "name it in synchronous_standby_names, or never promote it"});
  }
  if (cluster.lost_commits_ms != 0) {
    const int64_t now_ms = (std::time(nullptr) * 1'000'000'000 + cluster.date_offset_ns) / 1'000'000;
    findings.push_back({"lost_commits", now_ms - cluster.lost_commits_ms < kRecentLossMs ? kWarning : kNote,
                        monitor::lost_commits_phrase(cluster.lost_commits_ms),
                        "check what the runs of that time did, and fail over only to a synchronous standby"});
  }
  return findings;
}

}  // namespace agentgpu::ctl::doctor
