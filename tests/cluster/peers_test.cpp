// Addresses, the mirrors of rings and files, and two peers on a pair of sockets.
#include <doctest/doctest.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <csignal>
#include <deque>
#include <random>

#include "cluster/peers/address.hpp"
#include "cluster/peers/file_mirror.hpp"
#include "cluster/peers/peer.hpp"
#include "cluster/peers/ring_mirror.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::test {
namespace {

using cluster::Address;
using cluster::Broken;
using cluster::FrameKind;
using doctest::Contains;

TEST_CASE("an address may leave out its host or its port") {
  for (const auto& [text, whole] : {std::pair{"db-1.example:7400", "db-1.example:7400"},
                                    {"10.0.0.1", "10.0.0.1:0"},
                                    {":65535", ":65535"},
                                    {"[fd00::1]:1", "[fd00::1]:1"},
                                    {"[::1]", "[::1]:0"}}) {
    CHECK(Address::parse(text).text() == whole);
  }
  for (const char* text :
       {"a:", "a:65536", "a:-1", "a:1x", "fd00::1", "[::1", "a b:1", "0.0.0.0:1", "[::]:1"})
    CHECK_THROWS_AS_MESSAGE(Address::parse(text), std::invalid_argument, text);
}

// A client and an engine that each number the slots they write, and check those they read.
class MirroredRings {
 public:
  static constexpr uint32_t kShards = 2;

  explicit MirroredRings(uint32_t seed) : random_(seed) {
    for (shm::Segment& segment : far_) segment.start();
    for (shm::Segment& segment : near_) segment.start();
    reconnect();
  }

  // The frames on their way are lost, and the client moves to fresh rings.
  void reconnect() {
    inputs_.clear();
    decisions_.clear();
    std::vector<cluster::LeaderSideMirror::Start> far_starts;
    std::vector<cluster::ClientSideMirror::Start> near_starts;
    std::array<std::pair<uint32_t, uint32_t>, kShards> client{};
    for (uint32_t shard = 0; shard < kShards; ++shard) {
      const shm::Segment& far = far_[shard];
      shm::Segment& near = near_[shard];
      client[shard] = {near.inputs.tail, near.decisions.head};
      far_starts.push_back({far.decisions.head, far.inputs.tail, far.inputs.head});
      near_starts.push_back({far.inputs.tail, far.decisions.head, far.decisions.head});
      near.inputs.head = near.inputs.tail = far.inputs.head;
      near.decisions.head = near.decisions.tail = far.decisions.head;
      std::memset(static_cast<void*>(&near.decisions.slots), 0, sizeof near.decisions.slots);
    }
    leader_.emplace(far_, far_starts);
    machine_.emplace(near_, near_starts);
    machine_->apply(leader_->collect(true), ignore);
    REQUIRE(machine_->collect(true) == "");
    for (uint32_t shard = 0; shard < kShards; ++shard)
      std::tie(near_[shard].inputs.tail, near_[shard].decisions.head) = client[shard];
  }

  void step_at_random() {
    const uint32_t shard = random_() % kShards;
    const auto count = static_cast<uint32_t>(1 + random_() % (1U << random_() % 14));
    switch (random_() % 7) {
      case 0: return submit(near_[shard], count);
      case 1: return decide(far_[shard], count);
      case 2: return read(near_[shard], count);
      case 3: return inputs_.push_back(machine_->collect(count % 2 == 0));
      case 4: return decisions_.push_back(leader_->collect(true));
      case 5: return deliver(inputs_, *leader_);
      default: return deliver(decisions_, *machine_);
    }
  }

  // Returns how many slots have gone round.
  uint32_t settle() {
    for (int round = 0; round < 5; ++round) {
      inputs_.push_back(machine_->collect(true));
      while (!inputs_.empty()) deliver(inputs_, *leader_);
      for (shm::Segment& segment : far_) decide(segment, UINT32_MAX);
      decisions_.push_back(leader_->collect(true));
      while (!decisions_.empty()) deliver(decisions_, *machine_);
      for (shm::Segment& segment : near_) read(segment, UINT32_MAX);
    }
    for (uint32_t shard = 0; shard < kShards; ++shard)
      REQUIRE(far_[shard].decisions.head == near_[shard].inputs.tail);
    return far_[0].decisions.head - shm::kFirstPosition;
  }

 private:
  static void ignore(const shm::Segment& /*segment*/, uint32_t /*position*/) {}

  template <typename Ring>
  static void write_slot(Ring& ring) {
    std::memcpy(static_cast<void*>(&ring.at(ring.tail)), &ring.tail, sizeof ring.tail);
    ++ring.tail;
  }

  template <typename Ring>
  static void read_slot(Ring& ring) {
    if (std::memcmp(static_cast<void*>(&ring.at(ring.head)), &ring.head, sizeof ring.head) != 0)
      FAIL("another slot is at ", ring.head);
    ++ring.head;
  }

  static void submit(shm::Segment& near, uint32_t count) {
    while (count-- > 0 && near.inputs.tail - near.inputs.head < limits::kInputSlots) write_slot(near.inputs);
  }

  static void decide(shm::Segment& far, uint32_t count) {
    while (count-- > 0 && far.inputs.head != far.inputs.tail &&
           far.decisions.tail - far.decisions.head < limits::kDecisionSlots) {
      read_slot(far.inputs);
      write_slot(far.decisions);
    }
  }

  static void read(shm::Segment& near, uint32_t count) {
    while (count-- > 0 && near.decisions.head != near.decisions.tail) read_slot(near.decisions);
  }

  template <typename Mirror>
  static void deliver(std::deque<std::string>& frames, Mirror& to) {
    if (frames.empty()) return;
    to.apply(frames.front(), ignore);
    frames.pop_front();
  }

  std::mt19937 random_;
  shm::PerShard<shm::Segment> near_{kShards};  // On the client's machine.
  shm::PerShard<shm::Segment> far_{kShards};
  std::optional<cluster::ClientSideMirror> machine_;
  std::optional<cluster::LeaderSideMirror> leader_;
  std::deque<std::string> inputs_;
  std::deque<std::string> decisions_;
};

TEST_CASE("mirrored rings lose and repeat no slot, as they wrap and their connection breaks") {
  for (uint32_t seed = 1; seed <= 4; ++seed) {
    CAPTURE(seed);
    MirroredRings rings(seed);
    for (int step = 1; step <= 2000; ++step) {
      rings.step_at_random();
      if (step % (seed * 37) == 0) rings.reconnect();
    }
    CHECK(rings.settle() > 2 * limits::kDecisionSlots);
  }
}

TEST_CASE("a mirror refuses a tail, a shard or slots that can't be, and passes on a closure") {
  const shm::PerShard<shm::Segment> segments(1);
  cluster::ClientSideMirror mirror(segments, {{0, 0, 0}});
  const auto apply = [&](cluster::RingProgress progress, size_t slots) {
    return mirror.apply(std::string(shm::as_body(progress)).append(slots * sizeof(shm::DecisionSlot), '\0'),
                        [](const shm::Segment&, uint32_t) {});
  };
  CHECK_THROWS_AS(apply({1, 0, 0, 0}, 0), Broken);
  CHECK_THROWS_AS(apply({0, 2, 0, 0}, 1), Broken);
  CHECK_THROWS_AS(apply({0, limits::kDecisionSlots + 1, 0, 0}, limits::kDecisionSlots + 1), Broken);
  CHECK(segments[0].decisions.tail == 0);
  CHECK(apply({0, 1, 0, 2}, 1) == 2);
  segments[0].inputs.tail = limits::kInputSlots + 1;
  CHECK_THROWS_AS(mirror.collect(true), cluster::BadTail);
}

TEST_CASE("a file's mirror sends only the pages that have changed") {
  constexpr size_t kBytes = 50 * shm::kPageBytes + 104;
  const shm::Descriptor file = shm::create_memfd("mirrored", kBytes);
  std::string expected(kBytes, '\0');
  std::string copy = expected;
  cluster::FileMirror mirror;
  for (const auto& [at, byte] : {std::pair<size_t, char>{0, 1}, {9000, 2}, {kBytes - 1, 3}, {9000, 0}}) {
    REQUIRE(::pwrite(file.get(), &(expected[at] = byte), 1, static_cast<off_t>(at)) == 1);
    std::string pages;
    for (int twice = 0; twice < 2; ++twice) mirror.add_changes(pages, file.get(), kBytes);
    CHECK(pages.size() < 2 * shm::kPageBytes);
    cluster::apply_pages(pages, copy);
    CHECK((copy == expected));
    CHECK_THROWS_AS(cluster::apply_pages(pages, std::span(copy).first(at)), Broken);
  }
}

// One thread gives each its turn.
struct TwoPeers {
  static constexpr int64_t kLongNs = 600'000'000'000;

  explicit TwoPeers(const cluster::Key& machine_key = {1}) : machine_tls(machine_key) {
    std::signal(SIGPIPE, SIG_IGN);  // As the daemon does.
    std::array<int, 2> ends{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
    using enum cluster::TlsStream::Side;
    machine.emplace(cluster::TlsStream(machine_tls, shm::Descriptor(ends[0]), kConnecting), stop.get(),
                    kLongNs);
    leader.emplace(cluster::TlsStream(leader_tls, shm::Descriptor(ends[1]), kAccepting), stop.get(), kLongNs);
  }

  cluster::Frame next_at_leader() {
    for (int turn = 0; turn < 10'000; ++turn) {
      if (const std::optional<cluster::Frame> frame = leader->receive()) return *frame;
      leader->wait({}, 0);
      if (machine) machine->wait({}, 0);
    }
    throw std::logic_error("no frame came");
  }

  cluster::TlsContext machine_tls;
  cluster::TlsContext leader_tls{{1}};
  shm::Descriptor stop{::eventfd(0, 0)};
  std::optional<cluster::Peer> machine;
  std::optional<cluster::Peer> leader;
};

TEST_CASE("peers with one key pass frames of any size in order, and none in clear") {
  TwoPeers peers;
  peers.machine->on_send = [](cluster::FrameHead& head) { head.stamp_ns = head.bytes; };
  const std::array<size_t, 5> sizes{0, 1, 16'384, 3 << 20, 100};
  for (const size_t size : sizes) {
    peers.machine->send(FrameKind::kPing);
    peers.machine->send(FrameKind::kBytes, std::string(size, static_cast<char>(size + 1)));
  }
  for (const size_t size : sizes) {
    const cluster::Frame frame = peers.next_at_leader();
    CHECK((frame.head.kind == FrameKind::kBytes &&
           frame.body == std::string(size, static_cast<char>(size + 1))));
    CHECK(peers.leader->last_stamp_ns() == static_cast<int64_t>(size));
  }

  peers.machine->send(FrameKind::kBytes, "a conversation");
  peers.machine->wait({}, 0);
  std::string wire(1000, '\0');
  CHECK(::recv(peers.leader->fd(), wire.data(), wire.size(), MSG_PEEK) > 14);
  CHECK(wire.find("conversation") == std::string::npos);

  peers.machine.reset();
  CHECK(peers.next_at_leader().body == "a conversation");
  CHECK_THROWS_WITH_AS(peers.next_at_leader(), "it hung up", Broken);
}

TEST_CASE("a peer with another key, or without TLS, passes no frame") {
  TwoPeers wrong({2});
  wrong.machine->send(FrameKind::kHello);
  CHECK_THROWS_WITH_AS(wrong.next_at_leader(), Contains("this cluster's key"), Broken);

  TwoPeers plain;
  const std::string_view hello = "GET / HTTP/1.1\r\n\r\n";
  REQUIRE(::send(plain.machine->fd(), hello.data(), hello.size(), 0) == std::ssize(hello));
  CHECK_THROWS_WITH_AS(plain.leader->await(), Contains("does not speak TLS"), Broken);
}

TEST_CASE("a connection breaks at a frame that is too large, after silence, and at a stop") {
  TwoPeers large;
  large.machine->on_send = [](cluster::FrameHead& head) { head.bytes = cluster::kPeerFrameBytesMax + 1; };
  large.machine->send(FrameKind::kBytes);
  CHECK_THROWS_WITH_AS(large.next_at_leader(), Contains("a frame of 16777217 bytes"), Broken);

  TwoPeers silent;
  silent.leader->set_silence(5'000'000);
  CHECK_THROWS_WITH_AS(silent.leader->await(), "it has said nothing for 5 ms", Broken);

  TwoPeers stopped;
  ::eventfd_write(stopped.stop.get(), 1);
  CHECK_THROWS_WITH_AS(stopped.leader->await(), Contains("stopping"), Broken);
}

}  // namespace
}  // namespace agentgpu::test
