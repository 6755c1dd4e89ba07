// Serves the status page to Prometheus, on threads of its own. A scrape never touches the engine.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "shm/status.hpp"

namespace agentgpu::daemon {

struct MetricsAddress {
  // "[HOST:]PORT". A bare port is on 127.0.0.1, and port 0 is any free one.
  // Throws `std::invalid_argument` with the cause, which may be that this build has no metrics.
  static MetricsAddress parse(std::string_view text);

  [[nodiscard]] std::string text() const { return host + ":" + std::to_string(port); }

  std::string host;
  uint16_t port = 0;
};

class MetricsServer {
 public:
  // Throws if it can't listen. Its threads inherit the caller's signal mask.
  explicit MetricsServer(const MetricsAddress& address);
  ~MetricsServer();

  // Until then a scrape gets 404. The page must outlive it.
  void show(const shm::StatusPage& page);

  // With the port that it really has.
  [[nodiscard]] std::string url() const;

 private:
  struct Server;
  std::unique_ptr<Server> server_;
};

}  // namespace agentgpu::daemon
