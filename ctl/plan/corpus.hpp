// Recorded sessions, and the loads that can be made of them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ctl/plan/load.hpp"

namespace agentgpu::ctl::plan {

class Corpus {
 public:
  struct Call {
    int64_t time_ns;  // Not negative.
    uint32_t route;
  };
  using Recording = std::vector<Call>;  // By time; never empty.

  Corpus(std::vector<Recording> recordings, std::vector<std::string> routes);

  // Its generated loads are Poisson events, with the rate and the route shares of the study's.
  static Corpus primary();

  [[nodiscard]] Load as_recorded() const;

  // The study's load: sessions arrive as a Poisson process, so that `sessions` run at once on average, and
  // each follows a recording drawn uniformly. One seed gives the same events on every platform.
  [[nodiscard]] Load generate(uint32_t sessions, int64_t duration_ns, uint64_t seed) const;
  // Throws what `generate` would throw at its start.
  void check_size(uint32_t sessions, int64_t duration_ns) const;

  // Only then can it generate.
  [[nodiscard]] bool has_length() const { return length_ns_ > 0; }
  [[nodiscard]] double mean_length_ns() const { return length_ns_ / static_cast<double>(recordings_.size()); }
  // On average, in a generated load.
  [[nodiscard]] double events_per_ns(double sessions) const {
    return sessions * static_cast<double>(calls_) / length_ns_;
  }

  [[nodiscard]] size_t recordings() const { return recordings_.size(); }
  [[nodiscard]] uint64_t calls() const { return calls_; }
  [[nodiscard]] const std::vector<uint64_t>& calls_by_route() const { return calls_by_route_; }

 private:
  std::vector<Recording> recordings_;
  std::vector<std::string> routes_;
  std::vector<uint64_t> calls_by_route_;
  uint64_t calls_ = 0;
  double length_ns_ = 0;  // Of all recordings together.
};

// Stable, so that a session's calls keep their order.
void sort_by_time(std::vector<Event>& events);

}  // namespace agentgpu::ctl::plan
