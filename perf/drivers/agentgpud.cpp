// Runs the workload of `agentgpuctl bench` against a daemon that bench.py starts, and may restart.
// PROGRAM is a file with a version of `tool_loop`, or `preset` for the shipped one, which is the default.
// LOAD is `tool_loop`, the same with `no_timers` or `all_timers` armed, or `routes` for that of routes.hpp.
#include <thread>

#include "ctl/bench/workload.hpp"
#include "perf/drivers/client_pool.hpp"
#include "perf/drivers/driver.hpp"
#include "perf/drivers/routes.hpp"

namespace agentgpu::perf {
namespace {

using namespace std::literals;

// What a restart must leave as it was.
struct SessionState {
  uint64_t run;
  uint32_t call;
  Name state;
  std::vector<int64_t> vars;

  bool operator==(const SessionState&) const = default;
};

SessionState state_of(Client& client, Session session) {
  client.submit(inspect(session));
  const std::optional<Decision> decision = client.wait(60s);
  if (!decision || decision->inspection == nullptr) throw std::runtime_error("cannot inspect a session");
  SessionState state{.run = decision->run, .call = decision->call, .state = decision->state, .vars = {}};
  for (const Value& var : std::span(decision->inspection->vars, decision->inspection->var_count)) {
    state.vars.push_back(var.value);
  }
  return state;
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

void run_routes(const std::string& socket, uint32_t sessions) {
  Routes routes(socket, sessions);
  report("");
  Commands commands = closed_loops_of(routes);
  commands["routes"] = [&](double count) {
    routes.use(static_cast<uint32_t>(count));
    return "";
  };
  serve_commands(commands);
}

bench::Timers timers_of(std::string_view load) {
  if (load == "tool_loop") return {};
  if (load == "no_timers") return {.timeout_ms = bench::kEndless};
  if (load == "all_timers") return {.deadline_ms = bench::kDayMs};  // A listening session has no timeout.
  throw std::runtime_error(fmt::format("unknown load '{}'", load));
}

void run_tool_loop(const std::string& socket, uint32_t sessions, bench::Pace pace, uint32_t clients,
                   bench::Timers timers) {
  ClientPool pool(socket, clients);
  Client& client = pool.first();
  pace.in_flight_max = std::max(pace.in_flight_max, pool.in_flight_min());
  bench::Workload workload(pool, sessions, pace);
  workload.open(timers);
  SessionState last = state_of(client, workload.last_session());
  report(fmt::format(R"("vars":{})", last.vars.size()));

  Commands commands = measurements_of(workload);
  commands["step_all"] = [&](double) {
    workload.step_all();
    last = state_of(client, workload.last_session());
    return "";
  };
  commands["first_answer"] = [&](double patience_seconds) {
    Client new_client = connect_when_ready(socket, patience_seconds);
    if (state_of(new_client, workload.last_session()) != last) {
      throw std::runtime_error("the restart has changed the session that stepped last");
    }
    return fmt::format(R"("done_ns":{})", shm::monotonic_ns());
  };
  std::vector<Client> idle_clients;
  commands["idle_clients"] = [&](double count) {
    idle_clients.clear();
    std::generate_n(std::back_inserter(idle_clients), static_cast<size_t>(count),
                    [&] { return Client(socket); });
    return "";
  };
  serve_commands(commands);
}

void run(Arguments arguments) {
  const uint32_t sessions = parse_sessions(arguments[0]);
  const std::string_view load = arguments.size() > 4 ? arguments[4] : "tool_loop";
  if (load == "routes") return run_routes(arguments[1], sessions);
  const uint32_t clients = arguments.size() > 5 ? parse_number(arguments[5], 1U, limits::kClients) : 1;
  const bool is_preset = arguments.size() <= 3 || arguments[3] == "preset"sv;
  bench::load_program(arguments[1],
                      is_preset ? bench::program_text() : bench::program_text(read_file(arguments[3])));
  run_tool_loop(arguments[1], sessions, parse_pace(arguments[2]), clients, timers_of(load));
}

}  // namespace
}  // namespace agentgpu::perf

int main(int argc, char** argv) {
  return agentgpu::perf::run_driver({argv, argv + argc},
                                    {"SESSIONS", "SOCKET", "PACE", "[PROGRAM]", "[LOAD]", "[CLIENTS]"},
                                    agentgpu::perf::run);
}
