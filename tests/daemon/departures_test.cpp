// Clients that die, fork, or share a process id.
#include <doctest/doctest.h>
#include <fmt/core.h>
#include <sched.h>

#include <cstring>
#include <fstream>
#include <random>
#include <thread>

#include "client/channel.hpp"
#include "tests/daemon/support/agents.hpp"
#include "tests/device/programs.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;
using doctest::test_suite;

// Takes three slots, and adds 0 only if all of them are right.
std::vector<Value> balanced_fields(Client& client) {
  std::vector<Value> fields;
  for (const char* name : {"a", "b", "c", "d", "e", "f", "g", "h"}) {
    const auto rank = static_cast<int64_t>(fields.size());
    fields.push_back({client.name(name), (rank < 4 ? rank + 1 : 3 - rank) * (int64_t{1} << 50)});
  }
  return fields;
}

// Dies with its second input written up to some byte, and not yet published.
int die_mid_write(const DaemonDir& dir, const Input& input, size_t written_bytes) {
  RawClient raw(dir);
  raw.attach();
  client::Channel channel(raw.segments, *raw.catalog);
  REQUIRE(channel.submit({&input, 1}) == 1);
  auto& ring = raw.segments[shm::shard_of({input.session.low, input.session.high},
                                          static_cast<uint32_t>(raw.segments.size()))]
                   .inputs;
  std::memcpy(&ring.at(ring.tail), &ring.at(0), written_bytes);
  shm::ring_bell(raw.connection.fd());
  return ::raise(SIGKILL);
}

[[noreturn]] void submit_for_ever(Client& client, const Input& input) {
  const std::vector<Input> burst(20, input);
  for (std::array<Decision, 20> buffer;;) {
    if (client.submit(burst) == 0 || client.poll(buffer).empty()) std::this_thread::yield();
  }
}

// Of three victims, one dies mid-write, one wherever its loop has got to, and one while it connects.
void kill_a_victim(const DaemonDir& dir, const Input& input, std::mt19937& random, int number) {
  const std::chrono::microseconds delay(random() % 1000);
  if (number % 3 == 0) {
    const size_t written_bytes = 1 + random() % (3 * sizeof(shm::InputSlot) - 1);
    REQUIRE(wait_for(spawn([&] { return die_mid_write(dir, input, written_bytes); })) == 128 + SIGKILL);
    return;
  }
  Child victim([&](const Child::Pause& pause) {
    if (number % 3 == 1) pause();
    Client client(dir.socket());
    if (number % 3 == 2) pause();
    submit_for_ever(client, input);
  });
  victim.release();
  std::this_thread::sleep_for(delay);
  REQUIRE_FALSE(victim.has_ended());
}

void churn(const DaemonDir& dir) {
  constexpr size_t kSteady = 19;
  const Daemon daemon(dir, {.slack_kb = 1024});
  std::vector<CheckedClient> steady;
  steady.reserve(kSteady);
  for (size_t i = 0; i < kSteady; ++i) steady.emplace_back(dir, std::to_string(i));
  Client& observer = steady[0].client;
  const std::vector<Value> fields = balanced_fields(observer);
  const Input input = event(session_of("shared"), observer.name("add"), fields);
  Counter(dir, "shared").step();

  std::mt19937 random(1);
  const auto replace_victims = [&](int count, uint32_t inputs_each) {
    for (int number = 0; number < count; ++number) {
      for (CheckedClient& checked : steady) checked.top_up(inputs_each);
      kill_a_victim(dir, input, random, number);
      for (CheckedClient& checked : steady) checked.settle();
    }
    REQUIRE(eventually([&] { return daemon.mappings("agentgpu-rings") == kSteady; }));
  };
  // Until every ring has gone round, memory grows by right.
  replace_victims(kIsSanitized ? 3 : 30, 300);
  const size_t descriptors = daemon.descriptors();
  const size_t mappings = daemon.mappings();
  const size_t resident_bytes = daemon.resident_bytes();

  replace_victims(scaled(1000, 60), 4);
  CHECK(eventually([&] { return daemon.descriptors() <= descriptors; }));
  CHECK(eventually([&] { return dir.client_locks() == (dir.is_durable() ? kSteady : 0); }));
  if (!kIsSanitized) {  // Their allocators hold freed memory back, and report leaks themselves.
    CHECK(daemon.mappings() <= mappings + 4);
    CHECK(daemon.resident_bytes() <= resident_bytes + (4 << 20));
  }
  CHECK(total_of(observer, "shared") == 1);
  CHECK(ask(observer, resume(input.session)).call > static_cast<uint32_t>(scaled(1000, 60) / 3));
}

TEST_CASE("of 20 clients one is killed mid-write 1,000 times: the rest lose nothing, and nothing leaks" *
          test_suite("churn")) {
  in_both_modes(churn);
}

// On the client that it has inherited, with the names that its parent looked up.
void count_alone(Counter& inherited, int64_t first_total, const Child::Pause& pause) {
  Client& client = inherited.client;
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);) REQUIRE(line.find("agentgpu-rings") == line.npos);
  pause();
  const std::string key = std::to_string(first_total);
  inherited.session = session_of(key);
  inherited.total = first_total;
  const std::array vars{Value{client.name("total"), first_total}};
  REQUIRE(ask(client, open(key, client.name("counter"), vars)).values[0] == first_total);
  for (int i = 0; i < 100; ++i) inherited.step();
  REQUIRE_FALSE(client.wait(1ms).has_value());
  const Client disconnected = std::move(client);
}

TEST_CASE("four forked children submit on the inherited client: no replies cross, and the parent goes on") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    Counter parent(dir, "parent");
    parent.client.submit(parent.add_one());  // Its decision is unread when the children start.
    std::deque<Child> children;
    for (int64_t i = 1; i <= 4; ++i) {
      children.emplace_back([&](const Child::Pause& pause) { count_alone(parent, 1000 * i, pause); });
    }
    for (Child& child : children) child.release();
    CHECK(parent.next().values[0] == ++parent.total);
    for (int i = 0; i < 100; ++i) parent.step();
    for (Child& child : children) child.finish();

    REQUIRE(eventually([&] { return dir.clients() == 1; }));
    CHECK(is_owned(parent.client, "parent"));
    for (int64_t i = 1; i <= 4; ++i)
      CHECK(total_of(parent.client, std::to_string(1000 * i)) == 1000 * i + 100);
    parent.step();
  });
}

TEST_CASE("a forked child does not keep its dead parent's sessions owned, nor through a restart") {
  for (const auto& [mode, restarts] :
       {std::pair{Mode::kInMemory, false}, {Mode::kDurable, false}, {Mode::kDurable, true}}) {
    CAPTURE(restarts);
    const DaemonDir dir(mode);
    Daemon daemon(dir);
    Child parent([&](const Child::Pause& pause) {
      const Counter counter(dir, "a");
      if (::fork() != 0) ::pause();
      for (;;) pause();  // The turns are now its child's, which never calls the library.
    });
    if (restarts) daemon.kill();
    parent.kill();
    if (restarts) daemon.start();
    Client observer(dir.socket());
    CHECK(eventually([&] { return !is_owned(observer, "a"); }));
    parent.take_turn();
  }
}

// Without root's rights it takes a user namespace too.
bool unshare_pids() { return ::unshare(CLONE_NEWPID) == 0 || ::unshare(CLONE_NEWUSER | CLONE_NEWPID) == 0; }

// Steps a counter at each turn, as process 1 of a namespace.
Child start_as_first_process(const DaemonDir& dir, const std::string& key) {
  return Child([&](const Child::Pause& pause) {
    REQUIRE(unshare_pids());
    spawn([&]() -> int {
      REQUIRE(::getpid() == 1);
      for (Counter counter(dir, key);; counter.step()) pause();
    });
    ::pause();
  });
}

TEST_CASE("of two clients that are both process 1, only the one that ends is cleaned up" *
          test_suite("pid_namespaces")) {
  if (wait_for(spawn([] { return unshare_pids() ? 0 : 1; })) != 0)
    skip("PID namespaces are not allowed here");
  in_both_modes([](const DaemonDir& dir) {
    Daemon daemon(dir);
    Child stayer = start_as_first_process(dir, "stayer");
    Client observer(dir.socket());
    for (const bool restarts : {false, true}) {
      if (restarts && !dir.is_durable()) break;
      const std::string key = restarts ? "gone while down" : "gone";
      Child leaver = start_as_first_process(dir, key);
      CHECK(is_owned(observer, key));
      if (restarts) daemon.kill();
      leaver.kill();
      if (restarts) daemon.start();
      CHECK(eventually([&] { return !is_owned(observer, key); }));
      CHECK(is_owned(observer, "stayer"));
      stayer.take_turn();
    }
  });
}

// Takes one job, pauses, and answers it.
Child start_worker(const DaemonDir& dir) {
  return Child([&](const Child::Pause& pause) {
    Client client(dir.socket());
    REQUIRE(ask(client, serve(client.name("pool"), 1)).status == AGENTGPU_APPLIED);
    const Decision job = next_decision(client);
    REQUIRE((job.flags & (AGENTGPU_WORK | AGENTGPU_REDELIVERED)) == AGENTGPU_WORK);
    pause();
    REQUIRE(ask(client, answer(job, client.name("done"))).status == AGENTGPU_APPLIED);
  });
}

void post_job(Client& owner, std::string_view key) {
  const std::array vars{Value{owner.name("limit_ms"), 900'000}};
  REQUIRE(ask(owner, open(key, owner.name("jobs"), vars)).status == AGENTGPU_APPLIED);
}

void check_inherits_only(Client& heir, std::string_view key) {
  REQUIRE(ask(heir, serve(heir.name("pool"), 10)).status == AGENTGPU_APPLIED);
  const Decision job = next_decision(heir);
  CHECK(key_of(job) == key);
  CHECK((job.flags & AGENTGPU_REDELIVERED) != 0);
  CHECK_FALSE(heir.wait(500ms).has_value());  // Several times what it takes to notice a death.
}

TEST_CASE("a killed worker's call goes to another, and a silent worker keeps its own") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    Client owner = connect_with(dir, kJobs);
    post_job(owner, "kept");
    Child silent = start_worker(dir);
    post_job(owner, "dropped");
    start_worker(dir).kill();
    Client heir(dir.socket());
    check_inherits_only(heir, "dropped");
    silent.finish();
  });
}

TEST_CASE("a worker that makes no library call keeps its call through restarts, until it answers or dies") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Client owner = connect_with(dir, kJobs);
  post_job(owner, "kept");
  Child silent = start_worker(dir);
  post_job(owner, "dropped");
  Child doomed = start_worker(dir);
  daemon.restart(SIGKILL);
  daemon.restart(SIGTERM);
  CHECK(eventually([&] { return shown(dir.status()->journal.away_clients) == 3; }));
  doomed.kill();
  Client heir(dir.socket());
  check_inherits_only(heir, "dropped");
  silent.finish();
  CHECK(owner.text(next_decision(owner).state) == "resting");
  CHECK_FALSE(heir.wait(1ms).has_value());
}

}  // namespace
}  // namespace agentgpu::test
