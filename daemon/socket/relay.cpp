#include "daemon/socket/relay.hpp"

#include <sys/socket.h>

#include <array>

#include "shm/limits.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::daemon {

using shm::Notice;

size_t Relay::connections_of(const std::string& space) const {
  const auto found = spaces_.find(space);
  return found == spaces_.end() ? 0 : found->second.announcers.size() + found->second.watchers.size();
}

void Relay::adopt(shm::Descriptor socket, const Member& member) {
  const Token token = ++last_token_;
  poller_.watch(socket.get(), token);
  connections_.emplace(token, Connection{std::move(socket), member});
  Space& space = spaces_[member.space];
  (member.is_announcer ? space.announcers : space.watchers).insert(token);
  if (!member.is_announcer) return;
  const std::set<Token> newcomer{token};
  for (const auto& [key, watchers] : space.watchers_of) tell(newcomer, Notice::kWatch, key);
  tell(newcomer, Notice::kListed);
  flush_all();
}

void Relay::advance() {
  for (const Token token : poller_.wait(0)) {
    if (const Connection& connection = connections_.at(token); connection.is_blocked)
      due_.emplace(!connection.member.is_announcer, token);
    if (!receive(token)) close(token);
  }
  flush_all();
}

// Like `take` and `flush`, returns whether to keep the connection.
bool Relay::receive(Token token) {
  Connection& connection = connections_.at(token);
  std::array<char, 1 << 16> buffer;
  const ssize_t got = ::recv(connection.socket.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (got <= 0) return got < 0 && errno == EAGAIN;
  std::string_view rest = connection.received.append(buffer.data(), got);
  for (;;) {
    const auto head = shm::body_of<shm::NoticeHead>(rest);
    const size_t data_at = sizeof head + head.key_bytes;
    if (rest.size() < data_at + head.data_bytes) break;
    const std::string_view key = rest.substr(sizeof head, head.key_bytes);
    if (!take(token, head.notice, key, rest.substr(data_at, head.data_bytes))) return false;
    rest.remove_prefix(data_at + head.data_bytes);
  }
  connection.received = std::string(rest);
  return true;
}

bool Relay::take(Token token, Notice notice, std::string_view key, std::string_view data) {
  Connection& connection = connections_.at(token);
  const Space& space = spaces_.at(connection.member.space);
  const bool is_announcer = connection.member.is_announcer;
  if (key.size() > limits::kKeyBytes || key.empty() != (notice == Notice::kGoodbye)) return false;
  if (notice == Notice::kChanged || notice == Notice::kDelta) {
    if (const auto found = space.watchers_of.find(key); found != space.watchers_of.end())
      tell(found->second, notice, key, data);
  } else if (notice == Notice::kWatch && !is_announcer) {
    watch(token, key);
  } else if (notice == Notice::kUnwatch) {
    if (connection.keys.erase(std::string(key)) > 0) unwatch(token, std::string(key));
  } else if (notice == Notice::kGoodbye) {
    connection.has_said_goodbye = true;
  } else {
    return false;
  }
  return true;
}

void Relay::watch(Token token, std::string_view key) {
  Connection& connection = connections_.at(token);
  Space& space = spaces_.at(connection.member.space);
  if (!connection.keys.contains(key)) {
    if (space.watches >= limits::kRelayWatches / connection.member.parts)
      return tell({token}, Notice::kFull, key);
    connection.keys.emplace(key);
    space.watchers_of[std::string(key)].insert(token);
    ++space.watches;
  }
  tell(space.announcers, Notice::kWatch, key);
  tell({token}, Notice::kWatch, key);
}

void Relay::unwatch(Token token, const std::string& key) {
  Space& space = spaces_.at(connections_.at(token).member.space);
  const auto found = space.watchers_of.find(key);
  found->second.erase(token);
  --space.watches;
  if (!found->second.empty()) return;
  space.watchers_of.erase(found);
  tell(space.announcers, Notice::kUnwatch, key);
}

void Relay::tell(const std::set<Token>& tokens, Notice notice, std::string_view key, std::string_view data) {
  const shm::NoticeHead head{notice, static_cast<uint8_t>(key.size()), static_cast<uint16_t>(data.size())};
  for (const Token token : tokens) {
    Connection& connection = connections_.at(token);
    const size_t behind = connection.unsent.size();
    if (notice == Notice::kDelta && behind > limits::kRelayDeltaBytes) continue;
    // `flush` hangs up on one that is past the limit.
    if (behind <= limits::kRelayBacklogBytes / connection.member.parts)
      connection.unsent.append(shm::as_body(head)).append(key).append(data);
    due_.emplace(!connection.member.is_announcer, token);
  }
}

void Relay::flush_all() {
  while (!due_.empty()) {
    const Token token = due_.extract(due_.begin()).value().second;
    if (connections_.contains(token) && !flush(token)) close(token);
  }
}

bool Relay::flush(Token token) {
  Connection& connection = connections_.at(token);
  std::string& unsent = connection.unsent;
  if (unsent.size() > limits::kRelayBacklogBytes / connection.member.parts) return false;
  const ssize_t sent =
      ::send(connection.socket.get(), unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) {
    unsent.clear();  // What it said before it hung up is still to be read.
  } else if (sent > 0) {
    unsent.erase(0, sent);
  }
  if (connection.is_blocked == !unsent.empty()) return true;

  connection.is_blocked = !unsent.empty();
  using enum Poller::Until;
  poller_.change(connection.socket.get(), token, connection.is_blocked ? kWritable : kReadable);
  if (!connection.is_blocked) {
    unsent.shrink_to_fit();
    // Until now it could not know of the latest watchers.
    if (connection.member.is_announcer) tell(spaces_.at(connection.member.space).watchers, Notice::kChanged);
  }
  return true;
}

void Relay::close(Token token) {
  const Connection& connection = connections_.at(token);
  Space& space = spaces_.at(connection.member.space);
  space.announcers.erase(token);
  space.watchers.erase(token);
  for (const std::string& key : connection.keys) unwatch(token, key);
  if (connection.member.is_announcer && (!connection.has_said_goodbye || connection.is_blocked))
    tell(space.watchers, Notice::kChanged);
  poller_.forget(connection.socket.get());
  connections_.erase(token);
}

}  // namespace agentgpu::daemon
