// Publish and subscribe by key, as shm/relay_protocol.hpp describes. It runs in the socket loop, and waits
// for no client.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "daemon/poller.hpp"
#include "shm/descriptor.hpp"
#include "shm/relay_protocol.hpp"

namespace agentgpu::daemon {

class Relay {
 public:
  struct Member {
    std::string space;
    uint32_t parts = 1;  // Its namespace gets one part in this many of each limit.
    bool is_announcer = false;
  };

  // Readable while `advance` has something to do.
  [[nodiscard]] int fd() const { return poller_.fd(); }
  void advance();

  [[nodiscard]] size_t connections_of(const std::string& space) const;
  // Takes over a connection that has had its reply to kRelay.
  void adopt(shm::Descriptor socket, const Member& member);

 private:
  using Token = Poller::Token;
  struct Space {
    std::set<Token> announcers;
    std::set<Token> watchers;
    std::map<std::string, std::set<Token>, std::less<>> watchers_of;
    size_t watches = 0;
  };
  struct Connection {
    shm::Descriptor socket;
    Member member;
    std::set<std::string, std::less<>> keys = {};
    std::string received = {};
    std::string unsent = {};
    bool is_blocked = false;  // Its socket had no room.
    bool has_said_goodbye = false;
  };

  bool receive(Token token);
  bool take(Token token, shm::Notice notice, std::string_view key, std::string_view data);
  void watch(Token token, std::string_view key);
  void unwatch(Token token, const std::string& key);
  void tell(const std::set<Token>& tokens, shm::Notice notice, std::string_view key = {},
            std::string_view data = {});
  void flush_all();
  bool flush(Token token);
  void close(Token token);

  Poller poller_;
  std::map<std::string, Space> spaces_;
  std::map<Token, Connection> connections_;
  std::set<std::pair<bool, Token>> due_;  // To be flushed, by whether they are watchers: those come last.
  Token last_token_ = 0;
};

}  // namespace agentgpu::daemon
