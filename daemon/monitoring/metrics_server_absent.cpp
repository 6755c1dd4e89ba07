// For builds that link every library in. Debian has no archive of prometheus-cpp.
#include <stdexcept>

#include "daemon/monitoring/metrics_server.hpp"

namespace agentgpu::daemon {
namespace {

[[noreturn]] void refuse_metrics() {
  throw std::invalid_argument(
      "the agentgpud of the Python package serves no metrics; use that of the .deb or of `./dev build`");
}

}  // namespace

MetricsAddress MetricsAddress::parse(std::string_view /*text*/) { refuse_metrics(); }

struct Metrics::Server {
  std::string url;
};

Metrics::Metrics(const MetricsAddress& /*address*/) { refuse_metrics(); }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
void Metrics::show(const shm::StatusPage& /*page*/) { refuse_metrics(); }

Metrics::~Metrics() = default;

std::string Metrics::url() const { return server_->url; }

}  // namespace agentgpu::daemon
