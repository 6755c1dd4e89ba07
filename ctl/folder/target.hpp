// Which daemon a command talks to, and as whom: what --socket, --folder and --user come to.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "ctl/commands.hpp"
#include "ctl/folder/folder.hpp"

namespace agentgpu::ctl {

// A folder's daemon stops with the process that started it, which may be in the middle of another's command.
// A command can be run again if it has printed nothing by then, and does no harm twice.
enum class Retry : uint8_t { kNever, kIfDaemonLeaves };

class Target {
 public:
  // From here on, root acts as the user that was named, or else as the folder's owner.
  explicit Target(Options options);

  [[nodiscard]] const Options& options() const { return options_; }

  // Calls `command` with the daemon's socket. A folder that has no daemon gets one for that time.
  int run(Retry retry, const std::function<int(const Options&)>& command);

 private:
  Options options_;
  std::optional<Folder> folder_;
};

}  // namespace agentgpu::ctl
