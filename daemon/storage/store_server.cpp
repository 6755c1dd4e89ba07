#include "daemon/storage/store_server.hpp"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "daemon/log.hpp"
#include "journal/disk.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::daemon {
namespace {

constexpr Poller::Token kInboxToken = 0;
// Limits one commit's `Store::work` plus the size of its replies. Further frames are first in the next.
constexpr int64_t kTurnBytes = int64_t{4} * shm::kFrameBytesMax;

shm::Descriptor new_eventfd() {
  return shm::Descriptor(shm::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd"));
}

size_t whole_bytes(std::string_view frame) {
  return sizeof(shm::FrameHead) + shm::body_of<shm::FrameHead>(frame).bytes;
}

}  // namespace

StoreServer::StoreServer(store::Store& store, std::span<const uint64_t> client_ids,
                         std::function<void()> wake_journal, std::function<int64_t()> date_ns)
    : date_ns_(std::move(date_ns)),
      inbox_fd_(new_eventfd()),
      failure_fd_(new_eventfd()),
      store_(store),
      housekeeping_(store, std::move(wake_journal)) {
  store::FrameHandler::end_stored(store,
                                  [&](uint64_t id) { return std::ranges::count(client_ids, id) == 0; });
  poller_.watch(inbox_fd_.get(), kInboxToken);
  thread_ = std::thread([this] { serve(); });
}

StoreServer::~StoreServer() { stop(); }

void StoreServer::stop() {
  if (!thread_.joinable()) return;
  post([this] { is_stopping_ = true; });
  thread_.join();
  connections_.clear();
}

void StoreServer::finish(const std::function<void()>& check_engine) {
  stop();
  throw_if_failed();
  while (store_.is_durable() && !housekeeping_.purge_now(date_ms())) {
    check_engine();
    store_.commit();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  store_.commit();
}

void StoreServer::throw_if_failed() {
  const std::scoped_lock lock(inbox_mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

uint32_t StoreServer::connections_of(const std::string& space) {
  const std::scoped_lock lock(inbox_mutex_);
  return connection_counts_[space];
}

void StoreServer::adopt(shm::Descriptor socket, store::Writer writer) {
  post([&] {
    ++connection_counts_[writer.space];
    new_connections_.push_back({std::move(socket), std::move(writer)});
  });
}

void StoreServer::dismiss(uint64_t client_id) {
  post([&] { dismissed_.push_back(client_id); });
}

void StoreServer::end_writers(uint64_t client_id) {
  post([&] { ended_.push_back(client_id); });
}

void StoreServer::post(const std::function<void()>& change) {
  const std::scoped_lock lock(inbox_mutex_);
  change();
  ::eventfd_write(inbox_fd_.get(), 1);
}

std::unique_lock<std::mutex> StoreServer::lock_store() {
  const std::scoped_lock turn(turn_mutex_);
  return std::unique_lock(store_mutex_);
}

int StoreServer::hold(const std::function<void()>& look) {
  const auto lock = lock_store();
  throw_if_failed();
  if (store_.is_held()) throw std::length_error("another backup is under way");
  store_.hold();
  try {
    look();
  } catch (...) {
    store_.release();
    throw;
  }
  return store_.file();
}

void StoreServer::release() {
  const auto lock = lock_store();
  store_.release();
}

void StoreServer::serve() {
  ::pthread_setname_np(::pthread_self(), "store");
  while (take_turn()) {
  }
}

bool StoreServer::take_turn() {
  const std::vector<Token> ready = poller_.wait(queue_.empty() ? static_cast<int>(sleep_ms_) : 0);
  const auto lock = lock_store();
  try {
    for (const Token token : ready) {
      if (token == kInboxToken) {
        eventfd_t ignored = 0;
        ::eventfd_read(inbox_fd_.get(), &ignored);
      } else if (Connection& connection = connections_.at(token); connection.reply.empty()) {
        receive(token, connection);
      } else {
        send(token);
      }
    }
    // After the frames, so that a dismissal that came before one of them is seen.
    if (!read_inbox()) return false;
    const std::vector<Token> served = carry_out_queued();
    store_.commit();
    for (const Token token : served) send(token);
    sleep_ms_ = housekeeping_.advance(date_ms());
    store_.commit();
    return true;
  } catch (...) {
    const std::scoped_lock inbox(inbox_mutex_);
    failure_ = std::current_exception();
    ::eventfd_write(failure_fd_.get(), 1);
    return false;
  }
}

// Returns whether to go on.
bool StoreServer::read_inbox() {
  std::unique_lock lock(inbox_mutex_);
  if (is_stopping_) return false;
  std::vector<NewConnection> connections = std::exchange(new_connections_, {});
  const std::vector<uint64_t> dismissed = std::exchange(dismissed_, {});
  const std::vector<uint64_t> ended = std::exchange(ended_, {});
  lock.unlock();

  for (NewConnection& added : connections) admit(std::move(added));
  for (auto next = connections_.begin(); !dismissed.empty() && next != connections_.end();) {
    const auto& [token, connection] = *next++;
    if (std::ranges::count(dismissed, connection.writer.client_id) > 0) hang_up(token);
  }
  if (!ended.empty())
    store::FrameHandler::end_stored(store_, [&](uint64_t id) { return std::ranges::count(ended, id) > 0; });
  return true;
}

void StoreServer::admit(NewConnection added) {
  auto& [socket, writer] = added;
  // It replaces the writer's last connection, or two handlers would own the same pieces.
  const auto writer_of = [](const auto& entry) -> const store::Writer& { return entry.second.writer; };
  if (const auto last = std::ranges::find(connections_, writer, writer_of); last != connections_.end())
    hang_up(last->first);
  poller_.watch(socket.get(), ++last_token_);
  connections_.emplace(last_token_,
                       Connection{std::move(socket), writer, store::FrameHandler(store_, writer)});
}

void StoreServer::receive(Token token, Connection& connection) {
  std::array<char, 1 << 16> buffer;
  std::string& frame = connection.frame;
  do {
    const ssize_t got = ::recv(connection.socket.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN) return;
    if (got <= 0) return close(token);
    frame.append(buffer.data(), got);
    const size_t whole = whole_bytes(frame);
    if (whole > sizeof(shm::FrameHead) + shm::kFrameBytesMax || frame.size() > whole) return close(token);
  } while (frame.size() < whole_bytes(frame));
  queue_.push_back(token);
}

std::vector<StoreServer::Token> StoreServer::carry_out_queued() {
  std::vector<Token> served;
  for (int64_t until = store_.work() + kTurnBytes; !queue_.empty() && store_.work() < until;
       queue_.pop_front()) {
    const auto found = connections_.find(queue_.front());
    if (found == connections_.end()) continue;
    auto& [token, connection] = *found;
    try {
      connection.reply = connection.handler.carry_out(std::exchange(connection.frame, {}), date_ms());
    } catch (const store::BadFrame& error) {
      log(Level::kWarning,
          fmt::format("dropped a client of the store in {}: {}", connection.writer.space, error.what()));
      close(token);
      continue;
    }
    until -= std::ssize(connection.reply);
    served.push_back(token);
  }
  return served;
}

// A client that doesn't read keeps only its own reply waiting.
void StoreServer::send(Token token) {
  Connection& connection = connections_.at(token);
  const bool has_waited = connection.is_blocked;
  const std::string_view rest = std::string_view(connection.reply).substr(connection.sent);
  const ssize_t sent = ::send(connection.socket.get(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) return close(token);
  connection.sent += std::max<ssize_t>(sent, 0);
  connection.is_blocked = connection.sent < connection.reply.size();
  if (!connection.is_blocked) {
    connection.reply = std::string();
    connection.sent = 0;
  }
  if (connection.is_blocked == has_waited) return;
  using enum Poller::Until;
  poller_.change(connection.socket.get(), token, connection.is_blocked ? kWritable : kReadable);
}

void StoreServer::close(Token token) {
  connections_.at(token).handler.end();
  hang_up(token);
}

void StoreServer::hang_up(Token token) {
  auto node = connections_.extract(token);
  Connection& connection = node.mapped();
  // The socket loop may still have a descriptor of it.
  poller_.forget(connection.socket.get());
  ::shutdown(connection.socket.get(), SHUT_RDWR);
  const std::scoped_lock lock(inbox_mutex_);
  --connection_counts_[connection.writer.space];
}

}  // namespace agentgpu::daemon
