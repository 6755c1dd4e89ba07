#include "daemon/cluster/gateway.hpp"

#include <fmt/core.h>
#include <sys/socket.h>

#include "cluster/overview.hpp"
#include "cluster/peers/file_mirror.hpp"
#include "daemon/cluster/client_rings.hpp"
#include "daemon/log.hpp"
#include "daemon/socket/requests.hpp"

namespace agentgpu::daemon {
namespace {

using cluster::Broken;
using cluster::FrameKind;
using shm::MessageKind;
using shm::Refusal;

// A request waits out a takeover, and is refused before its client stops waiting.
constexpr int64_t kLeaderWaitNs = 8'000'000'000;
constexpr int64_t kOverviewWaitNs = 3'000'000'000;
constexpr int64_t kRetryNs = 10'000'000;
constexpr uint32_t kConnectionsMax =
    2 * limits::kClients + limits::kStoreConnections + limits::kRelayConnections;

// Throws if it is a refusal.
Message reply_in(const cluster::Frame& frame) {
  if (frame.head.kind != FrameKind::kReply) reject(frame);
  Message reply = Message::unpack(frame.body);
  if (reply.header.refusal == Refusal::kNoLeader) throw Broken(reply.body);
  if (reply.header.kind == MessageKind::kRefused) throw Refused(reply.header.refusal, reply.body);
  return reply;
}

shm::Descriptor file_with(std::string_view contents) {
  shm::Unpacker rest(contents);
  const auto bytes = rest.take<uint64_t>();
  if (rest.is_short() || bytes > cluster::kPeerFrameBytesMax)
    throw Broken("it sent a file that is too large");
  shm::Descriptor file = shm::create_memfd("agentgpu-reply", bytes);
  const std::shared_ptr<void> memory = shm::map_file(file, bytes, shm::Access::kReadWrite);
  cluster::apply_pages(contents.substr(sizeof bytes), {static_cast<char*>(memory.get()), bytes});
  return file;
}

// It needs no leader, so it can say why there is none.
Message overview_for(const Caller& caller, const cluster::Url& url) {
  if (!caller.is_operator)
    throw Refused(Refusal::kInvalid, "only root and the daemon's user may see the cluster's machines");
  cluster::Connection connection(url, {.silence_ns = kOverviewWaitNs});
  const std::string packed = cluster::pack(cluster::read_overview(connection));
  Message reply{{.kind = MessageKind::kDone},
                std::string(shm::as_body(static_cast<uint32_t>(packed.size())))};
  const shm::Descriptor& file = reply.files.emplace_back(shm::create_memfd("agentgpu-reply", packed.size()));
  const std::shared_ptr<void> memory = shm::map_file(file, packed.size(), shm::Access::kReadWrite);
  packed.copy(static_cast<char*>(memory.get()), packed.size());
  return reply;
}

}  // namespace

void Gateway::accept(int listener) {
  shm::Descriptor socket(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  // Out of descriptors, the listener stays readable; don't spin on it.
  if (socket.get() < 0) return std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const std::optional<Caller> caller = context_.options.users.identify(socket.get());
  if (!caller) return;
  const auto shared = std::make_shared<shm::Descriptor>(std::move(socket));
  const auto work = [this, shared, caller] {
    serve(shared->get(), *caller);
    count_connection(*caller, -1);
  };
  if (count_connection(*caller, 1) && threads_.start(work)) return;
  count_connection(*caller, -1);
  Message::refusal(Refusal::kFull, "you have too many connections to this machine's daemon")
      .send(shared->get());
}

// Returns whether its user may have so many.
bool Gateway::count_connection(const Caller& caller, int change) {
  const std::scoped_lock lock(counts_mutex_);
  return std::cmp_less_equal(connections_[caller.uid] += change,
                             kConnectionsMax / context_.options.users.parts_of(caller.space));
}

void Gateway::serve(int socket, const Caller& caller) try {
  const Message request = receive_request(socket, threads_.stop().fd());
  if (request.header.kind == MessageKind::kOverview) {
    overview_for(caller, context_.url).send(socket);
    return;
  }
  cluster::Hello hello{.pid = caller.pid, .uid = caller.uid, .is_operator = caller.is_operator ? 1U : 0U};
  caller.space.copy(hello.space.data(), hello.space.size() - 1);
  std::string cause;
  for (const int64_t until_ns = shm::monotonic_ns() + kLeaderWaitNs;; threads_.stop().wait(kRetryNs)) {
    Attempt attempt{socket, request, upstream_.await_leader(until_ns), hello};
    if (!attempt.leader) break;
    try {
      return request.header.kind == MessageKind::kAttach ? relay_rings(attempt) : relay_request(attempt);
    } catch (const Broken& broken) {
      if (!attempt.may_repeat) throw;
      // A second one would take the version before it.
      if (request.header.kind == MessageKind::kUnload)
        throw Refused(Refusal::kSystem,
                      "the leader failed meanwhile; see whether the program is still loaded");
      cause = broken.what();
    }
  }
  const std::string problem = status_.problem();
  throw Refused(Refusal::kNoLeader, "the cluster has no leader that this machine can reach: " +
                                        (!problem.empty() ? problem
                                         : !cause.empty() ? cause
                                                          : "it is stopping"));
} catch (const Refused& refused) {
  Message::refusal(refused.refusal, refused.what()).send(socket);
} catch (const Broken& broken) {
  log(Level::kDebug, fmt::format("hung up on a client: {}", broken.what()));
} catch (const std::exception& error) {
  log(Level::kWarning, fmt::format("refused a request: {}", error.what()));
  Message::refusal(Refusal::kSystem, error.what()).send(socket);
}

void Gateway::relay_request(Attempt& attempt) {
  const MessageKind kind = attempt.request.header.kind;
  if (const uint64_t id = shm::body_of<shm::StoreBody>(attempt.request.body).client_id;
      kind == MessageKind::kStore && id != 0)
    clients_.require(id);
  cluster::Peer peer = upstream_.connect(attempt.leader, attempt.hello);
  peer.send(FrameKind::kRequest, attempt.request.packed());
  std::vector<shm::Descriptor> files;
  cluster::Frame frame = peer.await();
  if (frame.head.kind == FrameKind::kFile) {
    files.push_back(file_with(frame.body));
    frame = peer.await();
  }
  Message reply = reply_in(frame);
  reply.files = std::move(files);
  if (kind == MessageKind::kStore) {
    auto info = shm::body_of<shm::StoreInfo>(reply.body);
    info.date_offset_ns = context_.clock.ahead_ns();
    reply.body = shm::as_body(info);
  } else if ((kind == MessageKind::kView || kind == MessageKind::kRecount) && !reply.files.empty()) {
    status_.add_clock_offset(reply.files.front());
  }
  attempt.may_repeat = false;
  reply.send(attempt.socket);
  if (kind == MessageKind::kStore || kind == MessageKind::kRelay) relay_bytes(attempt.socket, peer);
}

void Gateway::relay_rings(Attempt& attempt) {
  LocalClients::Relaying relaying(clients_, shm::body_of<shm::AttachBody>(attempt.request.body).client_id);
  attempt.hello.new_client_id = relaying.lock.client_id;
  cluster::Peer peer = upstream_.connect(attempt.leader, attempt.hello);
  peer.send(FrameKind::kRequest, attempt.request.packed());
  const cluster::Frame frame = peer.await();
  if (frame.head.kind != FrameKind::kAttached) {
    reply_in(frame);
    reject(frame);
  }
  ClientRings rings(peer, frame.body, attempt.leader->timing());
  attempt.may_repeat = false;
  rings.hand_over(attempt.socket, std::move(relaying.lock), attempt.leader->is_gone.fd());
  rings.relay(attempt.socket);
}

}  // namespace agentgpu::daemon
