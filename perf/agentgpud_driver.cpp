// The workload of `agentgpuctl bench`, in turns, against a daemon that compare.py starts, and may restart.
#include <thread>

#include "ctl/bench_workload.hpp"
#include "perf/driver.hpp"

namespace agentgpu::perf {
namespace {

using namespace std::chrono_literals;

// What a restart must leave as it was.
struct Portrait {
  uint64_t run;
  uint32_t call;
  Name state;
  std::vector<int64_t> vars;

  bool operator==(const Portrait&) const = default;
};

Portrait portrait_of(Client& client, Session session) {
  client.submit(inspect(session));
  const std::optional<Decision> decision = client.wait(60s);
  if (!decision || decision->inspection == nullptr) throw std::runtime_error("cannot inspect a session");
  Portrait portrait{.run = decision->run, .call = decision->call, .state = decision->state, .vars = {}};
  for (const Value& var : std::span(decision->inspection->vars, decision->inspection->var_count)) {
    portrait.vars.push_back(var.value);
  }
  return portrait;
}

// A new client, since one that rides out a restart would add the pauses between its attempts.
Client connect_when_ready(const std::string& socket, double patience_seconds) {
  const int64_t deadline_ns = shm::monotonic_ns() + bench::to_ns(patience_seconds);
  for (;; std::this_thread::sleep_for(1ms)) {
    try {
      return Client(socket);
    } catch (const Error& error) {
      if (error.code() != AGENTGPU_ERROR_NO_DAEMON || shm::monotonic_ns() > deadline_ns) throw;
    }
  }
}

void run(Arguments arguments) {
  const std::string socket = arguments[1];
  bench::load_program(socket);
  Client client(socket);
  bench::Workload workload(client, parse_sessions(arguments[0]), parse_pace(arguments[2]));
  workload.open();
  Portrait last = portrait_of(client, workload.last_session());
  report(fmt::format(R"("vars":{})", last.vars.size()));

  Commands commands = measurements_of(workload);
  commands["step_all"] = [&](double) {
    workload.step_all();
    last = portrait_of(client, workload.last_session());
    return "";
  };
  commands["first_answer"] = [&](double patience_seconds) {
    Client newcomer = connect_when_ready(socket, patience_seconds);
    if (portrait_of(newcomer, workload.last_session()) != last) {
      throw std::runtime_error("the restart has changed the session that stepped last");
    }
    return fmt::format(R"("done_ns":{})", shm::monotonic_ns());
  };
  take_turns(commands);
}

}  // namespace
}  // namespace agentgpu::perf

int main(int argc, char** argv) {
  return agentgpu::perf::run_driver({argv, argv + argc}, {"SESSIONS", "SOCKET", "PACE"}, agentgpu::perf::run);
}
