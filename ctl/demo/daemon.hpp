// The agentgpud beside this program, on a socket of its own.
#pragma once

#include <string>

#include "agentgpu/agentgpu.hpp"
#include "ctl/commands.hpp"
#include "ctl/demo/process.hpp"

namespace agentgpu::ctl::demo {

// Each function throws, with what the daemon printed, if the daemon does not do its part.
class PrivateDaemon {
 public:
  // Returns once it takes clients.
  PrivateDaemon(const DemoOptions& options, const HeldSignals& signals);

  [[nodiscard]] const std::string& socket() const { return socket_; }
  void check_alive();
  void stop();

 private:
  [[nodiscard]] int execute(const DemoOptions& options) const;
  [[nodiscard]] bool takes_clients() const;
  [[noreturn]] void fail(std::string_view what) const;

  const HeldSignals& signals_;
  TemporaryFolder folder_;
  std::string program_ = std::filesystem::read_symlink("/proc/self/exe").replace_filename("agentgpud");
  std::string socket_ = folder_.file("socket");
  std::string log_ = folder_.file("log");
  Child process_;
};

}  // namespace agentgpu::ctl::demo
