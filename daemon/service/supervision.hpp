// Sends systemd the daemon's state, and a watchdog notification while the daemon makes progress.
#pragma once

#include <ctime>
#include <future>
#include <string_view>
#include <thread>

#include "daemon/socket/server.hpp"
#include "shm/status.hpp"

namespace agentgpu::daemon {

// `state` is "READY=1" or the like. `status` is what `systemctl status` shows.
void announce(std::string_view state, std::string_view status);

// Until it is destroyed, extends systemd's start timeout whenever the thread that made it has used CPU time.
// So a long recovery is waited for, and a hung disk or driver is not.
class StartTimeoutExtender {
 public:
  StartTimeoutExtender();
  StartTimeoutExtender(const StartTimeoutExtender&) = delete;
  StartTimeoutExtender& operator=(const StartTimeoutExtender&) = delete;
  ~StartTimeoutExtender();

 private:
  std::promise<void> done_;
  std::thread thread_;
};

// The socket loop feeds it, and only while the engine's heartbeat is fresh, so either thread can starve it.
void feed_watchdog(Server& server, const shm::StatusPage& page);

}  // namespace agentgpu::daemon
