// Times the mechanisms. That happens in a worker process, since a GPU's fault breaks the whole
// context, and a hang can only be killed. The next worker starts the same setting anew, without the culprit.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <utility>

#include "ctl/harness/process.hpp"
#include "perf/mechanisms/mechanism.hpp"
#include "perf/mechanisms/results.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::mechanisms {

struct Study {
  std::vector<Entry> entries;
  uint32_t trials = 5;
  bool is_small = false;  // Only the goal's setting and one more.
  // For one step, such as a trial. It outlasts the CUDA engine's own, whose error says more.
  std::chrono::seconds patience{15};
};

class Worker {
 public:
  Worker(const Study& study, Results& results) : study_(study), results_(results) {}

  void run() {
    for (; results_.setting < kSettings.size(); ++results_.setting) {
      if (!study_.is_small || results_.setting == kGoalSetting || results_.setting == kSmallSetting)
        run_setting(kSettings[results_.setting]);
    }
  }

 private:
  static constexpr int64_t kTrialNs = 10'000'000;

  void run_setting(Setting setting) {
    const Task shared(setting, Predicate::kAllSessions);
    const Task own(setting, Predicate::kOwnSession);
    const auto task_of = [&](size_t i) -> const Task& {
      return study_.entries[i].predicate == Predicate::kAllSessions ? shared : own;
    };
    std::vector<std::unique_ptr<Mechanism>> mechanisms(study_.entries.size());
    for_each_active(0, [&](size_t i, Row& row) {
      row = {};
      mechanisms[i] = study_.entries[i].make(task_of(i));
    });
    for (uint32_t trial = 0; trial < study_.trials; ++trial) {
      for_each_active(trial, [&](size_t i, Row& row) { run_trial(*mechanisms[i], task_of(i), row); });
    }
    for_each_active(0, [&](size_t i, Row&) { mechanisms[i] = nullptr; });
  }

  template <typename Step>
  void for_each_active(size_t first, Step step) {
    const size_t count = study_.entries.size();
    for (size_t n = 0; n < count; ++n) {
      results_.entry = static_cast<uint32_t>((first + n) % count);
      Record& record = results_.records.at(results_.entry);
      if (!record.is_active()) continue;
      shm::store(results_.steps, results_.steps + 1, std::memory_order_relaxed);  // It publishes nothing.
      try {
        step(results_.entry, record.rows[results_.setting]);
      } catch (const Skip& skip) {
        record.drop(Record::Status::kSkipped, skip.what());
      } catch (const std::exception& error) {
        record.drop(Record::Status::kFailed, error.what());
        _exit(EXIT_FAILURE);  // Destructors could wait for a kernel that never ends.
      }
    }
  }

  static void run_trial(Mechanism& mechanism, const Task& task, Row& row) {
    const auto run_and_verify = [&] {
      mechanism.reset();
      const int64_t start_ns = shm::monotonic_ns();
      mechanism.run();
      const int64_t elapsed_ns = shm::monotonic_ns() - start_ns;
      task.verify(mechanism.result());
      return elapsed_ns;
    };
    mechanism.begin_trial();
    run_and_verify();  // To warm up.
    std::vector<int64_t> runs_ns;
    for (const int64_t end_ns = shm::monotonic_ns() + kTrialNs;
         runs_ns.empty() || shm::monotonic_ns() < end_ns;) {
      runs_ns.push_back(run_and_verify());
    }
    mechanism.end_trial();
    row.runs += static_cast<uint32_t>(runs_ns.size());
    row.launches = mechanism.launches();
    row.medians_ns.at(row.trials++) = median(std::move(runs_ns));
  }

  const Study& study_;
  Results& results_;
};

// Returns how the worker ended.
inline std::string run_worker(const Study& study, Results& results,
                              const ctl::harness::HeldSignals& signals) {
  ctl::harness::Child worker([&]() noexcept {
    Worker(study, results).run();
    return EXIT_SUCCESS;
  });
  using Clock = std::chrono::steady_clock;
  Clock::time_point stepped = Clock::now();
  for (uint32_t steps = 0; !worker.has_ended(); signals.sleep(std::chrono::milliseconds(200))) {
    const uint32_t before = std::exchange(steps, shm::load(results.steps, std::memory_order_relaxed));
    if (steps != before) stepped = Clock::now();
    if (Clock::now() - stepped > study.patience) return fmt::format("hung for {} s", study.patience.count());
  }
  return worker.ending();
}

// This process must not have used CUDA, which doesn't survive a fork. Throws on a held signal.
inline void supervise(const Study& study, Results& results, const ctl::harness::HeldSignals& signals) {
  // Each worker but the last drops one mechanism.
  for (size_t workers = 0; workers <= study.entries.size(); ++workers) {
    const std::string ending = run_worker(study, results, signals);
    if (results.setting == kSettings.size()) return;
    results.records.at(results.entry).drop(Record::Status::kFailed, "its process " + ending);
  }
}

}  // namespace agentgpu::mechanisms
