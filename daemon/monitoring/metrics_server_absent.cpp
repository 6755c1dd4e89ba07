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

struct MetricsServer::Server {
  std::string url;
};

MetricsServer::MetricsServer(const MetricsAddress& /*address*/) { refuse_metrics(); }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
void MetricsServer::show(const shm::StatusPage& /*page*/) { refuse_metrics(); }

MetricsServer::~MetricsServer() = default;

std::string MetricsServer::url() const { return server_->url; }

}  // namespace agentgpu::daemon
