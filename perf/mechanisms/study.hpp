// Times the mechanisms in turns. That happens in a worker process, since a GPU's fault breaks the whole
// context, and a hang can only be killed. The next worker starts the same setting anew, without the culprit.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <utility>

#include "ctl/harness/process.hpp"
#include "perf/mechanisms/board.hpp"
#include "perf/mechanisms/mechanism.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::mechanisms {

struct Study {
  std::vector<Contender> contenders;
  uint32_t turns = 5;
  bool is_small = false;  // Only the goal's setting and one more.
  // For one step, such as a turn. It outlasts the CUDA engine's own, whose error says more.
  std::chrono::seconds patience{15};
};

class Worker {
 public:
  Worker(const Study& study, Board& board) : study_(study), board_(board) {}

  void run() {
    for (; board_.setting < kSettings.size(); ++board_.setting) {
      if (!study_.is_small || board_.setting == kGoalSetting || board_.setting == kSmallSetting)
        run_setting(kSettings[board_.setting]);
    }
  }

 private:
  static constexpr int64_t kTurnNs = 10'000'000;

  void run_setting(Setting setting) {
    const Task shared(setting, Predicate::kAllSessions);
    const Task own(setting, Predicate::kOwnSession);
    const auto task_of = [&](size_t i) -> const Task& {
      return study_.contenders[i].predicate == Predicate::kAllSessions ? shared : own;
    };
    std::vector<std::unique_ptr<Mechanism>> mechanisms(study_.contenders.size());
    for_each_in_play(0, [&](size_t i, Row& row) {
      row = {};
      mechanisms[i] = study_.contenders[i].make(task_of(i));
    });
    for (uint32_t turn = 0; turn < study_.turns; ++turn) {
      for_each_in_play(turn, [&](size_t i, Row& row) { take_turn(*mechanisms[i], task_of(i), row); });
    }
    for_each_in_play(0, [&](size_t i, Row&) { mechanisms[i] = nullptr; });
  }

  template <typename Step>
  void for_each_in_play(size_t first, Step step) {
    const size_t count = study_.contenders.size();
    for (size_t n = 0; n < count; ++n) {
      board_.contender = static_cast<uint32_t>((first + n) % count);
      Record& record = board_.records.at(board_.contender);
      if (!record.is_in_play()) continue;
      shm::store(board_.steps, board_.steps + 1, std::memory_order_relaxed);  // It publishes nothing.
      try {
        step(board_.contender, record.rows[board_.setting]);
      } catch (const Skip& skip) {
        record.drop(Record::Status::kSkipped, skip.what());
      } catch (const std::exception& error) {
        record.drop(Record::Status::kFailed, error.what());
        _exit(EXIT_FAILURE);  // Destructors could wait for a kernel that never ends.
      }
    }
  }

  static void take_turn(Mechanism& mechanism, const Task& task, Row& row) {
    const auto run_and_verify = [&] {
      mechanism.reset();
      const int64_t start_ns = shm::monotonic_ns();
      mechanism.run();
      const int64_t elapsed_ns = shm::monotonic_ns() - start_ns;
      task.verify(mechanism.result());
      return elapsed_ns;
    };
    mechanism.begin_turn();
    run_and_verify();  // To warm up.
    std::vector<int64_t> runs_ns;
    for (const int64_t end_ns = shm::monotonic_ns() + kTurnNs;
         runs_ns.empty() || shm::monotonic_ns() < end_ns;) {
      runs_ns.push_back(run_and_verify());
    }
    mechanism.end_turn();
    row.runs += static_cast<uint32_t>(runs_ns.size());
    row.launches = mechanism.launches();
    row.medians_ns.at(row.turns++) = median(std::move(runs_ns));
  }

  const Study& study_;
  Board& board_;
};

// Returns how the worker ended.
inline std::string run_worker(const Study& study, Board& board, const ctl::harness::HeldSignals& signals) {
  ctl::harness::Child worker([&]() noexcept {
    Worker(study, board).run();
    return EXIT_SUCCESS;
  });
  using Clock = std::chrono::steady_clock;
  Clock::time_point stepped = Clock::now();
  for (uint32_t steps = 0; !worker.has_ended(); signals.sleep(std::chrono::milliseconds(200))) {
    const uint32_t before = std::exchange(steps, shm::load(board.steps, std::memory_order_relaxed));
    if (steps != before) stepped = Clock::now();
    if (Clock::now() - stepped > study.patience) return fmt::format("hung for {} s", study.patience.count());
  }
  return worker.ending();
}

// This process must not have used CUDA, which doesn't survive a fork. Throws on a held signal.
inline void supervise(const Study& study, Board& board, const ctl::harness::HeldSignals& signals) {
  // Each worker but the last takes one contender out of play.
  for (size_t workers = 0; workers <= study.contenders.size(); ++workers) {
    const std::string ending = run_worker(study, board, signals);
    if (board.setting == kSettings.size()) return;
    board.records.at(board.contender).drop(Record::Status::kFailed, "its process " + ending);
  }
}

}  // namespace agentgpu::mechanisms
