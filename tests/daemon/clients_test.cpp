// The client library against a real daemon.
#include <doctest/doctest.h>
#include <fmt/core.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "tests/daemon/support/agents.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;
using doctest::test_suite;

// Submits without reading, until both rings are full and the engine has parked. Returns how many.
int64_t fill_rings(const DaemonDir& dir, Counter& counter) {
  const Input input = counter.add_one();
  int64_t sent = 0;
  REQUIRE(eventually([&] {
    while (counter.client.submit({&input, 1}) == 1) ++sent;
    return sent > limits::kDecisionSlots && shown(dir.status()->parked) == 1;
  }));
  return sent;
}

TEST_CASE("a full ring is refused with its cause, and reading wakes the engine for the rest") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    Counter counter(dir, "a");
    int64_t sent = fill_rings(dir, counter);
    const Input input = counter.add_one();
    while (agentgpu_submit(counter.client.get(), &input, 1) == 1) ++sent;
    CHECK(std::string(agentgpu_last_error()) == "the input ring is full; read decisions and submit again");
    for (int64_t total = 1; total <= sent; ++total) REQUIRE(counter.next().values[0] == total);
  });
}

// The stalled client reads only at the end, so whatever waited for it would never finish.
TEST_CASE("while one client doesn't read for 5 s, others and timers go on" * test_suite("stalled_client")) {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    load("ticker.toml", kTicker, dir.socket());
    Counter stalled(dir, "stalled");
    const std::array last{Value{stalled.client.name("last"), 500}};
    stalled.client.submit(open(session_of("ticker"), stalled.client.name("ticker"), last));
    const int64_t sent = fill_rings(dir, stalled);

    const auto until = std::chrono::steady_clock::now() + 5s;
    for (int i = 0; std::chrono::steady_clock::now() < until; ++i) {
      Counter other(dir, fmt::format("other {}", i), 20);
      CHECK(other.next().status == AGENTGPU_TIMER);
      other.step();
    }
    Client observer(dir.socket());
    CHECK(eventually([&] {
      observer.submit(inspect(session_of("ticker")));
      return (observer.wait(kPatience).value().flags & AGENTGPU_FINAL) != 0;
    }));

    for (bool has_result = false; !has_result || stalled.total < sent;) {
      const Decision decision = stalled.next();
      has_result = has_result || (decision.flags & AGENTGPU_RESULT) != 0;
      if (decision.session.low == stalled.session.low) REQUIRE(decision.values[0] == ++stalled.total);
    }
  });
}

TEST_CASE("what a client submitted before it left takes effect") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    int64_t sent = 0;
    {
      Counter counter(dir, "a");
      sent = fill_rings(dir, counter);
    }
    REQUIRE(eventually([&] { return dir.clients() == 0; }));
    Client heir(dir.socket());
    heir.submit(resume(session_of("a")));
    CHECK(heir.wait(kPatience).value().values[0] == sent);
  });
}

TEST_CASE("clients come, are killed and load programs under load, and nothing leaks") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    Counter steady(dir, "steady");
    const size_t descriptors = daemon.descriptors();
    const Input input = steady.add_one();
    const auto has_opened = [&](int i) {
      steady.client.submit(inspect(session_of(std::to_string(i))));
      return steady.next().status == AGENTGPU_APPLIED;
    };
    for (int i = 0; i < 24; ++i) {
      const pid_t child = spawn([&] {
        load("p.toml", fmt::format("name = 'p'\nstart = 's'\nvars = {{ v = {} }}\n[states.s]", i),
             dir.socket());
        Client client(dir.socket());
        const Input own = open(session_of(std::to_string(i)), client.name("p"));
        while (client.submit({&own, 1}) == 1) {
        }
        return ::pause();
      });
      // Half are killed wherever they are, and half only once they have attached.
      for (int burst = 0; burst < i || (i % 2 == 0 && !has_opened(i)); ++burst) {
        REQUIRE(burst < 1'000'000);
        for (int k = 0; k < 100; ++k) steady.client.submit(input);
        for (int k = 0; k < 100; ++k) REQUIRE(steady.next().values[0] == ++steady.total);
      }
      ::kill(child, SIGKILL);
      CHECK(wait_for(child) == 128 + SIGKILL);
    }
    CHECK(eventually(
        [&] { return daemon.descriptors() <= descriptors && daemon.mappings("agentgpu-rings") == 1; }));
  });
}

TEST_CASE("the descriptor serves an event loop") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    Counter counter(dir, "a");
    pollfd watched{counter.client.fd(), POLLIN, 0};
    for (int64_t total = 1; total <= 200; ++total) {
      REQUIRE(counter.client.arm());
      counter.client.submit(counter.add_one());
      std::array<Decision, 1> buffer{};
      do {
        REQUIRE(::poll(&watched, 1, 60'000) == 1);
      } while (counter.client.arm());
      REQUIRE(counter.client.poll(buffer).size() == 1);
      CHECK(buffer[0].values[0] == total);
    }
    CHECK_FALSE(counter.client.wait(5ms).has_value());
    CHECK_FALSE(counter.client.wait(-5ms).has_value());
  });
}

TEST_CASE("bad keys and programs are refused with their cause") {
  const DaemonDir dir;
  CHECK_THROWS_WITH(Client{dir.socket()}, doctest::Contains("cannot reach a daemon"));
  const Daemon daemon(dir);
  CHECK_THROWS_WITH(session_of(""), doctest::Contains("1 to 200 bytes"));
  CHECK_THROWS_WITH(session_of(std::string(201, 'k')), doctest::Contains("1 to 200 bytes"));
  CHECK_THROWS_WITH(session_of("caf\xE9"), doctest::Contains("UTF-8"));
  CHECK_THROWS_WITH(load("p.toml", "name = 'p'\nstart = 'nowhere'\n[states.s]", dir.socket()),
                    doctest::Contains("p.toml:2:"));
  CHECK_THROWS_WITH(load("p.toml", std::string(2 << 20, '#'), dir.socket()), doctest::Contains("at most"));
  Counter(dir, "a").step();
}

// A sanitizer's run-time library makes system calls, and allocations, of its own.
#ifndef AGENTGPU_SANITIZED
size_t allocations = 0;

TEST_CASE("submit and poll make no system call and no allocation") {
  const DaemonDir dir;
  const Daemon daemon(dir, {.flags = {"--no-park"}});
  const pid_t child = spawn([&] {
    Counter counter(dir, "a");
    const Input input = counter.add_one();
    std::array<sock_filter, 4> only_exit{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
                                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)}};
    const sock_fprog program{only_exit.size(), only_exit.data()};
    ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) return 1;
    const size_t before = allocations;
    std::array<Decision, 64> buffer;
    for (size_t received = 0; received < 50'000; received += counter.client.poll(buffer).size()) {
      while (counter.client.submit({&input, 1}) == 1) {
      }
    }
    ::_exit(before > 0 && allocations == before ? 0 : 2);  // Disconnecting does make system calls.
  });
  CHECK(wait_for(child) == 0);
}
#endif

}  // namespace
}  // namespace agentgpu::test

#ifndef AGENTGPU_SANITIZED
// NOLINTBEGIN(bugprone-reserved-identifier,readability-*): glibc's way to stand in front of malloc.
extern "C" void* __libc_malloc(size_t bytes);
extern "C" __attribute__((visibility("default"))) void* malloc(size_t bytes) noexcept {
  std::atomic_ref(agentgpu::test::allocations).fetch_add(1, std::memory_order_relaxed);
  return __libc_malloc(bytes);
}
// NOLINTEND(bugprone-reserved-identifier,readability-*)
#endif
