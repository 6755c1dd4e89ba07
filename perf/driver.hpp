// What the drivers share: their side of the talk with compare.py.
//
// A driver sets up and prints one line of JSON. Then it answers each line "rate SECONDS" or
// "round_trip SECONDS" with another, and uses no processor in between, so that several can take turns.
#pragma once

#include <fmt/format.h>

#include <charconv>
#include <cstdio>
#include <exception>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ctl/bench_figures.hpp"
#include "shm/limits.hpp"

namespace agentgpu::perf {

using Arguments = std::span<char* const>;

inline uint32_t parse_number(std::string_view text, uint32_t min, uint32_t max) {
  uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{} || end != text.end() || number < min || number > max) {
    throw std::runtime_error(fmt::format("expected a number from {} to {}, not '{}'", min, max, text));
  }
  return number;
}

inline uint32_t parse_sessions(std::string_view text) { return parse_number(text, 1, limits::kSessions); }

inline void report(std::string_view members) { std::cout << '{' << members << "}\n" << std::flush; }

template <typename Subject>
void take_turns(Subject& subject) {
  std::string command;
  for (double seconds = 0; std::cin >> command >> seconds;) {
    if (command == "rate") {
      const bench::Rate rate = subject.measure_rate(seconds);
      report(fmt::format(R"("events":{},"events_per_second":{})", rate.events, rate.events_per_second()));
    } else if (command == "round_trip") {
      const bench::RoundTrip trip = subject.measure_round_trip(seconds);
      report(fmt::format(R"("events":{},"p50":{},"p99":{})", trip.events, trip.p50_ns, trip.p99_ns));
    } else {
      throw std::runtime_error(fmt::format("unknown command '{}'", command));
    }
  }
}

// The whole of a driver's `main`. `usage` names its arguments.
inline int run_driver(Arguments command_line, std::initializer_list<std::string_view> usage,
                      void (*run)(Arguments)) {
  if (command_line.size() != 1 + usage.size()) {
    std::cerr << "usage: " << command_line[0];
    for (const std::string_view argument : usage) std::cerr << ' ' << argument;
    std::cerr << "\nperf/compare.py runs this program.\n";
    return 2;
  }
  try {
    run(command_line.subspan(1));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << command_line[0] << ": " << error.what() << '\n';
    return 1;
  }
}

}  // namespace agentgpu::perf
