// The socket loop: it takes requests, and attaches and detaches clients.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "daemon/poller.hpp"
#include "daemon/socket/requests.hpp"

namespace agentgpu::daemon {

class Server {
 public:
  // A cluster's leader has no `listener`: its connections come through `adopt`.
  Server(shm::Descriptor listener, EngineThread& engine_thread, StoreServer& store, Users users,
         Storage storage);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  // Stops the engine's thread, and tells the clients.
  ~Server();

  // Has the loop call `on_readable` for as long as `fd` is readable. What that throws ends `serve`.
  void watch(int fd, std::function<void()> on_readable);

  // These two are for what `watch` calls. The socket is non-blocking.
  void adopt(shm::Descriptor socket, const Caller& caller);
  // For a client that will never return.
  void dismiss(const core::Runtime::Away& client);

  // Returns once `stop_fd` is readable. Throws if the engine, the journal or the store fails.
  void serve(int stop_fd);

 private:
  using Token = Poller::Token;
  enum : Token { kListener = 1, kStop, kFailure, kStoreFailure, kFirstPeer };

  struct Peer {
    enum class Stage { kAsking, kLoading, kRequesting, kCopying, kMapping, kJoining, kAttached, kLeaving };

    Token token = 0;
    Stage stage = Stage::kAsking;
    shm::Descriptor socket;
    Caller caller;
    std::string received;
    shm::MessageKind request{};
    int64_t deadline_ns = 0;  // To finish asking, copying, mapping or leaving.

    core::Space space = 0;
    uint64_t client_id = 0;
    bool has_own_id = false;  // It is new, or has shown that the id is its own.
    shm::Descriptor memfd;
    shm::PerShard<shm::Segment> segments;
    uint32_t port = 0;

    [[nodiscard]] bool is_watched() const {
      return stage != Stage::kLoading && stage != Stage::kRequesting && stage != Stage::kLeaving;
    }
    [[nodiscard]] bool has_port() const { return stage >= Stage::kAttached; }
  };

  void accept();
  void receive(Peer& peer);
  template <typename Reply>
  void or_refuse(Peer& peer, Reply reply);
  template <typename Work>
  void pace(Peer& peer, Work work);
  void answer(Peer& peer);
  void advance_load(Peer& peer);
  void send_reply(Peer& peer, const Reply& reply);
  void offer_memory(Peer& peer);
  void attach(Peer& peer);
  void refuse(Peer& peer, shm::Refusal refusal, std::string_view cause);
  void hang_up(Peer& peer);
  bool finish_inputs(Peer& peer);
  void remove(Peer& peer);
  int advance_waiting();
  int detach_ended();
  int free_unused();

  shm::Descriptor listener_;
  Poller poller_;
  EngineThread& engine_thread_;
  StoreServer& store_;

  Users users_;
  Storage storage_;
  Relay relay_;
  Requests requests_{engine_thread_, store_, relay_, users_, storage_};

  std::map<Token, std::function<void()>> watched_;
  std::map<Token, Peer> peers_;
  std::set<Token> timed_;  // The peers that are not simply attached.
  // One program at a time compiles on another thread, so that other requests are answered meanwhile.
  std::future<program::Program> compiled_;
  Token compiling_for_ = 0;
  std::map<std::pair<std::string, uint32_t>, int64_t> paced_until_ns_;  // By namespace and uid.
  Token next_token_ = kFirstPeer;
  uint32_t last_offset_ = 0;  // See `shm::MemoryBody`.
  int64_t next_lock_check_ns_ = 0;
  int64_t next_reaping_ns_ = 0;
};

}  // namespace agentgpu::daemon
