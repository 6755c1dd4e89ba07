// The agentgpud beside this program, on a socket of its own.
#pragma once

#include <string>
#include <vector>

#include "ctl/harness/process.hpp"

namespace agentgpu::ctl::harness {

// Each function throws, with what the daemon printed, if the daemon does not do its part.
class PrivateDaemon {
 public:
  // Returns once it takes clients.
  PrivateDaemon(const std::vector<std::string>& flags, const HeldSignals& signals);

  [[nodiscard]] const std::string& socket() const { return socket_; }
  [[nodiscard]] int64_t cpu_ns() const { return process_.cpu_ns(); }
  void check_alive();
  void stop();

 private:
  [[nodiscard]] int execute(const std::vector<std::string>& flags) const;
  [[nodiscard]] bool takes_clients() const;
  [[noreturn]] void fail(std::string_view what) const;

  const HeldSignals& signals_;
  TemporaryFolder folder_;
  std::string program_ = std::filesystem::read_symlink("/proc/self/exe").replace_filename("agentgpud");
  std::string socket_ = folder_.file("socket");
  std::string log_ = folder_.file("log");
  Child process_;
};

}  // namespace agentgpu::ctl::harness
