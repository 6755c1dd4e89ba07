// A daemon with several shards.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "tests/daemon/support/agents.hpp"
#include "tests/device/programs.hpp"

namespace agentgpu::test {
namespace {

// The CPUs that each thread of that name may run on.
std::multiset<std::string> cpus_of_threads(const Daemon& daemon, std::string_view name) {
  std::multiset<std::string> found;
  for (const auto& task : std::filesystem::directory_iterator(fmt::format("/proc/{}/task", daemon.pid()))) {
    const std::string status = contents_of(task.path() / "status");
    constexpr std::string_view kLabel = "Cpus_allowed_list:\t";
    const size_t at = status.find(kLabel) + kLabel.size();
    if (status.starts_with(fmt::format("Name:\t{}", name)))
      found.insert(status.substr(at, status.find('\n', at) - at));
  }
  return found;
}

TEST_CASE("a number of shards past the limit is refused, with the limit") {
  const DaemonDir dir;
  for (const auto* flag : {"--shards=0", "--shards=17"}) {
    Daemon daemon(dir, {.flags = {flag}, .waits = false});
    CHECK(daemon.end(0) == 2);
    CHECK(mentions(daemon.log(), "1 to 16"));
  }
}

TEST_CASE("each shard has a thread, and all of them park") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir, {.flags = {"--shards=16"}});
    CHECK(dir.status()->shards == 16);
    CHECK(Client(dir.socket()).shards() == 16);
    CheckedClient checked(dir, "a");
    for (int i = 0; i < 3; ++i) {
      checked.exchange();
      REQUIRE(eventually([&] { return shown(dir.status()->parked) == 1; }));
    }
    CHECK(cpus_of_threads(daemon, "shard-").size() == 16);
    CHECK(eventually(
        [&] { return shown(dir.status()->counters.totals[shm::kSessions]) == CheckedClient::kSessions; }));
    const uint64_t launches = shown(dir.status()->launches);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    CHECK(shown(dir.status()->launches) <= launches + 2);  // The last commit may cause one.
  });
}

TEST_CASE("shards are pinned to consecutive CPUs, and one that isn't there is named") {
  const DaemonDir dir;
  Daemon daemon(dir, {.flags = {"--shards=2", "--engine-cpu=1023"}, .waits = false});
  CHECK(daemon.end(0) == 1);
  CHECK(mentions(daemon.log(), "on CPU 1023, which this machine lacks"));
  Daemon on_gpu(dir, {.flags = {"--engine=cuda", "--check-config", "--shards=16",
                                "--engine-cpu=" + std::to_string(::sched_getcpu())},
                      .waits = false});
  CHECK(on_gpu.end(0) == 0);
  cpu_set_t allowed;
  REQUIRE(::sched_getaffinity(0, sizeof allowed, &allowed) == 0);
  if (!CPU_ISSET(0, &allowed) || !CPU_ISSET(1, &allowed)) {
    MESSAGE("pinning is not tried: it needs CPUs 0 and 1");
    return;
  }
  const Daemon pinned(dir, {.flags = {"--shards=2", "--engine-cpu=0"}});
  Counter(dir, "a").step();
  CHECK(eventually([&] {
    return cpus_of_threads(pinned, "shard-") == std::multiset<std::string>{"0", "1"};
  }));
}

// The next call is mostly another shard's than the one that frees the place, and both keep parking.
TEST_CASE("a worker with one place gets every shard's calls, one at a time") {
  Launch launch{.flags = {"--shards=4"}};
  SUBCASE("while the shards take turns") {}
  SUBCASE("while each has its thread") { launch.flags.emplace_back("--park-after-us=0"); }
  in_both_modes([&](const DaemonDir& dir) {
    constexpr int kCalls = 200;
    const Daemon daemon(dir, launch);
    Client owner = connect_with(dir, kJobs);
    for (int i = 0; i < kCalls; ++i) ask(owner, open(session_of(std::to_string(i)), owner.name("jobs")));
    Client worker(dir.socket());
    worker.submit(serve(worker.name("pool"), 1));
    std::set<uint64_t> runs;
    while (runs.size() < kCalls) {
      const Decision work = next_decision(worker);
      if ((work.flags & AGENTGPU_WORK) == 0) continue;
      REQUIRE(runs.insert(work.run).second);
      if (runs.size() % 2 == 0) REQUIRE(eventually([&] { return shown(dir.status()->parked) == 1; }));
      while (const std::optional<Decision> more = worker.wait(std::chrono::milliseconds(0)))
        REQUIRE((more->flags & AGENTGPU_WORK) == 0);
      worker.submit(answer(work, worker.name("done")));
    }
  });
}

TEST_CASE("a start that fails for want of a CPU or a port has dismissed no client") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir, {.flags = {"--shards=2"}});
  CheckedClient checked(dir, "a");
  checked.exchange();
  REQUIRE(daemon.end(SIGTERM) == 0);
  CHECK(Daemon(dir, {.flags = {"--shards=3", "--engine-cpu=1023"}, .waits = false}).end(0) == 1);
  const DaemonDir elsewhere;
  const Daemon holder(elsewhere, {.flags = {"--metrics=0"}});
  const std::string log = holder.log();
  const int port = std::stoi(log.substr(log.rfind(':', log.find("/metrics")) + 1));
  Daemon refused(dir, {.flags = {"--shards=3", "--metrics=" + std::to_string(port)}, .waits = false});
  CHECK(refused.end(0) == 1);
  CHECK(mentions(refused.log(), "cannot serve metrics"));
  const Daemon again(dir, {.flags = {"--shards=2"}});
  CHECK_NOTHROW(checked.exchange());
}

TEST_CASE("after a restart with another number of shards the sessions are there, and clients are told") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir, {.flags = {"--shards=2"}});
  CheckedClient checked(dir, "a");
  checked.exchange();
  daemon.launch.flags = {"--shards=3"};
  daemon.restart();
  CHECK(mentions(daemon.log(), "the number of shards has changed"));
  const uint32_t decided = checked.decided;
  CHECK_THROWS_WITH(checked.exchange(), doctest::Contains("number of shards"));
  Client observer(dir.socket());
  CheckedClient::audit(observer, "a", decided);
}

}  // namespace
}  // namespace agentgpu::test
