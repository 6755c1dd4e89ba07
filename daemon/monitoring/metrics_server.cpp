#include "daemon/monitoring/metrics_server.hpp"

#include <CivetServer.h>
#include <arpa/inet.h>
#include <fmt/format.h>
#include <prometheus/exposer.h>

#include <charconv>
#include <stdexcept>
#include <thread>

#include "daemon/monitoring/metrics_collector.hpp"

namespace agentgpu::daemon {
namespace {

// CivetWeb tells why it can't listen only to its log, and on the thread that starts it.
thread_local std::string first_error;

int note_error(const mg_connection* /*connection*/, const char* message) {
  if (first_error.empty()) first_error = message;
  return 1;
}

// A client can hold one thread, and only for so long. The daemon's other work needs none of them.
prometheus::Exposer listen_on(const MetricsAddress& address) try {
  CivetCallbacks callbacks;
  callbacks.log_message = note_error;
  return prometheus::Exposer({"listening_ports", address.text(),  //
                              "num_threads", "8",                 //
                              "request_timeout_ms", "2000",       //
                              "max_request_size", "16384"},
                             &callbacks);
} catch (const CivetException&) {
  throw std::runtime_error(fmt::format("cannot serve metrics: {}", first_error));
}

}  // namespace

MetricsAddress MetricsAddress::parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  const bool has_host = colon != std::string_view::npos;
  const std::string_view digits = has_host ? text.substr(colon + 1) : text;
  MetricsAddress address{std::string(has_host ? text.substr(0, colon) : "localhost")};
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), address.port);
  if (error != std::errc() || end != digits.end())
    throw std::invalid_argument("expected [HOST:]PORT, with a port from 0 to 65535");
  if (address.host == "localhost") address.host = "127.0.0.1";
  // Debian's CivetWeb is built without IPv6.
  if (in_addr ignored{}; ::inet_pton(AF_INET, address.host.c_str(), &ignored) != 1) {
    throw std::invalid_argument(
        "the host must be localhost or an IPv4 address such as 10.0.0.5; 0.0.0.0 is every interface");
  }
  return address;
}

struct MetricsServer::Server {
  std::string host;
  std::shared_ptr<MetricsCollector> collector;
  prometheus::Exposer exposer;
};

MetricsServer::MetricsServer(const MetricsAddress& address)
    : server_(new Server{address.host, nullptr, listen_on(address)}) {}

void MetricsServer::show(const shm::StatusPage& page) {
  server_->collector = std::make_shared<MetricsCollector>(page);
  server_->exposer.RegisterCollectable(server_->collector);
}

// CivetWeb takes up to 2 s to see that it should stop, and a restart must not wait for that.
MetricsServer::~MetricsServer() {
  // It waits for a scrape that is reading the page.
  if (server_->collector) server_->exposer.RemoveCollectable(server_->collector);
  std::thread([server = std::move(server_)] {}).detach();
}

std::string MetricsServer::url() const {
  return fmt::format("http://{}:{}/metrics", server_->host, server_->exposer.GetListeningPorts().at(0));
}

}  // namespace agentgpu::daemon
