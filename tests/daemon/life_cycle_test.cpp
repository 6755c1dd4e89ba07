#include <doctest/doctest.h>
#include <fmt/core.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "shm/protocol.hpp"
#include "tests/daemon/fixture.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;

bool mentions(const std::string& text, std::string_view part) { return text.find(part) != std::string::npos; }

TEST_CASE("SIGTERM stops the daemon cleanly, and a waiting client is told") {
  const Place place;
  Daemon daemon(place);
  Counter counter(place, "a");
  std::jthread stopper([&] {
    std::this_thread::sleep_for(50ms);
    CHECK(daemon.end(SIGTERM) == 0);
  });
  CHECK_THROWS_WITH(counter.next(), "the daemon has stopped");
  stopper.join();
  CHECK_FALSE(std::filesystem::exists(place.socket()));
  CHECK_FALSE(std::filesystem::exists(shm::status_path(place.socket())));
}

TEST_CASE("a second daemon is refused, and the first goes on") {
  const Place place;
  const Daemon first(place);
  Daemon second(place, {}, Daemon::Start::kOnly);
  CHECK(second.end(0) == 1);
  CHECK(mentions(second.log(), "another agentgpud is running"));
  Counter(place, "a").step();
}

TEST_CASE("what a killed daemon left is not in the way, and run numbers don't repeat") {
  const Place place;
  Daemon killed(place);
  Counter before(place, "a");
  before.client.submit(before.add_one());
  const uint64_t run = before.next().run;
  killed.end(SIGKILL);
  CHECK_THROWS_WITH(before.next(), "the daemon has gone");

  const Daemon daemon(place);
  Counter after(place, "a");
  after.client.submit(after.add_one());
  CHECK(after.next().run > run);
}

TEST_CASE("a file at the socket's path is left alone") {
  const Place place;
  std::ofstream(place.socket()) << "precious";
  Daemon daemon(place, {}, Daemon::Start::kOnly);
  CHECK(daemon.end(0) == 1);
  CHECK(mentions(daemon.log(), "is not a socket"));
  CHECK(std::filesystem::file_size(place.socket()) == 8);
}

TEST_CASE("the daemon works where io_uring is refused") {
  const Place place;
  const Daemon daemon(place, {"--engine", "cpu"}, Daemon::Start::kWithoutIoUring);
  CHECK(std::string(place.status()->socket_loop.data()) == "epoll");
  Counter counter(place, "a");
  REQUIRE(eventually([&] { return place.status()->parked == 1; }));
  counter.step();
}

TEST_CASE("wrong usage exits with 2") {
  const Place place;
  for (const auto* flag : {"--engine=tpu", "--max-sessions=0", "--max-sessions=99999999999", "--nonsense"}) {
    CHECK(Daemon(place, {flag}, Daemon::Start::kOnly).end(0) == 2);
  }
}

TEST_CASE("a parked engine wakes for a timer") {
  const Place place;
  const Daemon daemon(place);
  const auto start = std::chrono::steady_clock::now();
  Counter counter(place, "a", 100);
  CHECK(counter.next().status == AGENTGPU_TIMER);
  CHECK(std::chrono::steady_clock::now() - start >= 100ms);
}

// It counts the daemon's CPU time, which a busy machine does not add to. AGENTGPU_IDLE_S makes the
// idle spell longer.
TEST_CASE("an idle daemon costs next to nothing, and loses no wake-up") {
  const char* idle_s = ::secure_getenv("AGENTGPU_IDLE_S");
  const Place place;
  const Daemon daemon(place);
  Counter counter(place, "a");
  const auto share_of_core = [&](const std::function<void()>& spell) {
    const double before = daemon.cpu_seconds();
    const auto start = std::chrono::steady_clock::now();
    spell();
    return (daemon.cpu_seconds() - before) /
           std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  const double idle =
      share_of_core([&] { std::this_thread::sleep_for(1s * (idle_s != nullptr ? std::stoi(idle_s) : 3)); });
  const double paced = share_of_core([&] {
    for (int i = 0; i < 40; ++i) {
      std::this_thread::sleep_for(100ms);
      counter.step();
    }
  });
  fmt::print("of one core: {:.3f}% idle, {:.3f}% at an event every 100 ms\n", 100 * idle, 100 * paced);
  CHECK(idle < 0.01);
  CHECK(paced < 0.02);
}

}  // namespace
}  // namespace agentgpu::test
