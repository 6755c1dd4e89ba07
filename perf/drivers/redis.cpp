// The workload of `agentgpuctl bench` against Redis.
#include <csignal>

#include "ctl/bench/workload.hpp"
#include "perf/drivers/driver.hpp"
#include "perf/drivers/redis_client.hpp"

namespace agentgpu::perf {
namespace {

void run(Arguments arguments) {
  std::signal(SIGPIPE, SIG_IGN);
  std::vector<Connection> connections;
  std::generate_n(std::back_inserter(connections), parse_number(arguments[4], 1, 256),
                  [&] { return Connection(arguments[1]); });
  connections.front().load_functions(read_file(arguments[3]));
  RedisClient client(connections);
  bench::Workload workload(client, parse_sessions(arguments[0]), parse_pace(arguments[2]));
  workload.open();
  report("");
  serve_commands(measurements_of(workload));
  if (!client.fire_timers().empty()) throw std::runtime_error("a timer came due in Redis");
}

}  // namespace
}  // namespace agentgpu::perf

int main(int argc, char** argv) {
  return agentgpu::perf::run_driver(
      {argv, argv + argc}, {"SESSIONS", "SOCKET", "PACE", "LUA_FILE", "CONNECTIONS"}, agentgpu::perf::run);
}
