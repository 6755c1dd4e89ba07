// The workload of `agentgpuctl bench`, in turns, against a daemon that compare.py has started.
#include "ctl/bench_workload.hpp"
#include "perf/driver.hpp"

namespace agentgpu::perf {
namespace {

uint32_t count_vars(Client& client, Session session) {
  client.submit(inspect(session));
  const std::optional<Decision> decision = client.wait(std::chrono::seconds(10));
  if (!decision || decision->inspection == nullptr) throw std::runtime_error("cannot inspect a session");
  return decision->inspection->var_count;
}

void run(Arguments arguments) {
  const std::string socket = arguments[1];
  bench::load_program(socket);
  Client client(socket);
  bench::Workload workload(client, parse_sessions(arguments[0]));
  workload.open();
  report(fmt::format(R"("vars":{})", count_vars(client, workload.any_session())));
  take_turns(workload);
}

}  // namespace
}  // namespace agentgpu::perf

int main(int argc, char** argv) {
  return agentgpu::perf::run_driver({argv, argv + argc}, {"SESSIONS", "SOCKET"}, agentgpu::perf::run);
}
