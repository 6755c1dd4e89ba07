#include "daemon/cluster/peer_server.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>

#include "cluster/peers/address.hpp"
#include "daemon/log.hpp"
#include "daemon/startup.hpp"

namespace agentgpu::daemon {
namespace {

using cluster::Broken;
using cluster::FrameKind;
using shm::MessageKind;

void check_versions(const cluster::Hello& theirs) {
  const cluster::Hello ours;
  const auto versions_of = [](const cluster::Hello& hello) {
    return fmt::format("{}.{}.{}", hello.peers_version, hello.rings_version, hello.requests_version);
  };
  if (versions_of(theirs) == versions_of(ours)) return;
  throw Refused(shm::Refusal::kVersion,
                fmt::format("the leader speaks protocol version {}, and this machine {}", versions_of(ours),
                            versions_of(theirs)));
}

Caller caller_in(const cluster::Hello& hello) {
  return {std::string(hello.space.begin(), std::ranges::find(hello.space, '\0')), hello.pid, hello.uid,
          hello.is_operator != 0, hello.new_client_id};
}

std::string contents_of(const shm::Descriptor& file) {
  const uint64_t bytes = shm::checked(::lseek(file.get(), 0, SEEK_END), "cannot read a reply's file");
  std::string body(shm::as_body(bytes));
  cluster::FileMirror().add_changes(body, file.get(), bytes);
  return body;
}

}  // namespace

PeerServer::PeerServer(const ClusterContext& context, Leadership leadership, Server& server,
                       EngineThread& engine_thread, StoreServer& store)
    : context_(context),
      leadership_(std::move(leadership)),
      timing_{context.options.cluster.lease_ms * 1'000'000},
      server_(server),
      engine_thread_(engine_thread),
      store_(store),
      period_(std::chrono::nanoseconds(timing_.vouch_period_ns())),
      roster_(expected_clients(engine_thread.runtime()),
              [this](uint64_t id) { post([this, id] { dismiss_if_away(id); }); }) {
  server.watch(has_posted_.fd(), [this] { run_posted(); });
  // The last leader's clients trust their rings for as long as its lease said.
  const int64_t counts_from_ns =
      shm::monotonic_ns() + 2 * (leadership_.last_lease_ms * 1'000'000 - timing_.lease_ns);
  server.watch(period_.fd(), [this, counts_from_ns] {
    if (!period_.take() || shm::monotonic_ns() < counts_from_ns) return;
    if (const size_t count = roster_.count_period())
      log(Level::kWarning, fmt::format("dropped {} clients whose machine has been silent", count));
  });
}

// Or the store would take the end of its connections for that of their writers.
PeerServer::~PeerServer() { store_.stop(); }

void PeerServer::accept(shm::Descriptor socket) {
  if (!threads_.start([this, owned = std::move(socket)]() mutable { serve(std::move(owned)); }))
    log(Level::kWarning, "closed a connection on the cluster's port: the system has no thread for it");
}

void PeerServer::serve(shm::Descriptor socket) {
  const std::string from = cluster::other_end_of(socket.get());
  bool is_stranger = true;
  try {
    cluster::Peer peer({context_.tls, std::move(socket), cluster::TlsStream::Side::kAccepting},
                       threads_.stop().fd(), timing_.silence_ns());
    const auto hello = await_hello(peer);
    is_stranger = false;
    try {
      admit(peer, hello);
      const Caller caller = caller_in(hello);
      if (caller.space.empty()) return serve_machine(peer, hello);
      const Message request = Message::unpack(peer.await(FrameKind::kRequest));
      if (request.header.kind == MessageKind::kAttach) return serve_rings(peer, caller, request);
      serve_request(peer, caller, request);
    } catch (const Refused& refused) {
      peer.send(FrameKind::kReply, Message::refusal(refused.refusal, refused.what()).packed());
      peer.close();
    }
  } catch (const std::exception& error) {
    const bool is_usual = !is_stranger && dynamic_cast<const Broken*>(&error) != nullptr;
    log(is_usual || threads_.stop().wait(0) ? Level::kDebug : Level::kWarning,
        fmt::format("closed the connection from {}: {}", from, error.what()));
  }
}

cluster::Hello PeerServer::await_hello(cluster::Peer& peer) {
  const Handshakes::Entry entry(handshakes_, peer.fd());
  try {
    return shm::body_of<cluster::Hello>(peer.await(FrameKind::kHello));
  } catch (const Broken&) {
    if (!entry.is_cut_off()) throw;
    throw Broken(fmt::format("it is the oldest of {} that have not shown the key", Handshakes::kMax));
  }
}

void PeerServer::admit(cluster::Peer& peer, const cluster::Hello& hello) {
  check_versions(hello);
  if (hello.token != leadership_.history.back().token)
    throw Refused(shm::Refusal::kNoLeader, "another term has begun");
  peer.on_send = [this, &peer](cluster::FrameHead& head) {
    // What it has in memory may be out of date.
    if (!leadership_.is_held()) throw Broken("the lease has ended");
    head.stamp_ns = peer.last_stamp_ns();
    head.position = {leadership_.now.blocks, leadership_.now.store_commits};
  };
}

void PeerServer::serve_machine(cluster::Peer& peer, const cluster::Hello& hello) {
  const bool has_lost = cluster::is_lost(hello.seen, leadership_.history);
  peer.send(FrameKind::kWelcome,
            shm::as_body(cluster::Welcome{leadership_.history.back().number, timing_.lease_ns,
                                          shm::monotonic_ns(), has_lost}));
  for (cluster::FileMirror status;;) {
    std::string pages;
    if (hello.status_version == shm::kStatusVersion)
      status.add_changes(pages, leadership_.status_file, offsetof(shm::StatusPage, cluster));
    peer.send(FrameKind::kStatus, pages);
    roster_.take_vouch(peer.await(FrameKind::kVouch));
  }
}

void PeerServer::serve_rings(cluster::Peer& peer, const Caller& caller, const Message& request) {
  const uint64_t returning_id = shm::body_of<shm::AttachBody>(request.body).client_id;
  const uint64_t id = returning_id != 0 ? returning_id : caller.new_client_id;
  const std::shared_ptr<RelayedClient> client = returning_id != 0 ? roster_.find(id) : roster_.add(id);
  if (!client || !client->vouch()) throw evicted_client();
  peer.on_receive = [client](const cluster::FrameHead&) {
    if (!client->vouch()) throw Broken("its client has been evicted");  // So its stamp must not go back.
  };
  const RelayedClient::Daemon daemon{engine_thread_, [&] { return connect(caller); }, threads_.stop().fd()};
  if (client->relay(peer, request, caller.space, daemon)) roster_.drop(id);
}

void PeerServer::serve_request(cluster::Peer& peer, const Caller& caller, const Message& request) {
  const MessageKind kind = request.header.kind;
  if (kind == MessageKind::kBackup)
    throw Refused(shm::Refusal::kInvalid, "a cluster's state is in its database; back that up");
  const shm::Descriptor socket = connect(caller);
  if (!request.send(socket.get())) throw Broken("the socket loop takes no request");
  try {
    pass_reply(peer, socket.get(), kind);
  } catch (const Broken&) {
    // A writer that hangs up is forgotten, and would have its last writes done twice. The store closes this
    // socket when the writer comes back, or its client has gone.
    std::array<pollfd, 2> watched{{{socket.get(), POLLRDHUP, 0}, {threads_.stop().fd(), POLLIN, 0}}};
    if (kind == MessageKind::kStore && shm::body_of<shm::StoreBody>(request.body).client_id != 0)
      TEMP_FAILURE_RETRY(::poll(watched.data(), watched.size(), -1));
    throw;
  }
}

void PeerServer::pass_reply(cluster::Peer& peer, int socket, MessageKind request) {
  for (std::array<pollfd, 1> watched{{{socket, POLLIN, 0}}}; watched[0].revents == 0; peer.wait(watched)) {
    if (const std::optional<cluster::Frame> frame = peer.receive()) reject(*frame);
  }
  const Message reply = receive_reply(socket, threads_.stop().fd());
  if (reply.header.refusal == shm::Refusal::kUnknownClient) throw evicted_client();
  if (reply.header.kind == MessageKind::kLoaded)
    roster_.await_names_of(engine_thread_.loads(), threads_.stop());
  if (!reply.files.empty()) peer.send(FrameKind::kFile, contents_of(reply.files.front()));
  peer.send(FrameKind::kReply, reply.packed());
  const bool goes_on = request == MessageKind::kStore || request == MessageKind::kRelay;
  goes_on&& reply.header.kind == MessageKind::kDone ? relay_bytes(socket, peer) : peer.close();
}

shm::Descriptor PeerServer::connect(const Caller& caller) {
  std::array<int, 2> ends{};
  shm::checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "cannot create a socket");
  shm::Descriptor own(ends[0]);
  const auto other = std::make_shared<shm::Descriptor>(ends[1]);
  ::fcntl(other->get(), F_SETFL, O_NONBLOCK);
  const timeval patience{5, 0};  // The socket loop may have stopped.
  ::setsockopt(own.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  post([this, other, caller] { server_.adopt(std::move(*other), caller); });
  return own;
}

// One that has returned leaves as any client does, when its stand-in hangs up.
void PeerServer::dismiss_if_away(uint64_t client_id) {
  for (const core::Runtime::Away& client : engine_thread_.runtime().away()) {
    if (client.id == client_id) server_.dismiss(client);
  }
}

void PeerServer::post(std::function<void()> work) {
  const std::scoped_lock lock(posted_mutex_);
  posted_.push_back(std::move(work));
  has_posted_.raise();
}

void PeerServer::run_posted() {
  std::unique_lock lock(posted_mutex_);
  has_posted_.clear();
  const std::vector<std::function<void()>> posted = std::exchange(posted_, {});
  lock.unlock();
  for (const std::function<void()>& work : posted) work();
}

}  // namespace agentgpu::daemon
