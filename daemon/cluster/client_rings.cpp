#include "daemon/cluster/client_rings.hpp"

#include "cluster/peers/file_mirror.hpp"
#include "daemon/cluster/messages.hpp"

namespace agentgpu::daemon {
namespace {

using cluster::FrameKind;

// From here on the client rings when it has read, since the engine may be waiting for room.
constexpr uint32_t kBacklogSlots = limits::kDecisionSlots / 4;

uint32_t shards_in(std::string_view starts) {
  const size_t shards = starts.size() / sizeof(cluster::RingStart);
  if (shards < 1 || shards > limits::kShards) throw cluster::Broken("it named no number of shards");
  return static_cast<uint32_t>(shards);
}

}  // namespace

ClientRings::ClientRings(cluster::Peer& peer, std::string_view starts, cluster::Timing timing)
    : peer_(peer),
      timing_(timing),
      rings_file_(shm::create_memfd("agentgpu-rings", shards_in(starts) * sizeof(shm::Segment))),
      segments_(rings_file_, shards_in(starts), 0),
      mirror_(segments_, start(starts)) {
  shm::seal_writes(catalog_file_);
  for (bool has_rings = false; !has_rings;) {
    const cluster::Frame frame = peer.await();
    has_rings = frame.head.kind == FrameKind::kRings;
    take(frame);
  }
}

std::vector<cluster::ClientSideMirror::Start> ClientRings::start(std::string_view starts) {
  std::vector<cluster::ClientSideMirror::Start> known;
  shm::Unpacker rest(starts);
  for (shm::Segment& segment : segments_) {
    const auto start = rest.take<cluster::RingStart>();
    segment.inputs.head = segment.inputs.tail = start.input_head;
    segment.decisions.head = segment.decisions.tail = start.decision_head;
    segment.spent = start.spent;
    known.push_back({start.input_tail, start.decision_head, start.decision_head});
  }
  return known;
}

void ClientRings::hand_over(int socket, ClientLocks::Lock&& lock, int stop_fd) {
  park();
  const shm::MemoryBody memory{static_cast<uint32_t>(segments_.size()), 0};
  shm::send_message(socket, {.kind = shm::MessageKind::kMemory}, shm::as_body(memory),
                    std::array{rings_file_.get(), catalog_file_.get()});
  if (receive_request(socket, stop_fd).header.kind != shm::MessageKind::kMapped)
    throw cluster::Broken("a client has answered out of turn");
  shm::seal_writes(std::exchange(rings_file_, {}));
  Message attached{{.kind = shm::MessageKind::kAttached},
                   std::string(shm::as_body(shm::AttachBody{lock.client_id}))};
  if (lock.file.get() >= 0) attached.files.push_back(std::move(lock.file));
  if (!attached.send(socket)) throw cluster::Broken("a client has given up its handshake");
}

void ClientRings::relay(int socket) {
  for (bool has_left = false;;) {
    while (const std::optional<cluster::Frame> frame = peer_.receive()) take(*frame);
    park();
    if (has_left || !peer_.is_behind()) has_left |= !send_inputs();
    wake_client(socket);
    if (has_left || closure_ != 0) break;
    std::array<pollfd, 1> watched{{{socket, POLLIN, 0}}};
    peer_.wait(watched);
    has_left = watched[0].revents != 0 && !drain_bells(socket);
  }
  peer_.send(FrameKind::kLeave);
  peer_.close();
}

void ClientRings::take(const cluster::Frame& frame) {
  if (frame.head.kind == FrameKind::kRings) {
    closure_ = mirror_.apply(frame.body, [](const shm::Segment&, uint32_t) {});
    if (closure_ == static_cast<uint32_t>(shm::Closure::kDaemonStopped))
      throw cluster::Broken("the leader has stopped");
  } else if (frame.head.kind == FrameKind::kCatalog && frame.body.size() >= sizeof(uint64_t)) {
    cluster::apply_pages(frame.body.substr(sizeof(uint64_t)),
                         {reinterpret_cast<char*>(catalog_.get()), sizeof *catalog_});
    peer_.send(FrameKind::kSeen, frame.body.substr(0, sizeof(uint64_t)));
  } else {
    reject(frame);
  }
}

// As `ParkedFlags::raise` does.
void ClientRings::park() {
  parkings_ = std::max(parkings_ + 2, 2U);
  for (uint32_t shard = 0; shard < segments_.size(); ++shard) {
    const uint32_t wants = mirror_.backlog_of(shard) >= kBacklogSlots ? shm::kWantsRoom : 0;
    shm::store(segments_[shard].parked, parkings_ | wants, std::memory_order_relaxed);
  }
  shm::store(segments_[0].trusted_until_ns, peer_.last_stamp_ns() + timing_.trust_ns(),
             std::memory_order_relaxed);
  shm::full_fence();  // It also pairs with that in `Channel::announce_sleep`.
}

// Returns false if the client has corrupted its ring.
bool ClientRings::send_inputs() try {
  const int64_t now_ns = shm::monotonic_ns();
  const bool is_thorough = now_ns >= thorough_ns_;
  if (is_thorough) thorough_ns_ = now_ns + timing_.vouch_period_ns();
  if (const std::string rings = mirror_.collect(is_thorough); !rings.empty())
    peer_.send(FrameKind::kRings, rings);
  return true;
} catch (const cluster::BadTail&) {
  closure_ = static_cast<uint32_t>(shm::Closure::kBadInputTail);
  return false;
}

void ClientRings::wake_client(int socket) {
  const auto read = [](const uint32_t& word) { return shm::load(word, std::memory_order_relaxed); };
  // Pairs with the acquire in `Channel::closure`.
  if (closure_ != 0) shm::store(segments_[0].closure, closure_, std::memory_order_release);
  const auto has_news = [&](const shm::Segment& one) {
    return read(one.decisions.tail) != read(one.decisions.head);
  };
  const uint32_t sleeps = read(segments_[0].sleeps);
  if (sleeps == woken_from_ || (closure_ == 0 && std::ranges::none_of(segments_, has_news))) return;
  woken_from_ = sleeps;
  shm::ring_bell(socket);
}

}  // namespace agentgpu::daemon
