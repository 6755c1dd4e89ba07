// The payload store's thread. It reads frames from all its connections, carries them out, commits them
// together, and replies. It waits for no client, and neither the engine nor the socket loop waits for it.
#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "daemon/poller.hpp"
#include "shm/descriptor.hpp"
#include "store/frame_handler.hpp"
#include "store/housekeeping.hpp"

namespace agentgpu::daemon {

// Everything public is for the socket loop's thread.
class StoreServer {
 public:
  // The clients are those that may return. `wake_journal` is called on the store's thread, as is `date_ns`.
  StoreServer(store::Store& store, std::span<const uint64_t> client_ids, std::function<void()> wake_journal,
              std::function<int64_t()> date_ns);
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  ~StoreServer();

  [[nodiscard]] uint32_t connections_of(const std::string& space);
  // Takes over a connection that has had its reply to kStore.
  void adopt(shm::Descriptor socket, store::Writer writer);
  // Closes a client's connections before any read that is asked for from now on. So whoever takes over its
  // sessions reads all that it will ever have written.
  void dismiss(uint64_t client_id);
  // After that, once it can't come back: forgets which of its writes have been done.
  void end_writers(uint64_t client_id);

  // Calls `look` while no commit is made. Returns the store's file, which stays as it was then until
  // `release`.
  int hold(const std::function<void()>& look);
  void release();

  // Ends the connections and the thread. Their writers may go on with the next daemon.
  void stop();
  // Stops, and finishes a purge that is owed. That needs the engine, whose failure `check_engine` throws.
  void finish(const std::function<void()>& check_engine);

  // Becomes readable when the store has failed; `throw_if_failed` then says how.
  [[nodiscard]] int failure_fd() const { return failure_fd_.get(); }
  void throw_if_failed();

 private:
  struct NewConnection {
    shm::Descriptor socket;
    store::Writer writer;
  };
  struct Connection {
    shm::Descriptor socket;
    store::Writer writer;
    store::FrameHandler handler;
    std::string frame = {};
    std::string reply = {};
    size_t sent = 0;
    bool is_blocked = false;  // Its socket had no room for the whole reply.
  };
  using Token = Poller::Token;

  [[nodiscard]] int64_t date_ms() const { return date_ns_() / 1'000'000; }
  void post(const std::function<void()>& change);
  void serve();
  bool take_turn();
  std::unique_lock<std::mutex> lock_store();
  bool read_inbox();
  void admit(NewConnection added);
  void receive(Token token, Connection& connection);
  std::vector<Token> carry_out_queued();
  void send(Token token);
  void close(Token token);
  void hang_up(Token token);

  std::function<int64_t()> date_ns_;
  Poller poller_;
  shm::Descriptor inbox_fd_;
  shm::Descriptor failure_fd_;

  std::mutex inbox_mutex_;
  std::vector<NewConnection> new_connections_;
  std::vector<uint64_t> dismissed_;
  std::vector<uint64_t> ended_;
  std::map<std::string, uint32_t> connection_counts_;
  bool is_stopping_ = false;
  std::exception_ptr failure_;

  // The store's thread holds `store_mutex_` except while it sleeps. Take `turn_mutex_` first, so that nobody
  // starves.
  std::mutex store_mutex_;
  std::mutex turn_mutex_;
  store::Store& store_;
  store::Housekeeping housekeeping_;
  int64_t sleep_ms_ = 0;
  std::map<Token, Connection> connections_;
  std::deque<Token> queue_;  // Of those with a whole frame.
  Token last_token_ = 0;

  std::thread thread_;
};

}  // namespace agentgpu::daemon
