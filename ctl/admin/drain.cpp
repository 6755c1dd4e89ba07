// `agentgpuctl drain`: lets no new work in, and waits for the rest to end.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <thread>

#include "client/admin.hpp"
#include "ctl/commands.hpp"
#include "ctl/monitor/status_page.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/programs/program_name.hpp"
#include "shm/atomics.hpp"
#include "shm/protocol.hpp"
#include "shm/snapshot.hpp"

namespace agentgpu::ctl {
namespace {

constexpr std::chrono::milliseconds kDrainPollPeriod{100};

// The sessions that are waited for.
struct Running {
  Running(const shm::Snapshot& now, const std::vector<std::string>& ignored) {
    for (const shm::Snapshot::Version& version : now.versions) {
      const auto covers_it = [&version](const std::string& name) { return covers(name, version.program); };
      if (version.running == 0 || std::ranges::any_of(ignored, covers_it)) continue;
      by_program[version.program] += version.running;
      total += version.running;
    }
  }

  [[nodiscard]] std::string phrase() const {
    std::string text = fmt::format("{} running", counted(total, "session"));
    for (const char* joint = ": "; const auto& [program, count] : by_program)
      text += fmt::format("{}{} {}", std::exchange(joint, ", "), grouped(count), printable(program));
    return text;
  }

  std::map<std::string, uint64_t> by_program;
  uint64_t total = 0;
};

Running wait_for_the_rest(const Options& options, const DrainOptions& drain) {
  const int64_t start_ns = shm::monotonic_ns();
  for (bool is_first = true;; is_first = false) {
    shm::Snapshot now = shm::take_snapshot(*map_status_page(shm::socket_path(options.socket)));
    // Shards count at different times, and may miss both a parent that has ended and its child. In a
    // cluster, the page is a copy that may be older than the drain.
    if (Running(now, drain.ignored).total == 0 || (now.cluster && (is_first || !now.is_draining)))
      now = shm::take_snapshot(*client::recounted_status_page(options.socket));
    if (!now.is_draining) {
      throw std::runtime_error(now.is_from_leader ? "the drain was cancelled, or the cluster has a new leader"
                                                  : "the drain was cancelled, or the daemon has restarted");
    }
    Running running(now, drain.ignored);
    if (running.total == 0 || drain.no_wait || now.taken_ns - start_ns >= drain.timeout_ns) return running;
    if (is_first && !options.json) {
      fmt::print("new sessions are refused; waiting for {}\n", running.phrase());
      flush_output();
    }
    std::this_thread::sleep_for(kDrainPollPeriod);
  }
}

}  // namespace

int run_drain(const Options& options, const DrainOptions& drain) {
  client::set_draining(options.socket, !drain.cancel);
  if (drain.cancel) {
    fmt::print("{}\n",
               options.json ? Json::object().set("draining", false).text() : "new sessions are let in");
    return kDone;
  }
  const Running running = wait_for_the_rest(options, drain);
  if (options.json) {
    Json programs = Json::object();
    for (const auto& [program, count] : running.by_program) programs.set(program, count);
    Json::object().set("draining", true).set("running", running.total).set("programs", programs).print();
  } else {
    fmt::print("{}\nnew sessions are refused until a restart, or `agentgpuctl drain --cancel`\n",
               running.total == 0 ? "drained" : "still " + running.phrase());
  }
  return running.total == 0 || drain.no_wait ? kDone : kFailed;
}

}  // namespace agentgpu::ctl
