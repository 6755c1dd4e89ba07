// How a daemon starts, idles and stops.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "shm/protocol.hpp"
#include "tests/daemon/support/agents.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;

TEST_CASE("SIGTERM stops the daemon cleanly, and a waiting client is told") {
  const DaemonDir dir;
  Daemon daemon(dir);
  Counter counter(dir, "a");
  std::jthread stopper([&] {
    std::this_thread::sleep_for(50ms);
    CHECK(daemon.end(SIGTERM) == 0);
  });
  CHECK_THROWS_WITH(counter.next(), "the daemon has stopped");
  stopper.join();
  CHECK_FALSE(std::filesystem::exists(dir.socket()));
  CHECK_FALSE(std::filesystem::exists(shm::status_path(dir.socket())));
}

TEST_CASE("a second daemon is refused, and the first goes on") {
  const DaemonDir dir;
  const Daemon first(dir);
  Daemon second(dir, {.waits = false});
  CHECK(second.end(0) == 1);
  CHECK(mentions(second.log(), "another agentgpud is running"));
  Counter(dir, "a").step();
}

TEST_CASE("what a killed daemon left is not in the way, and run numbers don't repeat") {
  const DaemonDir dir;
  Daemon killed(dir);
  Counter before(dir, "a");
  before.client.submit(before.add_one());
  const uint64_t run = before.next().run;
  killed.end(SIGKILL);
  CHECK_THROWS_WITH(before.next(), "the daemon has gone");

  const Daemon daemon(dir);
  Counter after(dir, "a");
  after.client.submit(after.add_one());
  CHECK(after.next().run > run);
}

TEST_CASE("a file at the socket's path is left alone") {
  const DaemonDir dir;
  std::ofstream(dir.socket()) << "precious";
  Daemon daemon(dir, {.waits = false});
  CHECK(daemon.end(0) == 1);
  CHECK(mentions(daemon.log(), "is not a socket"));
  CHECK(std::filesystem::file_size(dir.socket()) == 8);
}

TEST_CASE("the daemon works where io_uring is refused") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir, {.before_exec = refuse_io_uring});
    CHECK(std::string(dir.status()->journal_io.data()) == (dir.is_durable() ? "plain" : ""));
    CHECK(std::string(dir.status()->socket_loop.data()) == "epoll");
    Counter counter(dir, "a");
    REQUIRE(eventually([&] { return shown(dir.status()->parked) == 1; }));
    counter.step();
  });
}

TEST_CASE("wrong usage exits with 2") {
  const DaemonDir dir;
  for (const auto* flag : {"--engine=tpu", "--max-sessions=0", "--max-sessions=99999999999", "--nonsense",
                           "--socket-mode=9", "--share=team", "--quota-sessions=many"}) {
    CHECK(Daemon(dir, {.flags = {flag}, .waits = false}).end(0) == 2);
  }
}

TEST_CASE("the socket is for its user and group unless told otherwise, and the status page for its user") {
  const auto mode_of = [](const std::string& path) {
    return static_cast<int>(std::filesystem::status(path).permissions());
  };
  const DaemonDir dir;
  Daemon daemon(dir);
  CHECK(mode_of(dir.socket()) == 0660);
  daemon.launch.flags = {"--socket-mode=666"};
  daemon.restart();
  CHECK(mode_of(dir.socket()) == 0666);
  CHECK(mode_of(shm::status_path(dir.socket())) == 0600);
}

TEST_CASE("a parked engine wakes for a timer") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    const auto start = std::chrono::steady_clock::now();
    Counter counter(dir, "a", 100);
    CHECK(counter.next().status == AGENTGPU_TIMER);
    CHECK(std::chrono::steady_clock::now() - start >= 100ms);
  });
}

struct Watched {
  explicit Watched(Mode mode) : dir(mode) {}

  DaemonDir dir;
  Daemon daemon{dir};
  Counter counter{dir, "a"};
};

// It counts CPU time, which a busy machine does not add to. The third daemon also waits for a client that is
// away, and so checks its lock file.
TEST_CASE("an idle daemon costs next to nothing, and loses no wake-up" * doctest::test_suite("idle")) {
  std::array<Watched, 3> all{Watched(Mode::kInMemory), Watched(Mode::kDurable), Watched(Mode::kDurable)};
  const Client away(all[2].dir.socket());
  all[2].daemon.restart();
  all[2].counter.step();
  const auto check_shares_of_core = [&](const char* name, double most, const std::function<void()>& spell) {
    std::array<double, 3> before{};
    std::ranges::transform(all, before.begin(), [](const Watched& one) { return one.daemon.cpu_seconds(); });
    const auto start = std::chrono::steady_clock::now();
    spell();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    for (size_t i = 0; i < all.size(); ++i) {
      const double share = (all.at(i).daemon.cpu_seconds() - before.at(i)) / took.count();
      fmt::print("daemon {}, {}: {:.3f}% of one core\n", i, name, 100 * share);
      CHECK(share < most);
    }
  };
  const uint64_t commits = shown(all[1].dir.status()->journal.commits);
  check_shares_of_core("idle", 0.01, [] { std::this_thread::sleep_for(kIsSanitized ? 3s : 60s); });
  CHECK(shown(all[1].dir.status()->journal.commits) <= commits + 2);  // The page may have lagged.
  check_shares_of_core("at an event every 100 ms", 0.02, [&] {
    for (int i = 0; i < 40; ++i) {
      std::this_thread::sleep_for(100ms);
      for (Watched& one : all) one.counter.step();
    }
  });
}

}  // namespace
}  // namespace agentgpu::test
