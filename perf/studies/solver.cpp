// Times the solver of `agentgpuctl plan` on the primary load and on ten times its events, against std::sort.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <random>
#include <stdexcept>

#include "ctl/plan/bounds.hpp"
#include "ctl/plan/corpus.hpp"
#include "ctl/plan/options.hpp"

namespace agentgpu::perf {
namespace {

namespace plan = ctl::plan;

constexpr int kTrials = 11;

enum Part : uint8_t { kStdSort, kSolve, kSortAndSolve, kGenerateAndSolve, kParts };
constexpr std::array<const char*, kParts> kPartNames{"`std::sort`", "solve", "sort and solve",
                                                     "generate and solve"};

class Subject {
 public:
  Subject(uint32_t sessions, int64_t duration_ns) : sessions_(sessions), duration_ns_(duration_ns) {
    std::ranges::shuffle(shuffled_.events, std::mt19937_64(1));
  }

  void run_trial() {
    plan::Load load = shuffled_;
    time(kStdSort, [&] { std::ranges::sort(load.events, {}, &plan::Event::time_ns); });
    time(kSolve, [&] { solve(load); });
    load = shuffled_;
    time(kSortAndSolve, [&] {
      plan::sort_by_time(load.events);
      solve(load);
    });
    time(kGenerateAndSolve, [&] { solve(generate()); });
  }

  [[nodiscard]] size_t events() const { return shuffled_.events.size(); }
  [[nodiscard]] double median_ms(int part) const { return times_ms_.at(part).at(kTrials / 2); }

 private:
  [[nodiscard]] plan::Load generate() const { return corpus_.generate(sessions_, duration_ns_, 1); }

  void solve(const plan::Load& load) {
    const uint64_t exact = plan::solve(load, plan::Setting().min_batch, plan::Setting().deadline_ns).exact;
    if (exact_ != 0 && exact != exact_) throw std::logic_error("the same events gave another P*");
    exact_ = exact;
  }

  void time(Part part, const auto& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;
    std::vector<double>& sorted = times_ms_.at(part);
    sorted.insert(std::ranges::lower_bound(sorted, elapsed.count()), elapsed.count());
  }

  uint32_t sessions_;
  int64_t duration_ns_;
  plan::Corpus corpus_ = plan::Corpus::primary();
  plan::Load shuffled_ = generate();
  uint64_t exact_ = 0;
  std::array<std::vector<double>, kParts> times_ms_;
};

void run() {
  std::array subjects{Subject(plan::kPrimarySessions, plan::kDurationNs),
                      Subject(plan::kPrimarySessions, 10 * plan::kDurationNs),
                      Subject(10 * plan::kPrimarySessions, plan::kDurationNs)};
  for (int trial = 0; trial < kTrials; ++trial) {
    for (Subject& subject : subjects) subject.run_trial();
  }

  const auto& [primary, longer, denser] = subjects;
  fmt::print("| | {} events | to `std::sort` | {} in 600 s | {} in 60 s |\n| --- | --: | --: | --: | --: |\n",
             fmt::group_digits(primary.events()), fmt::group_digits(longer.events()),
             fmt::group_digits(denser.events()));
  for (int part = 0; part < kParts; ++part) {
    const double ms = primary.median_ms(part);
    fmt::print("| {} | {:.1f} ms | {:.2f} | {:.1f} times | {:.1f} times |\n", kPartNames.at(part), ms,
               ms / primary.median_ms(kStdSort), longer.median_ms(part) / ms, denser.median_ms(part) / ms);
  }
}

}  // namespace
}  // namespace agentgpu::perf

int main() try { agentgpu::perf::run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "perf_solver: %s\n", error.what());
  return 1;
}
