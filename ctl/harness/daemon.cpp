#include "ctl/harness/daemon.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "agentgpu/agentgpu.hpp"
#include "ctl/commands.hpp"
#include "ctl/output/text.hpp"

namespace agentgpu::ctl::harness {
namespace {

using Clock = std::chrono::steady_clock;

// The first start on a GPU may compile the kernel's PTX.
constexpr std::chrono::seconds kDaemonTimeout{120};
constexpr std::chrono::milliseconds kPollPeriod{5};
constexpr size_t kLogBytesMax = 16 << 20;

}  // namespace

PrivateDaemon::PrivateDaemon(const std::vector<std::string>& flags, const HeldSignals& signals)
    : signals_(signals), process_([&] { return execute(flags); }) {
  const auto deadline = Clock::now() + kDaemonTimeout;
  while (!takes_clients()) {
    check_alive();
    if (Clock::now() > deadline) fail(fmt::format("was not ready in {} s", kDaemonTimeout.count()));
    signals_.sleep(kPollPeriod);
  }
}

void PrivateDaemon::check_alive() {
  if (process_.has_ended()) fail(process_.ending());
}

void PrivateDaemon::stop() {
  process_.terminate();
  const auto deadline = Clock::now() + kDaemonTimeout;
  while (!process_.has_ended()) {
    if (Clock::now() > deadline) fail(fmt::format("did not stop in {} s", kDaemonTimeout.count()));
    signals_.sleep(kPollPeriod);
  }
  if (!process_.succeeded()) fail(process_.ending());
}

// Runs in the child.
int PrivateDaemon::execute(const std::vector<std::string>& flags) const {
  const int log = ::open(log_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (log < 0) {
    std::perror(log_.c_str());
    return kFailed;
  }
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  signals_.release();
  std::vector<const char*> arguments{program_.c_str(), "--socket", socket_.c_str()};
  for (const std::string& flag : flags) arguments.push_back(flag.c_str());
  arguments.push_back(nullptr);
  execv(program_.c_str(), const_cast<char* const*>(arguments.data()));
  std::perror(program_.c_str());
  return kFailed;
}

bool PrivateDaemon::takes_clients() const {
  try {
    const Client client(socket_);
    return true;
  } catch (const Error& error) {
    if (error.code() != AGENTGPU_ERROR_NO_DAEMON && error.code() != AGENTGPU_ERROR_CLOSED) throw;
    return false;
  }
}

void PrivateDaemon::fail(std::string_view what) const {
  std::string log = read_file(log_, kLogBytesMax);
  if (log.ends_with('\n')) log.pop_back();
  throw std::runtime_error(fmt::format("agentgpud {}{}{}", what, log.empty() ? "" : ":\n", log));
}

}  // namespace agentgpu::ctl::harness
