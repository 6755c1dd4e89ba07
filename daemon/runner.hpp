// The engine's thread. It launches the team for each busy spell, sleeps in between, and wakes the
// clients that sleep on their sockets. Everything public is for the socket loop's thread.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "daemon/board.hpp"
#include "device/engine.hpp"
#include "program/library.hpp"

namespace agentgpu::daemon {

class Runner final : private device::Watcher {
 public:
  Runner(device::Engine& engine, Board& board, std::optional<int> cpu);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner() override;

  // A client has work for a parked engine.
  void ring();

  // These pause the engine for as long as they take. The segment and socket must last until `detach`.
  uint32_t attach(shm::Segment& segment, int socket, uint32_t pid);
  void detach(uint32_t port);
  void install(const program::Library& library);

  // Ends the thread and detaches every client. No decision is made after it returns.
  void stop();

  // Becomes readable when the engine has failed; `throw_if_failed` then says how.
  [[nodiscard]] int failure_fd() const { return failure_fd_.get(); }
  void throw_if_failed();

 private:
  struct Client {
    shm::Segment* segment;
    int socket;
    uint32_t port;
    uint32_t woken_from;  // The last value of `Segment::sleeps` that got its byte.
  };

  void while_paused(const std::function<void()>& change);
  void serve();
  bool wait_for_work(std::unique_lock<std::mutex>& lock);
  void watch(int64_t now_ns, bool may_have_decided) override;
  void wake_sleepers();
  void update_board(int64_t now_ns);

  device::Engine& engine_;
  Board& board_;
  shm::Descriptor failure_fd_;

  // The engine's thread has these, except during a pause.
  std::vector<Client> clients_;
  int64_t next_due_ns_ = device::kNever;
  int64_t board_updated_ns_ = 0;
  int64_t yielded_ns_ = 0;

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
