#include "daemon/cluster/machine_status.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cluster/peers/file_mirror.hpp"
#include "daemon/log.hpp"
#include "daemon/monitoring/status_file.hpp"

namespace agentgpu::daemon {

MachineStatus::MachineStatus(const std::string& path, const cluster::Url& url)
    : page_(draft_status_file(path), shm::Access::kReadWrite) {
  page_->layout_version = shm::kStatusVersion;
  page_->pid = ::getpid();
  page_->started_ns = page_->heartbeat_ns = shm::monotonic_ns();
  page_->policy = shm::kDefaultPolicy;
  show_label(page_->cluster.url, url.shown());
  show_label(page_->cluster.problem, first_problem());
  publish_status_file(path);
}

void MachineStatus::begin_copy(int64_t clock_offset_ns) {
  leaders_ = {};
  clock_offset_ns_ = clock_offset_ns;
}

// Only the words that differ are written, since the file may be on a disk. Its first two stay this machine's.
void MachineStatus::copy(std::string_view pages) {
  if (pages.empty()) return;
  constexpr size_t kBytes = offsetof(shm::StatusPage, cluster);
  cluster::apply_pages(pages, {reinterpret_cast<char*>(leaders_.get()), kBytes});
  const auto* const from = reinterpret_cast<const uint64_t*>(leaders_.get());
  auto* const to = reinterpret_cast<uint64_t*>(page_.get());
  for (size_t i = 1; i < kBytes / sizeof(uint64_t); ++i) {
    if (to[i] != from[i]) show(to[i], from[i]);
  }
  show(page_->cluster.clock_offset_ns, clock_offset_ns_);
}

void MachineStatus::compare(const device::Settings& own) {
  std::string problem;
  if (leaders_->shards != 0 && leaders_->shards != own.shards) {
    problem =
        fmt::format("it has {} shards and the leader {}, so every client is evicted when it comes to lead",
                    own.shards, leaders_->shards);
  } else if (leaders_->sessions_max > own.sessions_max) {
    problem =
        fmt::format("it has room for {} sessions and the leader for {}, so it may be unable to take over",
                    own.sessions_max, leaders_->sessions_max);
  }
  show_problem(kSettings, problem);
}

void MachineStatus::add_clock_offset(const shm::Descriptor& file) const {
  const shm::Mapped<shm::StatusPage> page(file, shm::Access::kReadWrite);
  if (page->layout_version != shm::kStatusVersion) return;
  page->cluster.clock_offset_ns = shm::load(page_->cluster.clock_offset_ns, std::memory_order_relaxed);
}

void MachineStatus::show_lease(const cluster::Lease& lease, bool is_own, int64_t date_offset_ns) {
  shm::StatusPage::Cluster& shown = page_->cluster;
  show(shown.term, lease.term);
  show(shown.is_leader, is_own ? 1 : 0);
  show(shown.date_offset_ns, date_offset_ns);
  show_label(shown.leader, lease.is_held ? lease.address : "");
}

void MachineStatus::show_census(const cluster::Census& others, bool may_lead) {
  shm::StatusPage::Cluster& shown = page_->cluster;
  show(shown.machines, others.machines + 1);
  show(shown.candidates, others.candidates + (may_lead ? 1 : 0));
  show(shown.has_asynchronous_standby, others.has_asynchronous_standby ? 1 : 0);
  show(shown.lost_commits_ms, others.lost_commits_ms);
}

void MachineStatus::show_problem(Part part, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(problems_.at(part), text) != text && !text.empty()) log(Level::kWarning, text);
  show(page_->cluster.has_database, problems_[kDatabase].empty() ? 1 : 0);
  show(page_->cluster.has_leader, problems_[kLeader].empty() ? 1 : 0);
  show_label(page_->cluster.problem, first_problem());
}

std::string MachineStatus::problem() {
  const std::scoped_lock lock(mutex_);
  return first_problem();
}

std::string MachineStatus::first_problem() const {
  const auto found = std::ranges::find_if_not(problems_, &std::string::empty);
  return found != problems_.end() ? *found : "";
}

}  // namespace agentgpu::daemon
