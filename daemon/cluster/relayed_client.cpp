#include "daemon/cluster/relayed_client.hpp"

#include "daemon/socket/requests.hpp"

namespace agentgpu::daemon {

using cluster::FrameKind;

bool RelayedClient::relay(cluster::Peer& peer, const Message& request, const std::string& space,
                          const Daemon& daemon) try {
  const uint32_t turn = ++turn_;
  wake_.raise();
  const std::scoped_lock lock(mutex_);
  if (segments_.empty()) {
    attach(request, daemon);
    space_ = space;
  }
  if (space != space_) throw evicted_client();
  const auto forget_connection = [](RelayedClient* client) { client->loads_seen_ = UINT64_MAX; };
  const std::unique_ptr<RelayedClient, decltype(forget_connection)> connected(this, forget_connection);
  loads_seen_ = 0;
  return pump(peer, turn, daemon.engine_thread);
} catch (const cluster::BadTail&) {
  throw Refused(shm::Refusal::kUnknownClient, "this client's rings are corrupt");
}

void RelayedClient::drop() {
  is_dropped_ = true;
  wake_.raise();
}

bool RelayedClient::vouch() {
  uint32_t periods = unvouched_;
  while (periods <= cluster::Timing::kEvictionPeriods) {
    if (unvouched_.compare_exchange_weak(periods, 0)) return true;
  }
  return false;
}

bool RelayedClient::has_names_of(uint64_t loads) {
  if (loads_seen_ >= loads) return true;
  wake_.raise();
  return false;
}

// It pays no heed to the peer meanwhile. To give up halfway might be a departure.
void RelayedClient::attach(const Message& request, const Daemon& daemon) {
  shm::Descriptor socket = daemon.connect();
  const auto ask = [&](const Message& message) {
    message.send(socket.get());
    Message reply = receive_reply(socket.get(), daemon.stop_fd);
    if (reply.header.refusal == shm::Refusal::kUnknownClient) throw evicted_client();
    if (reply.header.kind == shm::MessageKind::kRefused) throw Refused(reply.header.refusal, reply.body);
    return reply;
  };
  Message memory = ask(request);
  if (memory.files.size() != 2) throw Refused(shm::Refusal::kSystem, "the leader has too many open files");
  const auto [shards, offset] = shm::body_of<shm::MemoryBody>(memory.body);
  shm::PerShard<shm::Segment> segments(memory.files[0], shards, offset);
  ask({{.kind = shm::MessageKind::kMapped}});
  socket_ = std::move(socket);
  catalog_ = std::move(memory.files[1]);
  segments_ = std::move(segments);
}

cluster::LeaderSideMirror RelayedClient::begin(cluster::Peer& peer) {
  std::string body;
  std::vector<cluster::LeaderSideMirror::Start> starts;
  for (const shm::Segment& segment : segments_) {
    // Relaxed: no slot is read on the strength of these.
    const auto read = [](const uint32_t& word) { return shm::load(word, std::memory_order_relaxed); };
    const cluster::RingStart start{read(segment.inputs.head), read(segment.inputs.tail),
                                   read(segment.decisions.head), 0, segment.spent};
    body += shm::as_body(start);
    starts.push_back({start.decision_head, start.input_tail, start.input_head});
  }
  peer.send(FrameKind::kAttached, body);
  return {segments_, std::move(starts)};
}

bool RelayedClient::pump(cluster::Peer& peer, uint32_t turn, EngineThread& engine_thread) {
  cluster::LeaderSideMirror mirror = begin(peer);
  cluster::FileMirror catalog;
  std::optional<uint64_t> loads_sent;
  for (bool is_first = true; turn_ == turn && !is_dropped_; is_first = false) {
    // As in `Channel::announce_sleep`.
    shm::store(segments_[0].sleeps, ++sleeps_, std::memory_order_relaxed);
    shm::full_fence();
    const std::string rings = mirror.collect(true);
    // After the decisions are taken and before they are sent, so that none comes without its names.
    if (loads_sent != engine_thread.loads()) {
      const auto lock = engine_thread.lock_catalogs();
      std::string body(shm::as_body(loads_sent.emplace(engine_thread.loads())));
      catalog.add_changes(body, catalog_.get(), sizeof(shm::Catalog));
      peer.send(FrameKind::kCatalog, body);
    }
    if (is_first || !rings.empty()) peer.send(FrameKind::kRings, rings);

    std::array<pollfd, 2> watched{{{socket_.get(), POLLIN, 0}, {wake_.fd(), POLLIN, 0}}};
    peer.wait(watched);
    if (watched[1].revents != 0) wake_.clear();
    if (watched[0].revents != 0 && !drain_bells(socket_.get())) return true;
    if (!take_frames(peer, mirror)) return true;
  }
  return false;
}

// Returns whether the client is still there.
bool RelayedClient::take_frames(cluster::Peer& peer, cluster::LeaderSideMirror& mirror) {
  const auto on_input = [now_ns = shm::monotonic_ns()](shm::Segment& segment, uint32_t position) {
    if (segment.wants_times != 0) segment.submitted_ns[position % limits::kInputSlots] = now_ns;
    segment.spent.word_of(position) &= ~shm::SlotSet::bit_of(position);  // The slot will be used again.
  };
  while (const std::optional<cluster::Frame> frame = peer.receive()) {
    switch (frame->head.kind) {
      case FrameKind::kRings:
        mirror.apply(frame->body, on_input);
        wake_engine();
        break;
      case FrameKind::kSeen: loads_seen_ = shm::body_of<uint64_t>(frame->body); break;
      case FrameKind::kLeave: return false;
      default: reject(*frame);
    }
  }
  return true;
}

// As in `Channel::must_ring`.
void RelayedClient::wake_engine() {
  shm::full_fence();
  const auto read = [](const uint32_t& word) { return shm::load(word, std::memory_order_relaxed); };
  bool must_ring = false;
  for (size_t shard = 0; shard < segments_.size(); ++shard) {
    const shm::Segment& segment = segments_[shard];
    const uint32_t parked = read(segment.parked);
    const bool has_work =
        read(segment.inputs.tail) != read(segment.inputs.head) || (parked & shm::kWantsRoom) != 0;
    must_ring |= parked != 0 && has_work && std::exchange(rung_for_[shard], parked) != parked;
  }
  if (must_ring) shm::ring_bell(socket_.get());
}

}  // namespace agentgpu::daemon
