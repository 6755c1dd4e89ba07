// The flags of a machine in a cluster, and the places that its URL may come from.
#pragma once

#include <span>
#include <string>

#include "daemon/daemon.hpp"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace agentgpu::daemon {

class ClusterFlags {
 public:
  // --state-dir must have been declared. It blanks a URL among the arguments, so that neither the process
  // list nor a message about a mistake can show it.
  ClusterFlags(CLI::App& app, Options& options, std::span<char*> arguments);

  // After parsing. Throws CLI::ParseError.
  void finish() const;

  // For a process that replaces this one, and gets those arguments.
  static void bequeath(const ClusterOptions& options);

 private:
  const CLI::App& app_;
  Options& options_;
  std::string blanked_;
  std::string file_;
  std::string space_ = "default";
};

}  // namespace agentgpu::daemon
