// What an operator is shown: listings, watches and the census.
#include <map>
#include <set>

#include "tests/device/restart_fixture.hpp"
#include "tests/oracle/rng.hpp"

namespace agentgpu::test {
namespace {

using Texts = std::multiset<std::string>;

// All that a listing found, a page at a time.
Texts found_by(Rig& rig, Channel& channel, client::Query query) {
  Texts keys;
  do {
    REQUIRE(channel.submit_query(query));
    const std::vector<Heard> page = rig.drain(channel);
    REQUIRE_FALSE(page.back().has(AGENTGPU_NOTICE));
    REQUIRE(page.back().call == page.size() - 1);
    REQUIRE((page.size() > 1 || query.cursor == 0));
    REQUIRE((page.size() - 1 == query.limit || page.back().run == 0));
    for (size_t i = 0; i + 1 < page.size(); ++i) keys.insert(page[i].key_text);
    query.cursor = page.back().run;
  } while (query.cursor != 0);
  return keys;
}

TEST_CASE("a listing finds what fits all of its terms, once, whatever the page's size") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kJobs);
    Channel& reader = rig.connect();
    Channel& leaver = rig.connect();
    const auto key = [](int i) { return fmt::format("a-key-of-two-pieces-{}", i); };
    for (int i = 0; i < 900; ++i) {
      if (i == 600) rig.pass(1000);
      Channel& owner = i % 5 == 0 ? leaver : reader;
      Rig::open_key(owner, key(i), i % 3 == 0 ? "jobs" : "counter");
      if (i % 3 == 1) Rig::submit(owner, event(client::hash_key(key(i)), 0), "finish");
      if (i % 100 == 99) rig.drain(reader), rig.drain(leaver);
    }
    rig.disconnect(leaver);

    const auto check = [&](client::Query query, auto fits) {
      Texts wanted;
      for (int i = 0; i < 900; ++i) {
        if (fits(i)) wanted.insert(key(i));
      }
      CHECK(found_by(rig, reader, query) == wanted);
      query.limit = 150;
      CHECK(found_by(rig, reader, query) == wanted);
      query.only_counts = true;
      REQUIRE(reader.submit_query(query));
      CHECK(rig.only(reader).call == wanted.size());
    };
    const Name counter = reader.find_name("counter");
    check({}, [](int) { return true; });
    check({.program = counter}, [](int i) { return i % 3 != 0; });
    check({.state = reader.find_name("done")}, [](int i) { return i % 3 == 1; });
    check({.age_min_ms = 1000}, [](int i) { return i < 600; });
    check({.age_max_ms = 999}, [](int i) { return i >= 600; });
    check({.prefix = "a-key-of-two-pieces-77"}, [](int i) { return i == 77 || i / 10 == 77; });
    check({.prefix = "a-key-of-two-pieces-777-"}, [](int) { return false; });
    check({.program = counter, .age_min_ms = 5, .is_ownerless = true},
          [](int i) { return i % 3 != 0 && i < 600 && i % 5 == 0; });
  });
}

TEST_CASE("a listing of many slices finds each session once, in crowded rounds and in empty ones") {
  on_every_team([](TeamKind team) {
    constexpr uint64_t kSessions = 12'000;
    Rig rig(team);
    Channel& owner = rig.connect();
    Channel& reader = rig.connect();
    for (uint64_t id = 0; id < kSessions; ++id) {
      Rig::open(owner, id, "counter");
      if (id % 1000 == 999) rig.drain(owner);
    }
    for (uint64_t id = 0; id < 1000; ++id) Rig::send(owner, id, "add");
    uint64_t found = 0;
    client::Query query{.only_counts = true};
    do {
      REQUIRE(reader.submit_query(query));
      const Heard end = rig.only(reader);
      found += end.call;
      query.cursor = end.run;
    } while (query.cursor != 0);
    CHECK(found == kSessions);
  });
}

TEST_CASE("a listing that isn't read holds up no step, and goes on when it is") {
  Rig rig(TeamKind::kCpu);
  Channel& owner = rig.connect();
  for (uint64_t id = 0; id < 9000; ++id) {
    Rig::open(owner, id, "counter");
    if (id % 1000 == 999) rig.drain(owner);
  }
  Channel& stalled = rig.connect();
  REQUIRE(stalled.submit_query({}));
  rig.run();
  CHECK(rig.ask(owner, event({1, 0}, 0), "add").status == AGENTGPU_APPLIED);
  CHECK(rig.list(owner).size() == 9000);
  REQUIRE(stalled.submit_query({}));
  const std::vector<Heard> heard = rig.drain(stalled);
  CHECK(std::ranges::count(heard, AGENTGPU_REFUSED, &Heard::status) == 1);
  CHECK(heard.back().call == 9000);
}

TEST_CASE("a watch sees each step of its own namespace, with its cause") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kCounter, "other");
    Channel& owner = rig.connect();
    std::array watchers{&rig.connect(), &rig.connect(), &rig.connect("other")};
    watchers[0]->submit_query({.is_watch = true});
    watchers[1]->submit_query({.is_watch = true, .session = {2, 0}});
    watchers[2]->submit_query({.is_watch = true});
    for (Channel* watcher : watchers) REQUIRE(rig.only(*watcher).status == AGENTGPU_APPLIED);

    Channel& watcher = *watchers[0];
    const auto seen = [&] {
      const Heard heard = rig.only(watcher);
      const client::Match& match = watcher.match();
      return fmt::format("{} {} {} {}>{} {}", static_cast<int>(match.step.cause),
                         watcher.name_text(match.step.name), heard.status, watcher.name_text(match.from),
                         state_of(watcher, heard), heard.call);
    };
    Rig::open(owner, 1, "counter", {{"ring_ms", 5}});
    CHECK(seen() == "1 counter 0 >counting 1");
    rig.pass(5);
    CHECK(seen() == "6  1 counting>rung 2");
    Rig::send(owner, 1, "finish");
    CHECK(seen() == "2 finish 0 rung>done 0");
    Rig::send(owner, 1, "add");
    CHECK(seen() == "2 add 3 done>done 0");
    Rig::submit(owner, inspect({1, 0}));
    Rig::submit(owner, close({1, 0}));
    CHECK(seen() == "4  0 done>done 0");
    Rig::send(owner, 2, "add");
    CHECK(seen() == "2 add 5 > 0");
    CHECK(watcher.match().step.reason == shm::Reason::kNoSession);
    CHECK(rig.only(*watchers[1]).session.low == 2);
    CHECK(rig.drain(*watchers[2]).empty());
  });
}

TEST_CASE("a watch that isn't read holds up no step, and is told of the gap") {
  Rig rig(TeamKind::kShuffled);
  Channel& owner = rig.connect();
  Channel& watcher = rig.connect();
  watcher.submit_query({.is_watch = true});
  rig.only(watcher);
  constexpr uint64_t kSteps = 6000;
  for (uint64_t id = 0; id < kSteps; ++id) {
    Rig::open(owner, id, "counter");
    if (id % 1000 == 999) REQUIRE(rig.drain(owner).size() == 1000);
  }
  const size_t shown = rig.drain(watcher).size();
  CHECK((shown > 1000 && shown < kSteps));
  CHECK(watcher.match().gaps == 0);
  Rig::send(owner, 1, "add");
  rig.only(watcher);
  CHECK(watcher.match().gaps == 1);
}

TEST_CASE("a namespace has only so many watches, and one that leaves makes room") {
  Rig rig(TeamKind::kCpu);
  const auto watch = [&](Channel& channel) {
    channel.submit_query({.is_watch = true});
    return rig.only(channel).status;
  };
  Channel& first = rig.connect();
  CHECK(watch(first) == AGENTGPU_APPLIED);
  for (uint32_t i = 1; i < limits::kWatchesInSpace; ++i) CHECK(watch(rig.connect()) == AGENTGPU_APPLIED);
  CHECK(watch(rig.connect()) == AGENTGPU_REFUSED);
  CHECK(watch(rig.connect("other")) == AGENTGPU_APPLIED);
  rig.disconnect(first);
  CHECK(watch(rig.connect()) == AGENTGPU_APPLIED);
}

TEST_CASE("the census agrees with a look at every session, whatever happens, and after a restart") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {kCounter, kTicker, kApproval, kJobs});
    constexpr std::array kPrograms{"counter", "ticker", "approval", "jobs"};
    constexpr std::array kEvents{"add", "finish", "approve", "again"};
    constexpr uint64_t kKeys = 40;
    Channel& owner = lives.connect();
    oracle::Rng rng(7);
    for (int64_t ms = 0; ms < 4000; ms += 400) {
      for (int i = 0; i < 50; ++i) {
        const uint64_t id = rng.below(kKeys);
        if (rng.below(2) == 0) Lives::open(owner, id, kPrograms[id % 4]);
        if (id % 8 == 0) Lives::open(owner, id + 4, "counter", {{"ring_ms", 500}});
        if (id % 8 == 1) Lives::open(owner, id + 4, "ticker", {{"last", 2}});
        if (id % 8 == 3) Lives::open(owner, id + 4, "jobs", {{"copies", 3}, {"limit_ms", 700}});
        Lives::send(owner, rng.below(kKeys), kEvents[rng.below(4)]);
        if (rng.below(4) == 0) Lives::submit(owner, close({rng.below(kKeys), 0}));
      }
      lives.drain(owner);
      ms % 1200 == 0 ? lives.restart_at(ms + 400) : lives.jump_to(ms + 400);
      lives.drain(owner);

      std::array<uint32_t, 4> sessions{};
      std::array<uint32_t, 4> finals{};
      uint64_t timers = 0;
      uint32_t waiting = 0;
      for (uint64_t id = 0; id < kKeys; ++id) {
        const Heard seen = lives.ask(owner, inspect({id, 0}));
        if (seen.inspection == nullptr) continue;
        ++sessions[id % 4];
        finals[id % 4] += seen.has(AGENTGPU_FINAL) ? 1 : 0;
        timers += seen.inspection->timeout_in_ms >= 0 || seen.inspection->deadline_in_ms >= 0 ? 1 : 0;
        waiting += seen.inspection->queue != 0 ? seen.count : 0;
      }
      for (const shm::Counters& shard : lives.runtime().counters()) {
        for (size_t i = 0; i < sessions.size(); ++i) {
          sessions[i] -= shard.census.versions[i].sessions;
          finals[i] -= shard.census.versions[i].finals;
        }
        timers -= shard.totals[shm::kTimers];
        waiting -= shard.census.waiting[1];
      }
      CHECK(sessions == std::array<uint32_t, 4>{});
      CHECK(finals == std::array<uint32_t, 4>{});
      CHECK(timers == 0);
      CHECK(waiting == 0);
    }
  });
}

TEST_CASE("a queue's count of waiting copies follows its workers") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kJobs);
    const uint32_t& waiting = rig.counters().census.waiting[1];
    Rig::open(rig.connect(), 1, "jobs", {{"copies", 10}});
    Channel& worker = rig.connect();
    Rig::serve(worker, "pool", 4);
    const std::vector<Heard> jobs = rig.jobs_of(worker);
    CHECK(waiting == 6);
    Rig::finish_job(worker, jobs.at(0));
    rig.drain(worker);
    CHECK(waiting == 5);
    rig.disconnect(worker);
    rig.run();
    CHECK(waiting == 9);
    Channel& next = rig.connect();
    Rig::serve(next, "pool", 100);
    CHECK(rig.jobs_of(next).size() == 9);
    CHECK(waiting == 0);
  });
}

}  // namespace
}  // namespace agentgpu::test
