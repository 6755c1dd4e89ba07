// The engine's thread. It runs the engine while there is work, sleeps in between, and wakes the clients that
// sleep on their sockets. Only the socket loop's thread calls its public functions, except for `ring`.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "core/runtime.hpp"
#include "daemon/engine/doorbells.hpp"
#include "daemon/monitoring/latency_sampler.hpp"
#include "daemon/monitoring/status_writer.hpp"

namespace agentgpu::daemon {

class EngineThread final : private device::RoundObserver {
 public:
  EngineThread(core::Runtime& runtime, StatusWriter& status_writer, std::optional<int> cpu);
  EngineThread(const EngineThread&) = delete;
  EngineThread& operator=(const EngineThread&) = delete;
  ~EngineThread() override;

  // There is work for a parked engine, and no client will ring for it.
  void ring();

  struct NewClient {
    core::Space space;
    uint64_t id;
    bool is_returning;
    std::span<shm::Segment> segments;  // They and the socket must last until `detach`.
    int socket;
    uint32_t pid;
    uint32_t uid;
  };

  // These wrap the runtime's functions, and pause the engine for as long as they take.
  core::Space space(const std::string& name);
  program::Loaded load(core::Space space, const program::Program& program, std::string_view text);
  void unload(const program::Version& version);
  void free_unused();
  void set_draining(bool is_draining);
  void count_orphans();       // The status page shows them a moment later.
  shm::Descriptor recount();  // A copy of the status page, with every shard as it is now.
  std::optional<uint32_t> attach(const NewClient& client);
  void detach(uint32_t port);
  void while_paused(const std::function<void(core::Runtime&)>& change);
  // Of all changes so far: a pause begins only after a run that followed the last one.
  void await_commit() {
    while_paused([](const core::Runtime&) {});
  }

  // `callback` gets each namespace that `space` makes, before any client does. It may load programs.
  void on_new_space(std::function<void(core::Space)> callback) { on_new_space_ = std::move(callback); }

  // Only the socket loop changes namespaces and programs, so it may read them without a pause.
  [[nodiscard]] const std::vector<core::Namespace>& spaces() const { return runtime_.spaces(); }
  [[nodiscard]] const core::Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const StatusWriter& status_writer() const { return status_writer_; }

  // Any thread may copy a catalog with this lock. `loads` counts their changes, before any decision can need
  // one.
  [[nodiscard]] std::unique_lock<std::mutex> lock_catalogs() { return std::unique_lock(catalogs_mutex_); }
  [[nodiscard]] uint64_t loads() const { return loads_; }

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
    std::vector<LatencySampler> samplers;
    std::optional<uint32_t> notified_tails = {};  // The sum of its decision tails when it was last notified.
  };

  void serve();
  bool wait_for_work(std::unique_lock<std::mutex>& lock);
  void watch(int64_t now_ns, bool may_have_decided) override;
  bool doze() override;
  bool announce_doze();
  void answer_doorbells();
  void notify_clients();
  static void wake_if_asleep(Client& client);
  void update_status(int64_t now_ns);
  void show_rings(int64_t now_ns);

  core::Runtime& runtime_;
  device::Engine& engine_;
  StatusWriter& status_writer_;
  shm::Descriptor failure_fd_;
  std::function<void(core::Space)> on_new_space_;
  std::mutex catalogs_mutex_;
  std::atomic<uint64_t> loads_ = 0;

  // The engine's thread has these, except during a pause.
  Doorbells doorbells_;
  std::vector<Client> clients_;
  std::vector<Client*> with_news_;  // Only `notify_clients` uses it.
  int64_t next_due_ns_ = 0;         // A journal may have brought timers.
  int64_t status_updated_ns_ = 0;
  int64_t rings_shown_ns_ = 0;
  int64_t alert_until_ns_ = 0;  // It doesn't doze before this.
  uint32_t dozes_ = 0;
  device::YieldPolicy yield_policy_;

  std::mutex mutex_;
  std::condition_variable stopped_running_;
  bool is_rung_ = false;
  bool is_running_ = false;
  bool is_pausing_ = false;
  bool owes_round_ = false;  // Set after each pause, so that a string of pauses can't starve the clients.
  bool is_stopping_ = false;
  std::exception_ptr failure_;

  std::thread thread_;
};

}  // namespace agentgpu::daemon
