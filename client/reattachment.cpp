// What a client does when its daemon has gone, and when it finds itself in a forked child.
#include <sys/mman.h>

#include <algorithm>

#include "client/attachment.hpp"
#include "client/error.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::client {
namespace {

const char* text_of(shm::Closure closure) {
  switch (closure) {
    case shm::Closure::kNone: return "the daemon has gone";
    case shm::Closure::kBadInputTail:
      return "the daemon dropped this client: its input ring's tail is corrupt";
    case shm::Closure::kBadDecisionHead:
      return "the daemon dropped this client: its decision ring's head is corrupt";
    case shm::Closure::kBadDoorbell: return "the daemon dropped this client: it wrote rubbish on its socket";
    case shm::Closure::kDaemonStopped: return "the daemon has stopped";
  }
  return "this client's shared memory is corrupt";
}

uint32_t name_count_of(const shm::Catalog& catalog) {
  // As in `Channel::name_text`.
  return shm::load(catalog.name_count, std::memory_order_acquire);
}

}  // namespace

Attachment::Attachment(const std::string& socket, std::optional<ReconnectTimeout> timeout)
    : Attachment(socket, timeout, attach(socket)) {}

Attachment::Attachment(const std::string& socket, std::optional<ReconnectTimeout> timeout, Grant grant)
    : client_id_(timeout ? grant.client_id : 0),
      rings_(std::move(grant.rings)),
      catalog_(std::move(grant.catalog)),
      channel_(rings_.segments(), *catalog_),
      connection_(std::move(grant.connection)),
      lock_(std::move(grant.lock)),
      socket_(lasting_path(socket)),
      timeout_(timeout) {}

uint64_t Attachment::id() const {
  if (forks_ == forks) return client_id_;
  throw Error(AGENTGPU_ERROR_INVALID,
              "a forked child must poll its client before it gives it a store handle");
}

// Returns 0 if the channel may be used: a daemon serves it, or may yet come back to it.
int Attachment::restore_service(Attempt attempt) {
  if (forks_ != forks) return guarded([&] { attach_in_child(); });
  const int error = guarded([&] {
    if (!closure_ && !reconnector_) notice_loss();
    if (reconnector_) reconnect(attempt);
    if (closure_) throw Error(*closure_);
  });
  const int waker_error = guarded([&] { update_waker(); });
  return waker_error != 0 ? waker_error : error;
}

void Attachment::reconnect(Attempt attempt) try {
  if (std::optional<Grant> grant = (*reconnector_.*attempt)()) reattach(std::move(*grant));
} catch (const Error& error) {
  if (error.code() == AGENTGPU_ERROR_NO_DAEMON) throw;
  close({error.code(), std::string("this client cannot attach again: ") + error.what()});
}

// What goes wrong here, the next submit or poll reports.
void Attachment::reconnect_if_lost() {
  if (!is_served() || connection_.has_hung_up()) restore_service(&Reconnector::try_now);
}

// The socket stays open: a daemon that is still stopping would take a hang-up as this client's departure.
void Attachment::notice_loss() {
  is_disconnected_ = true;
  const shm::Closure closure = channel_.closure();
  if (survives_restarts() && (closure == shm::Closure::kNone || closure == shm::Closure::kDaemonStopped)) {
    const NoFork scope;
    reconnector_.emplace(socket_, client_id_, timeout_->ns(channel_.is_in_cluster()));
  } else {
    close({AGENTGPU_ERROR_CLOSED, text_of(closure)});
  }
}

void Attachment::reattach(Grant grant) {
  const NoFork scope;
  if (grant.client_id != client_id_) throw Error(AGENTGPU_ERROR_CLOSED, "the daemon gave it another id");
  adopt_catalog(grant);
  if (!channel_.move_to(grant.rings.segments(), *catalog_)) {
    throw Error(AGENTGPU_ERROR_CLOSED,
                "the daemon's journal does not fit what it has seen; the state folder may be an older copy");
  }
  rings_ = std::move(grant.rings);
  connection_ = std::move(grant.connection);
  reconnector_.reset();
  is_disconnected_ = false;
  if (channel_.must_ring_for_inputs()) ring();
}

void Attachment::attach_in_child() {
  Grant grant = attach(socket_);
  const NoFork scope;
  try {
    adopt_catalog(grant);
  } catch (const Error& error) {
    throw Error(error.code(),
                std::string("a forked child cannot use this client: ") + error.what() + "; connect again");
  }
  channel_ = Channel(grant.rings.segments(), *catalog_);
  rings_ = std::move(grant.rings);
  connection_ = std::move(grant.connection);
  lock_ = std::move(grant.lock);
  client_id_ = timeout_ ? grant.client_id : 0;
  waker_.reset();
  reconnector_.reset();
  closure_.reset();
  is_disconnected_ = false;
  forks_ = forks;
}

// The new one takes the old one's addresses in one step, so that every pointer into it stays good.
void Attachment::adopt_catalog(const Grant& grant) {
  const uint32_t new_count = name_count_of(*grant.catalog);
  for (uint32_t name = 1, count = name_count_of(*catalog_); name < count; ++name) {
    if (names_given_[name] && (name >= new_count || catalog_->names[name] != grant.catalog->names[name])) {
      throw Error(AGENTGPU_ERROR_CLOSED,
                  std::string("the names that it knows mean something else to this daemon, such as '") +
                      catalog_->names[name].data() + "'");
    }
  }
  if (::mmap(const_cast<shm::Catalog*>(catalog_.get()), sizeof(shm::Catalog), PROT_READ,
             MAP_FIXED | MAP_SHARED, grant.catalog_file.fd(), 0) == MAP_FAILED) {
    throw Error(AGENTGPU_ERROR_SYSTEM, "cannot map the names: " + std::generic_category().message(errno));
  }
}

// Dropping the lock file tells the next daemon not to keep the client's sessions and work for it.
void Attachment::close(const Error& cause) {
  const NoFork scope;
  closure_ = cause;
  reconnector_.reset();
  lock_ = {};
}

// While reconnecting, the waker fires for a reply or the next retry. Otherwise it fires now, so that a
// sleeping event loop polls and arms again.
void Attachment::update_waker() {
  if (!waker_) return;
  waker_->follow(reconnector_ ? reconnector_->fd() : connection_.fd());
  waker_->wake_at(reconnector_ ? reconnector_->due_ns() : 0);
}

}  // namespace agentgpu::client
