#include "daemon/daemon.hpp"

#include <fmt/core.h>

#include "daemon/endpoint.hpp"
#include "daemon/log.hpp"
#include "daemon/server.hpp"

namespace agentgpu::daemon {

void run_daemon(const Options& options, const OpenGpu& open_gpu, int stop_fd) {
  const Endpoint endpoint(shm::socket_path(options.socket));
  const auto [engine, reason] = choose_engine(options.engine, options.settings, open_gpu);
  const std::unique_ptr<Poller> poller = make_poller();
  Board board(shm::status_path(endpoint.path()),
              {engine->name(), reason, poller->name(), options.settings.sessions_max});
  Runner runner(*engine, board, options.engine_cpu);
  Server server(endpoint.listen(), *poller, runner);
  log(fmt::format("listening on {}, with the {} engine: {}", endpoint.path(), engine->name(), reason));
  server.serve(stop_fd);
  log("stopping");
}

}  // namespace agentgpu::daemon
