// What the drivers share: their side of the protocol with bench.py.
//
// A driver sets up and prints one line of JSON. Then it answers each line "COMMAND NUMBER" with another,
// and uses no processor in between, so that the trials of several drivers can be interleaved.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <exception>
#include <fstream>
#include <functional>
#include <iostream>
#include <iterator>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ctl/bench/figures.hpp"
#include "shm/limits.hpp"

namespace agentgpu::perf {

using Arguments = std::span<char* const>;

// Each gives the members of its answer. The number is in seconds, unless the command sets something.
using Commands = std::map<std::string, std::function<std::string(double number)>>;

template <typename Number>
Number parse_number(std::string_view text, Number min, Number max) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{} || end != text.end() || number < min || number > max) {
    throw std::runtime_error(fmt::format("expected a number from {} to {}, not '{}'", min, max, text));
  }
  return number;
}

inline uint32_t parse_sessions(std::string_view text) { return parse_number(text, 1U, limits::kSessions); }

inline bench::Pace parse_pace(std::string_view text) {
  if (text == "memory") return bench::kMemoryPace;
  if (text == "disk") return bench::kDiskPace;
  throw std::runtime_error(fmt::format("expected 'memory' or 'disk', not '{}'", text));
}

inline std::string read_file(const char* path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error(fmt::format("cannot read {}", path));
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void report(std::string_view members) { std::cout << '{' << members << "}\n" << std::flush; }

inline std::string members_of(const bench::Rate& rate) {
  return fmt::format(R"("events":{},"elapsed_ns":{},"waited_ns":{},"lives":{})", rate.events, rate.elapsed_ns,
                     rate.waited_ns, rate.lives);
}

inline std::string members_of(const bench::RoundTrip& trip) {
  return fmt::format(R"("events":{},"p50":{},"p99":{},"p999":{})", trip.events, trip.p50_ns, trip.p99_ns,
                     trip.p999_ns);
}

template <typename Subject>
Commands closed_loops_of(Subject& subject) {
  return {{"rate", [&](double seconds) { return members_of(subject.measure_rate(seconds)); }},
          {"round_trip", [&](double seconds) { return members_of(subject.measure_round_trip(seconds)); }}};
}

// `offer` sets the events a second of `open_loop`, and `seed` picks their times.
template <typename Subject>
Commands measurements_of(Subject& subject) {
  struct Offer {
    double per_second = 1;
    uint64_t seed = bench::kSeed;
  };
  const auto offer = std::make_shared<Offer>();
  Commands commands = closed_loops_of(subject);
  commands["offer"] = [offer](double per_second) {
    offer->per_second = per_second;
    return "";
  };
  commands["seed"] = [offer](double seed) {
    offer->seed = static_cast<uint64_t>(seed);
    return "";
  };
  commands["open_loop"] = [&subject, offer](double seconds) {
    return members_of(
        subject.measure_arrivals(bench::poisson_arrivals(offer->per_second, seconds, offer->seed)));
  };
  return commands;
}

// Returns at the end of the input.
inline void serve_commands(const Commands& commands) {
  std::string name;
  for (double number = 0; std::cin >> name >> number;) {
    const auto command = commands.find(name);
    if (command == commands.end()) throw std::runtime_error(fmt::format("unknown command '{}'", name));
    report(command->second(number));
  }
}

// The whole of a driver's `main`. `usage` names its arguments, the optional ones in brackets.
inline int run_driver(Arguments command_line, std::initializer_list<std::string_view> usage,
                      void (*run)(Arguments)) {
  const auto required = std::ranges::count_if(usage, [](std::string_view word) { return word[0] != '['; });
  if (std::ssize(command_line) <= required || command_line.size() > 1 + usage.size()) {
    std::cerr << "usage: " << command_line[0];
    for (const std::string_view argument : usage) std::cerr << ' ' << argument;
    std::cerr << "\nperf/bench.py runs this program.\n";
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
