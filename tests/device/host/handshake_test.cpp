// A client thread and a running team on one mapping, which is what lets ThreadSanitizer check the
// rings' memory orders. The team parks whenever it can, so a lost wake-up leaves the client waiting.
#include <doctest/doctest.h>

#include <atomic>
#include <thread>
#include <tuple>

#include "agentgpu/agentgpu.hpp"
#include "client/channel.hpp"
#include "device/host/engine.hpp"
#include "program/compile.hpp"
#include "program/library.hpp"
#include "shm/atomics.hpp"
#include "tests/support/backends.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {
namespace {

constexpr uint32_t kRacedSessions = 512;
constexpr int64_t kPatienceNs = 60'000'000'000;

class Handshake : device::RoundObserver {
 public:
  Handshake(TeamKind team, uint32_t shards, int64_t park_after_ns)
      : segments_(shards),
        engine_(make_backend(team),
                {.sessions_max = kRacedSessions * shards, .park_after_ns = park_after_ns, .shards = shards}) {
    library_.load(library_.add_space(*catalog_), program::compile(kCounter, "counter"));
    engine_.set_tables(library_.tables());
    engine_.attach(segments_);
    thread_ = std::jthread([this](const std::stop_token& stop) {
      // Relaxed, so that the doorbell orders nothing which the rings should.
      for (int64_t due_ns = 0; !stop.stop_requested();) {
        if (bell_.exchange(false, std::memory_order_relaxed) || due_ns == 0) due_ns = engine_.run(*this);
        std::this_thread::yield();
      }
    });
  }

  // Reads only when it can't submit, so a long burst fills both rings.
  void exchange(uint32_t burst) {
    const uint32_t end = sent_ + burst;
    const int64_t give_up_ns = shm::monotonic_ns() + kPatienceNs;
    while (received_ < end) {
      if (shm::monotonic_ns() > give_up_ns) FAIL("a wake-up was lost after ", received_, " decisions");
      if (sent_ < end && submit_next()) continue;
      std::this_thread::yield();
      if (sent_ < end && submit_next()) continue;
      receive();
    }
  }

  [[nodiscard]] uint32_t rings() const { return rings_; }

 private:
  void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override {}

  bool submit_next() {
    const std::array one{Value{channel_.find_name("a"), 1}};
    const Session session{sent_ % kRacedSessions, 0};
    const Input input = sent_ < kRacedSessions ? open(session, channel_.find_name("counter"))
                                               : event(session, channel_.find_name("add"), one);
    if (channel_.submit({&input, 1}) == 0) return false;
    ++sent_;
    if (channel_.must_ring_for_inputs()) ring();
    return true;
  }

  void receive() {
    std::array<Decision, 16> buffer;
    const size_t count = channel_.poll(buffer);
    for (const Decision& decision : std::span(buffer).first(count)) {
      REQUIRE(decision.values[0] == totals_.at(decision.session.low)++);
      ++received_;
    }
    if (count > 0 && channel_.must_ring_for_room()) ring();
  }

  void ring() {
    ++rings_;
    bell_.store(true, std::memory_order_relaxed);
  }

  shm::Private<shm::Catalog> catalog_;
  shm::PerShard<shm::Segment> segments_;
  program::Library library_;
  client::Channel channel_{segments_, *catalog_};
  device::Engine engine_;
  std::array<int64_t, kRacedSessions> totals_{};
  uint32_t sent_ = 0;
  uint32_t received_ = 0;
  uint32_t rings_ = 0;
  std::atomic<bool> bell_ = true;
  std::jthread thread_;
};

TEST_CASE("no record is torn and no wake-up lost, while the team keeps parking") {
  const TeamKind team = teams().front();
  const uint32_t most = team == TeamKind::kKernel ? 2000 : 20'000;
  for (const auto& [shards, park_after_ns, exchanges] :
       {std::tuple{1U, int64_t{0}, most}, {3, 0, most / 20}, {3, device::kAdaptive, most / 20}}) {
    Handshake handshake(team, shards, park_after_ns);
    for (int i = 0; i < 3; ++i) handshake.exchange(20'000);
    for (uint32_t i = 0; i < exchanges; ++i) {
      handshake.exchange(1 + i % 3);
      if (i % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));  // Long enough to park.
    }
    CHECK(handshake.rings() > 0);
  }
}

// Each input comes after the engine has left, so no spin can pay, however fast or slow the machine is.
TEST_CASE("an engine whose spins are in vain leaves two rounds after its work, unless it has a fixed time") {
  struct RoundCounter final : device::RoundObserver {
    void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override { ++rounds; }
    int rounds = 0;
  };
  constexpr int kLaunches = 3 * (shm::SpinPolicy::kSleepsPerMiss + 1);
  const auto launches_that_spin = [](int64_t park_after_ns) {
    const shm::PerShard<shm::Segment> segments(1);
    const shm::Private<shm::Catalog> catalog;
    client::Channel channel(segments, *catalog);
    device::Engine engine(make_backend(TeamKind::kCpu), {.sessions_max = 1, .park_after_ns = park_after_ns});
    program::Library library;
    library.load(library.add_space(*catalog), program::compile(kCounter, "counter"));
    engine.set_tables(library.tables());
    engine.attach(segments);
    int spins = 0;
    for (int i = 0; i < kLaunches; ++i) {
      const Input input = inspect({1, 0});
      REQUIRE(channel.submit({&input, 1}) == 1);
      RoundCounter counter;
      engine.run(counter);
      spins += counter.rounds > 3 ? 1 : 0;
    }
    return spins;
  };
  CHECK(launches_that_spin(device::kAdaptive) == 3);
  CHECK(launches_that_spin(0) == 0);
  CHECK(launches_that_spin(1'000'000) > kLaunches / 2);
}

}  // namespace
}  // namespace agentgpu::test
