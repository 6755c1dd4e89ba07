#include "daemon/socket/server.hpp"

#include <fmt/core.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "daemon/log.hpp"
#include "program/compile.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::daemon {
namespace {

using shm::MessageKind;
using shm::Refusal;

// For a request to arrive whole, and for a departed client's inputs to be stepped once they are due.
constexpr int64_t kRequestTimeoutNs = 5'000'000'000;

// For a backup. Until it is over, the store's log grows, and nothing is purged.
constexpr int64_t kBackupTimeoutNs = 3'600'000'000'000;

// How often the locks of the clients that are away are checked.
constexpr int kLockCheckMs = 100;

// An attach or a load pauses the engine for everyone. So after each, a user outside the daemon's own
// namespace must wait this many times as long as it took.
constexpr int64_t kGuestPace = 10;

// How soon a program's version is freed after its last session.
constexpr int kReapingMs = 1000;

void send(int socket, MessageKind kind, std::string_view body = {}, std::span<const int> descriptors = {}) {
  // If the client has gone, the loop hears of that next.
  shm::send_message(socket, {.kind = kind}, body, descriptors);
}

// A load's body is the file's name, a zero byte and the text.
std::string_view file_of(std::string_view body) { return body.substr(0, body.find('\0')); }
std::string_view text_of(std::string_view body) { return body.substr(file_of(body).size() + 1); }

}  // namespace

Server::Server(shm::Descriptor listener, EngineThread& engine_thread, StoreServer& store, Users users,
               Storage storage)
    : listener_(std::move(listener)),
      engine_thread_(engine_thread),
      store_(store),
      users_(std::move(users)),
      storage_(storage) {
  watch(relay_.fd(), [this] { relay_.advance(); });
}

Server::~Server() {
  engine_thread_.stop();
  for (auto& [token, peer] : peers_) {
    // Pairs with the acquire in `Channel::closure`, for which any of its segments will do.
    if (peer.has_port())
      shm::store(peer.segments[0].closure, static_cast<uint32_t>(shm::Closure::kDaemonStopped),
                 std::memory_order_release);
    ::shutdown(peer.socket.get(), SHUT_RDWR);
  }
}

void Server::watch(int fd, std::function<void()> on_readable) {
  poller_.watch(fd, next_token_);
  watched_[next_token_++] = std::move(on_readable);
}

void Server::serve(int stop_fd) {
  if (listener_.get() >= 0) poller_.watch(listener_.get(), kListener);
  poller_.watch(stop_fd, kStop);
  poller_.watch(engine_thread_.failure_fd(), kFailure);
  poller_.watch(store_.failure_fd(), kStoreFailure);
  for (;;) {
    unsigned sleep_ms = advance_waiting();  // So that -1 is the longest.
    sleep_ms = std::min<unsigned>(sleep_ms, detach_ended());
    sleep_ms = std::min<unsigned>(sleep_ms, free_unused());
    for (const Token token : poller_.wait(static_cast<int>(sleep_ms))) {
      if (token == kStop) return;
      if (token == kFailure) engine_thread_.throw_if_failed();
      if (token == kStoreFailure) store_.throw_if_failed();
      if (token == kListener) accept();
      if (const auto found = watched_.find(token); found != watched_.end()) found->second();
      if (const auto found = peers_.find(token); found != peers_.end()) receive(found->second);
    }
  }
}

void Server::accept() {
  const int socket = ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (socket < 0) {
    // Out of descriptors, the listener stays readable; don't spin on it.
    if (errno == EMFILE || errno == ENFILE) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return;
  }
  shm::Descriptor owned(socket);
  if (const std::optional<Caller> caller = users_.identify(socket)) adopt(std::move(owned), *caller);
}

void Server::adopt(shm::Descriptor socket, const Caller& caller) {
  Peer& peer = peers_[next_token_];
  peer.token = next_token_++;
  peer.socket = std::move(socket);
  peer.caller = caller;
  peer.deadline_ns = shm::monotonic_ns() + kRequestTimeoutNs;
  timed_.insert(peer.token);
  poller_.watch(peer.socket.get(), peer.token);

  const auto is_same_user = [&](Token token) { return peers_.at(token).caller.uid == caller.uid; };
  if (timed_.size() > limits::kClients / Users::kGuestParts &&
      std::ranges::count_if(timed_, is_same_user) > limits::kClients / users_.parts_of(caller.space)) {
    refuse(peer, Refusal::kFull, "too many connections are being set up");
  }
}

void Server::receive(Peer& peer) {
  if (peer.stage == Peer::Stage::kAttached) return hang_up(peer);
  std::array<char, 1 << 16> buffer;
  const ssize_t got = ::recv(peer.socket.get(), buffer.data(), buffer.size(), 0);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (got <= 0) return hang_up(peer);
  peer.received.append(buffer.data(), got);
  or_refuse(peer, [&] { answer(peer); });
}

template <typename Reply>
void Server::or_refuse(Peer& peer, Reply reply) {
  try {
    reply();
  } catch (const journal::DiskError&) {
    throw;
  } catch (const store::Damage&) {
    throw;
  } catch (const Refused& refused) {
    refuse(peer, refused.refusal, refused.what());
  } catch (const program::Error& error) {
    refuse(peer, Refusal::kInvalid, error.what());
  } catch (const program::LibraryFull& error) {
    refuse(peer, Refusal::kFull, error.what());
  } catch (const std::length_error& error) {
    refuse(peer, Refusal::kFull, error.what());
  } catch (const std::exception& error) {
    log(Level::kWarning, fmt::format("refused a request: {}", error.what()));
    refuse(peer, Refusal::kSystem, error.what());
  }
}

// Does the work, unless its user has to wait. A program that has been compiled never does.
template <typename Work>
void Server::pace(Peer& peer, Work work) {
  const int64_t start_ns = shm::monotonic_ns();
  int64_t& until_ns = paced_until_ns_[{peer.caller.space, peer.caller.uid}];
  if (start_ns < until_ns && compiling_for_ != peer.token) return;
  const bool is_guest = users_.parts_of(peer.caller.space) > 1;
  or_refuse(peer, work);  // It may remove the peer.
  if (is_guest) until_ns = std::max(until_ns, start_ns) + (shm::monotonic_ns() - start_ns) * kGuestPace;
}

// Acts on a request, if all of it has come.
void Server::answer(Peer& peer) {
  shm::MessageHeader header;
  std::memcpy(static_cast<void*>(&header), peer.received.data(),
              std::min(peer.received.size(), sizeof header));
  check_magic(header);
  if (peer.received.size() < sizeof header) return;
  check_header(header);
  if (peer.received.size() < sizeof header + header.body_bytes) return;
  if (peer.received.size() > sizeof header + header.body_bytes) {
    throw Refused(Refusal::kInvalid, "bytes follow the request");
  }

  peer.received.erase(0, sizeof header);
  peer.request = header.kind;
  if (peer.stage == Peer::Stage::kAsking &&
      (header.kind == MessageKind::kLoad || header.kind == MessageKind::kLoadIfAbsent)) {
    if (peer.received.find('\0') > shm::kFileNameBytesMax)
      throw Refused(Refusal::kInvalid, "a load starts with a file name");
    poller_.forget(peer.socket.get());
    peer.stage = Peer::Stage::kLoading;
  } else if (peer.stage == Peer::Stage::kAsking && header.kind == MessageKind::kAttach) {
    offer_memory(peer);
  } else if (peer.stage == Peer::Stage::kAsking) {
    poller_.forget(peer.socket.get());
    peer.stage = Peer::Stage::kRequesting;
  } else if (peer.stage == Peer::Stage::kMapping && header.kind == MessageKind::kMapped) {
    peer.stage = Peer::Stage::kJoining;
  } else {
    throw Refused(Refusal::kInvalid, fmt::format("unexpected request {}", static_cast<int>(header.kind)));
  }
}

void Server::advance_load(Peer& peer) {
  if (!compiled_.valid()) {
    compiled_ = std::async(std::launch::async,
                           [body = peer.received] { return program::compile(text_of(body), file_of(body)); });
    compiling_for_ = peer.token;
  } else if (compiling_for_ == peer.token &&
             compiled_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    send_reply(peer, requests_.load(compiled_.get(), text_of(peer.received),
                                    peer.request == MessageKind::kLoadIfAbsent, peer.caller));
  }
}

void Server::send_reply(Peer& peer, const Reply& reply) {
  std::vector<int> descriptors;
  if (reply.held_store >= 0) descriptors.push_back(reply.held_store);
  for (const shm::Descriptor& file : reply.files) descriptors.push_back(file.get());
  send(peer.socket.get(), reply.kind, reply.body, descriptors);
  if (reply.writer) store_.adopt(std::move(peer.socket), *reply.writer);
  if (reply.member) relay_.adopt(std::move(peer.socket), *reply.member);
  if (reply.held_store < 0) return remove(peer);

  peer.stage = Peer::Stage::kCopying;
  peer.deadline_ns = shm::monotonic_ns() + kBackupTimeoutNs;
  poller_.watch(peer.socket.get(), peer.token);
}

void Server::offer_memory(Peer& peer) {
  peer.client_id = shm::body_of<shm::AttachBody>(std::exchange(peer.received, {})).client_id;
  peer.space = engine_thread_.space(peer.caller.space);
  last_offset_ = (last_offset_ + shm::kApart) % shm::kPageBytes;
  const shm::MemoryBody body{engine_thread_.runtime().shards(), last_offset_};
  peer.memfd = shm::create_memfd("agentgpu-rings", body.offset + body.shards * sizeof(shm::Segment));
  peer.segments = {peer.memfd, body.shards, body.offset};
  peer.stage = Peer::Stage::kMapping;
  send(peer.socket.get(), MessageKind::kMemory, shm::as_body(body),
       std::array{peer.memfd.get(), engine_thread_.runtime().catalog_fd(peer.space)});
}

// Both sides have mapped the segments. Sealed now, their pages can be pinned and stay the same pages.
void Server::attach(Peer& peer) {
  shm::seal_writes(std::exchange(peer.memfd, {}));
  // So that no round faults on them.
  std::memset(static_cast<void*>(peer.segments.begin()), 0, peer.segments.bytes());

  const bool is_returning = peer.client_id != 0;
  StateFolder* const folder = storage_.folder;
  ClientLocks::Lock lock{peer.caller.new_client_id, {}};
  if (folder != nullptr && !is_returning) lock = folder->locks().create();
  if (!is_returning) peer.client_id = lock.client_id;
  peer.has_own_id = !is_returning && peer.client_id != 0;
  const std::optional<uint32_t> port =
      engine_thread_.attach({peer.space, peer.client_id, is_returning, peer.segments, peer.socket.get(),
                             peer.caller.pid, peer.caller.uid});
  if (!port) throw unknown_client();
  peer.port = *port;
  peer.stage = Peer::Stage::kAttached;
  poller_.change(peer.socket.get(), peer.token, Poller::Until::kHungUp);  // The engine's thread reads it.
  timed_.erase(peer.token);
  if (is_returning && folder != nullptr) folder->note_return(peer.client_id);
  peer.has_own_id = peer.client_id != 0;
  const int lock_fd = lock.file.get();
  send(peer.socket.get(), MessageKind::kAttached, shm::as_body(shm::AttachBody{peer.client_id}),
       {&lock_fd, lock_fd < 0 ? 0U : 1U});
}

void Server::refuse(Peer& peer, Refusal refusal, std::string_view cause) {
  shm::send_message(peer.socket.get(), {.kind = MessageKind::kRefused, .refusal = refusal}, cause);
  remove(peer);
}

void Server::hang_up(Peer& peer) {
  if (peer.stage != Peer::Stage::kAttached || finish_inputs(peer)) return remove(peer);
  poller_.forget(peer.socket.get());
  peer.stage = Peer::Stage::kLeaving;
  peer.deadline_ns = shm::monotonic_ns() + kRequestTimeoutNs;
  timed_.insert(peer.token);
}

// What a client submitted before it left still counts, so the daemon reads its decisions in its
// place, to make room. Returns true when nothing is left to step.
bool Server::finish_inputs(Peer& peer) {
  const auto read = [](const uint32_t& word) { return shm::load(word, std::memory_order_relaxed); };
  const auto is_done = [&](const shm::Segment& segment) {
    return read(segment.inputs.tail) == read(segment.inputs.head) || read(segment.closure) != 0;
  };
  if (std::ranges::all_of(peer.segments, is_done)) return true;
  for (shm::Segment& segment : peer.segments) {
    shm::store(segment.has_left, 1U, std::memory_order_relaxed);
    shm::store(segment.decisions.head, read(segment.decisions.tail), std::memory_order_relaxed);  // Unread.
  }
  engine_thread_.ring();
  return false;
}

void Server::remove(Peer& peer) {
  const Token token = peer.token;
  if (peer.stage == Peer::Stage::kCopying) {
    ::shutdown(peer.socket.get(), SHUT_RDWR);  // First, so that it can't take a changed file for its copy.
    store_.release();
  }
  if (peer.has_port() && peer.client_id != 0) {
    dismiss({peer.client_id, peer.port});
  } else if (peer.has_port()) {
    engine_thread_.detach(peer.port);
  }
  if (peer.has_own_id && storage_.folder != nullptr) storage_.folder->locks().remove(peer.client_id);
  if (peer.is_watched()) poller_.forget(peer.socket.get());
  timed_.erase(token);
  peers_.erase(token);
}

void Server::dismiss(const core::Runtime::Away& client) {
  store_.dismiss(client.id);
  engine_thread_.detach(client.port);
  // An evicted client lives, and the next leader would take it back unless this is in the journal.
  if (storage_.info.folder_device == shm::StoreInfo::kCluster) engine_thread_.await_commit();
  store_.end_writers(client.id);
}

int Server::detach_ended() {
  if (storage_.folder == nullptr || !storage_.folder->has_away()) return -1;
  if (const int64_t now_ns = shm::monotonic_ns(); now_ns >= next_lock_check_ns_) {
    next_lock_check_ns_ = now_ns + int64_t{kLockCheckMs} * 1'000'000;
    for (const core::Runtime::Away& client : storage_.folder->collect_ended()) dismiss(client);
  }
  return kLockCheckMs;
}

// A daemon whose versions are all current sleeps on, since only a request can change that.
int Server::free_unused() {
  using enum core::VersionCollector::Outlook;
  const int64_t now_ns = shm::monotonic_ns();
  if (now_ns < next_reaping_ns_) return static_cast<int>((next_reaping_ns_ - now_ns) / 1'000'000 + 1);
  const core::VersionCollector::Outlook outlook = engine_thread_.runtime().unused_outlook();
  if (outlook == kNow) engine_thread_.free_unused();
  next_reaping_ns_ = now_ns + int64_t{kReapingMs} * 1'000'000;
  return outlook == kNothing ? -1 : kReapingMs;
}

// Like the two functions above, returns how long the loop may sleep in ms, or -1 for no limit.
int Server::advance_waiting() {
  int sleep_ms = -1;
  const int64_t now_ns = shm::monotonic_ns();
  for (auto next = timed_.begin(); next != timed_.end();) {
    Peer& peer = peers_.at(*next++);
    const bool is_late = peer.deadline_ns <= now_ns;
    if (peer.stage == Peer::Stage::kLoading) {
      pace(peer, [&] { advance_load(peer); });
      sleep_ms = 1;
    } else if (peer.stage == Peer::Stage::kRequesting) {
      pace(peer, [&] { send_reply(peer, requests_.answer(peer.request, peer.received, peer.caller)); });
      sleep_ms = 1;
    } else if (peer.stage == Peer::Stage::kJoining) {
      pace(peer, [&] { attach(peer); });
      sleep_ms = 1;
    } else if (peer.stage == Peer::Stage::kLeaving) {
      if (is_late || finish_inputs(peer)) {
        remove(peer);
      } else {
        sleep_ms = 1;
      }
    } else if (is_late && peer.received.empty() && peer.stage != Peer::Stage::kCopying) {
      remove(peer);  // Its process may be stopped. A client tries again after a hang-up, but not a refusal.
    } else if (is_late) {
      refuse(peer, Refusal::kInvalid,
             fmt::format("no whole request within {} s", kRequestTimeoutNs / 1'000'000'000));
    } else if (sleep_ms < 0) {
      sleep_ms = 500;
    }
  }
  return sleep_ms;
}

}  // namespace agentgpu::daemon
