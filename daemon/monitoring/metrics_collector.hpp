// Turns a snapshot of the status page into metrics. docs/reference/metrics.md lists them.
#pragma once

#include <prometheus/collectable.h>

#include <memory>
#include <vector>

#include "shm/status.hpp"

namespace agentgpu::daemon {

class MetricsCollector final : public prometheus::Collectable {
 public:
  explicit MetricsCollector(const shm::StatusPage& page);
  ~MetricsCollector() override;

  // For any thread.
  [[nodiscard]] std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  struct Memory;

  const shm::StatusPage& page_;
  std::unique_ptr<Memory> memory_;
};

}  // namespace agentgpu::daemon
