// A machine's status page: a copy of the leader's, and what this machine knows of the cluster.
#pragma once

#include <array>
#include <mutex>
#include <string>
#include <string_view>

#include "cluster/database/membership.hpp"
#include "device/host/engine.hpp"
#include "shm/mapping.hpp"
#include "shm/status.hpp"

namespace agentgpu::daemon {

class MachineStatus {
 public:
  // In the order in which they explain why there is no leader.
  enum Part : uint8_t { kDatabase, kOwnTerm, kLeader, kSettings };

  MachineStatus(const std::string& path, const cluster::Url& url);

  [[nodiscard]] const shm::StatusPage& page() const { return *page_; }

  // These three are for one thread. After the first, the pages are those of a new copy.
  void begin_copy(int64_t clock_offset_ns);
  void copy(std::string_view pages);
  // With the copy's, for a machine that may lead.
  void compare(const device::Settings& own);

  // The rest are for any thread.
  // To a page that the leader has sent in reply to a request.
  void add_clock_offset(const shm::Descriptor& file) const;
  void show_lease(const cluster::Lease& lease, bool is_own, int64_t date_offset_ns);
  void show_census(const cluster::Census& others, bool may_lead);
  // An empty text says that the part works. A change is logged.
  void show_problem(Part part, const std::string& text);
  [[nodiscard]] std::string problem();

 private:
  [[nodiscard]] std::string first_problem() const;

  shm::Mapped<shm::StatusPage> page_;
  shm::Private<shm::StatusPage> leaders_;
  int64_t clock_offset_ns_ = 0;
  std::mutex mutex_;
  std::array<std::string, 4> problems_{"", "", "it has not met a leader yet", ""};
};

}  // namespace agentgpu::daemon
