// The engine's thread. It launches the teams for each busy spell, sleeps in between, and wakes the
// clients that sleep on their sockets. Everything public is for the socket loop's thread.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "core/runtime.hpp"
#include "daemon/monitoring/latency_sampler.hpp"
#include "daemon/monitoring/status_writer.hpp"

namespace agentgpu::daemon {

class Runner final : private device::RoundObserver {
 public:
  Runner(core::Runtime& runtime, Board& board, std::optional<int> cpu);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner() override;

  // A client has work for a parked engine.
  void ring();

  struct Newcomer {
    core::Space space;
    uint64_t id;
    bool is_returning;
    std::span<shm::Segment> segments;  // They and the socket must last until `detach`.
    int socket;
    uint32_t pid;
    uint32_t uid;
  };

  // As the runtime's. These pause the engine for as long as they take.
  core::Space space(const std::string& name);
  program::Loaded load(core::Space space, const program::Program& program, std::string_view text);
  void unload(const program::Version& version);
  void free_unused();
  void set_draining(bool is_draining);
  shm::Descriptor recount();  // A copy of the status page, with every shard as it is now.
  std::optional<uint32_t> attach(const Newcomer& client);
  void detach(uint32_t port);
  void while_paused(const std::function<void(core::Runtime&)>& change);

  // `furnish` gets each namespace that `space` makes, before any client does. It may load programs.
  void on_new_space(std::function<void(core::Space)> furnish) { furnish_ = std::move(furnish); }

  // Only this thread changes namespaces and programs, so it may look at them without a pause.
  [[nodiscard]] const std::vector<core::Namespace>& spaces() const { return runtime_.spaces(); }
  [[nodiscard]] const core::Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const Board& board() const { return board_; }

  // Ends the thread and lets go of every segment. No decision is made after it returns.
  void stop();

  // Becomes readable when the engine or the journal has failed; `throw_if_failed` then says how.
  [[nodiscard]] int failure_fd() const { return failure_fd_.get(); }
  void throw_if_failed();

 private:
  struct Client {
    std::span<shm::Segment> segments;
    int socket;
    uint32_t port;
    uint32_t woken_from;  // The last value of `Segment::sleeps` that got its byte.
    std::vector<Sampler> samplers;
    std::optional<uint32_t> tended_tails = {};  // Their sum, when it was last tended.
  };

  void serve();
  bool wait_for_work(std::unique_lock<std::mutex>& lock);
  void watch(int64_t now_ns, bool may_have_decided) override;
  void tend_clients();
  static void wake_if_asleep(Client& client);
  void update_board(int64_t now_ns);
  void show_rings(int64_t now_ns);

  core::Runtime& runtime_;
  device::Engine& engine_;
  Board& board_;
  shm::Descriptor failure_fd_;
  std::function<void(core::Space)> furnish_;

  // The engine's thread has these, except during a pause.
  std::vector<Client> clients_;
  std::vector<Client*> addressed_;  // Only `tend_clients` uses it.
  int64_t next_due_ns_ = 0;         // A journal may have brought timers.
  int64_t board_updated_ns_ = 0;
  int64_t rings_shown_ns_ = 0;
  device::YieldPolicy courtesy_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_rung_ = false;
  bool is_running_ = false;
  bool is_pausing_ = false;
  bool owes_round_ = false;  // Set after each pause, so that a string of pauses can't starve the clients.
  bool is_stopping_ = false;
  std::exception_ptr failure_;

  std::thread thread_;
};

}  // namespace agentgpu::daemon
