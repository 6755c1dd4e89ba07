#include "ctl/bench/bench.hpp"

#include <fmt/format.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "client/admin.hpp"
#include "client/query.hpp"
#include "ctl/bench/workload.hpp"

namespace agentgpu::ctl {
namespace {

constexpr double kSecondsMin = 0.001;
constexpr double kSecondsMax = 3600;  // Well within the sessions' timeouts.
constexpr double kRateShare = 0.8;    // Of the time; the round trip gets the rest.

struct Figures {
  bench::Rate rate;
  bench::RoundTrip round_trip;
};

// Holds back the signals that end a program until the sessions are closed. A second one ends it at once.
class DeferredSignals {
 public:
  DeferredSignals() {
    struct sigaction action {};
    action.sa_handler = [](int signal) { bench::stop_signal = signal; };
    action.sa_flags = SA_RESETHAND | SA_RESTART;
    for (size_t i = 0; i < kSignals.size(); ++i) {
      sigaction(kSignals[i], nullptr, &earlier_[i]);
      if (earlier_[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &action, nullptr);
    }
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &earlier_[i], nullptr);
    if (const int signal = bench::stop_signal.exchange(0); signal != 0) std::raise(signal);
  }

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP};
  std::array<struct sigaction, kSignals.size()> earlier_{};
};

// The parser checks the range too, but lets NaN through.
void check_seconds(const BenchOptions& options) {
  if (const bool in_range = options.seconds >= kSecondsMin && options.seconds <= kSecondsMax; !in_range) {
    throw Error(AGENTGPU_ERROR_INVALID,
                fmt::format("--seconds must be from {} to {}", kSecondsMin, kSecondsMax));
  }
}

// Another run of the benchmark goes on opening sessions, so the last to finish unloads the program.
void unload_if_unused(const std::string& socket) {
  client::QueryResults others(socket);
  others.start({.program = others.find_name(bench::kProgram), .limit = 1});
  if (others.next() == nullptr) client::unload(socket, bench::kProgram);
}

Figures measure(const BenchOptions& options) {
  bench::load_program(options.socket);
  Client client(options.socket);
  bench::Workload workload(client, options.sessions);
  const auto clean_up = [&] {
    workload.close();
    unload_if_unused(options.socket);
  };

  const DeferredSignals deferred;
  Figures figures;
  try {
    workload.open();
    figures.rate = workload.measure_rate(options.seconds * kRateShare);
    figures.round_trip = workload.measure_round_trip(options.seconds * (1 - kRateShare));
  } catch (const Error&) {
    throw;  // The connection has failed, so nothing can be closed.
  } catch (const std::exception&) {
    clean_up();
    throw;
  }
  clean_up();
  return figures;
}

}  // namespace

int run_bench(const BenchOptions& options) {
  check_seconds(options);
  const auto [rate, round_trip] = measure(options);
  const uint64_t events = rate.events + round_trip.events;
  if (options.json) {
    const nlohmann::ordered_json object{
        {"sessions", options.sessions},
        {"events", events},
        {"events_per_second", rate.events_per_second()},
        {"lives", rate.lives},
        {"round_trip_ns", {{"p50", round_trip.p50_ns}, {"p99", round_trip.p99_ns}}}};
    fmt::print("{}\n", object.dump());
  } else {
    fmt::print("sessions           {}\n", options.sessions);
    fmt::print("events             {}\n", events);
    fmt::print("events_per_second  {}\n", rate.events_per_second());
    fmt::print("lives              {}\n", rate.lives);
    fmt::print("round_trip_ns      p50 {}, p99 {}\n", round_trip.p50_ns, round_trip.p99_ns);
  }
  return 0;
}

}  // namespace agentgpu::ctl
