// Whether the daemon runs and answers, and what its status page has to say.
#include <fmt/core.h>

#include <filesystem>

#include "agentgpu/agentgpu.hpp"
#include "client/connection.hpp"
#include "ctl/doctor/checks.hpp"
#include "ctl/output/text.hpp"
#include "ctl/output/units.hpp"
#include "shm/atomics.hpp"
#include "shm/duration.hpp"

namespace agentgpu::ctl::doctor {
namespace {

using enum Grade;

constexpr const char* kRestartAdvice =
    "see its log and whether its disk answers, and then restart it; without a state folder that ends its "
    "sessions";

Finding other_version(const std::string& cause) {
  return {"daemon", kProblem, cause,
          "after an upgrade, restart the daemon; otherwise use the agentgpuctl that came with it"};
}

Finding not_running(const DaemonFacts& facts) {
  if (is_listened_on(facts.socket)) {
    return {"daemon", kNote, fmt::format("none runs, but something listens at {}", facts.socket),
            "a socket unit starts it for the first client; if that fails, see `systemctl status agentgpu`"};
  }
  return {"daemon", kWarning, fmt::format("none is running at {}", facts.socket),
          facts.is_of_folder
              ? "start a program that uses the folder, or `agentgpud --state-dir` with it"
              : "start it with `systemctl start agentgpu` or `agentgpud`, or name another with --socket"};
}

// Sends a message out of order, which a live daemon refuses without keeping any state. Returns what is wrong,
// if anything.
std::optional<Finding> probe_socket(const DaemonFacts& facts, int64_t timeout_ns) try {
  client::Connection connection(facts.socket, client::Connection::Mode::kNonBlocking);
  connection.send(shm::MessageKind::kMapped);
  if (!client::await_readable(connection.fd(), shm::monotonic_ns() + timeout_ns)) {
    return Finding{
        "daemon", kProblem,
        fmt::format("it is stuck: no answer on its socket in {}", shm::format_duration(timeout_ns)),
        kRestartAdvice};
  }
  connection.receive(shm::MessageKind::kAttached);
  return std::nullopt;
} catch (const Error& error) {
  if (error.code() == AGENTGPU_ERROR_INVALID) return std::nullopt;
  if (error.code() == AGENTGPU_ERROR_VERSION) return other_version(error.what());
  return Finding{"daemon", kProblem, error.what(),
                 "see its log, and run this again; restart it if that lasts"};
}

Finding liveness(const DaemonFacts& facts, int64_t timeout_ns) {
  if (!facts.is_running()) return not_running(facts);
  if (!facts.version_mismatch.empty()) return other_version(facts.version_mismatch);
  if (std::error_code ignored; !std::filesystem::exists(shm::status_path(facts.socket), ignored)) {
    return {"daemon", kWarning, "it is starting or stopping, or its status file has been removed",
            "a long journal takes a while to read; if this lasts, see its log and restart it"};
  }
  const std::optional<shm::Snapshot>& status = facts.status;
  // It would pass the probe on to its leader.
  if (status && (status->lacks_leader() || !status->has_figures()))
    return {"daemon", kOk,
            fmt::format("process {} runs, and waits for a leader", facts.pid.value_or(status->pid))};
  if (status && status->is_stuck()) {
    const std::string age = brief_age(status->taken_ns - status->heartbeat_ns);
    return {"daemon", kProblem, "it is stuck: the engine's last heartbeat is " + age + " old",
            kRestartAdvice};
  }
  // Otherwise the socket's check says why not.
  if (::access(facts.socket.c_str(), W_OK) == 0) {
    if (std::optional<Finding> trouble = probe_socket(facts, timeout_ns)) return *trouble;
  }
  if (!status) {
    return {"daemon", kNote,
            fmt::format("it runs as process {}, and this user may not read its status", *facts.pid),
            "run this as root or as the daemon's user, to check its engine, its table and its disk"};
  }
  if (status->cluster) {
    return {"daemon", kOk,
            fmt::format("process {} runs, and its leader is on the {} engine: {}",
                        facts.pid.value_or(status->pid), status->engine, status->engine_reason)};
  }
  return {
      "daemon", kOk,
      fmt::format("process {} has run for {}, on the {} engine: {}", facts.pid.value_or(status->pid),
                  brief_age(status->taken_ns - status->started_ns), status->engine, status->engine_reason)};
}

Finding usage(std::string_view what, uint64_t used, uint64_t most, const char* advice) {
  const std::string text = fmt::format("{} of {} {}", grouped(used), grouped(most), what);
  if (used * 10 < most * 9) return {"capacity", kOk, text};
  return {"capacity", used < most ? kWarning : kProblem, text, advice};
}

void add_capacity(const shm::Snapshot& status, Findings& findings) {
  uint64_t sessions = 0;
  for (const shm::Snapshot::Namespace& space : status.spaces) sessions += space.sessions;
  findings.push_back(
      usage("places in the table hold sessions that can't give way", sessions, status.sessions_max,
            "raise max_sessions and restart, or close those that `sessions --ownerless` lists"));
  Findings others{usage("clients are attached", status.clients.size(), limits::kClients,
                        "see `agentgpuctl clients`; one client can serve all of a process's sessions"),
                  usage("program versions are loaded", status.versions.size(), limits::kVersions,
                        "see `agentgpuctl programs`, and unload some or close the sessions of old versions")};
  for (const shm::Snapshot::Namespace& space : status.spaces) {
    if (space.sessions_max >= status.sessions_max) continue;
    others.push_back(usage("sessions that its quota allows are in " + space.name, space.sessions,
                           space.sessions_max,
                           "raise quota_sessions and restart, or have its user close some"));
  }
  std::ranges::copy_if(others, std::back_inserter(findings),
                       [](const Finding& one) { return one.grade != kOk; });
}

void add_events(const shm::Snapshot& status, Findings& findings) {
  if (status.has_failed_reload) {
    findings.push_back({"reload", kProblem, "the last reload of the programs folder failed, as a start would",
                        "mend the file that the log or `agentgpud --check-config` names, and reload"});
  }
  if (status.is_draining) {
    findings.push_back({"drain", kWarning, "it is draining, and refuses new sessions",
                        "restart it once it is empty, or run `agentgpuctl drain --cancel`"});
  }
  if (!status.recovered_from.empty()) {
    findings.push_back({"gpu_failure", kWarning, "it came back from this: " + status.recovered_from,
                        "look for Xid errors in `dmesg`; set engine = \"cpu\" if it happens again"});
  }
}

}  // namespace

Findings check_daemon(const DaemonFacts& facts, const DoctorOptions& options) {
  Findings findings{liveness(facts, options.timeout_ns)};
  if (facts.status && (facts.status->lacks_leader() || !facts.status->has_figures())) return findings;
  const bool answers =
      facts.is_running() && findings[0].grade <= kNote && ::access(facts.socket.c_str(), W_OK) == 0;
  if (facts.status) {
    add_events(*facts.status, findings);
    add_capacity(*facts.status, findings);
  }
  if (answers) findings.push_back(check_runs(facts));
  return findings;
}

}  // namespace agentgpu::ctl::doctor
