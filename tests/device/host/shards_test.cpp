// What is particular to several shards. The other tests run on them too, by seed or by AGENTGPU_TEST_SHARDS.
#include <set>

#include "core/durable/state_tools.hpp"
#include "device/cpu/cpu_backend.hpp"
#include "tests/device/restart_fixture.hpp"

namespace agentgpu::test {
namespace {

constexpr uint32_t kThree = 3;

std::vector<uint64_t> ids_in(uint32_t shard, size_t count) {
  std::vector<uint64_t> ids;
  for (uint64_t id = 0; ids.size() < count; ++id) {
    if (shm::shard_of({id, 0}, kThree) == shard) ids.push_back(id);
  }
  return ids;
}

size_t count_refused(const std::vector<Heard>& heard, uint8_t reason) {
  return std::ranges::count(heard, reason, &Heard::reason);
}

class Trio : public Rig {
 public:
  explicit Trio(TeamKind team, uint32_t sessions_max = 6000)
      : Rig(team, {.sessions_max = sessions_max, .shards = kThree}) {
    load(kJobs);
  }

  Channel& owner = connect();
};

TEST_CASE("keys spread evenly over any number of shards, be they hashes or plain numbers") {
  for (uint32_t shards = 2; shards <= limits::kShards; ++shards) {
    std::vector<int> hashed(shards);
    std::vector<int> numbered(shards);
    for (uint64_t i = 0; i < uint64_t{2000} * shards; ++i) {
      const Session session = client::hash_key(std::to_string(i));
      ++hashed.at(shm::shard_of({session.low, session.high}, shards));
      ++numbered.at(shm::shard_of({i * shards, 0}, shards));
    }
    CHECK(std::ranges::max(hashed) < 2200);
    CHECK(std::ranges::max(numbered) < 2200);
  }
}

TEST_CASE("each shard has its share of the table, rounded up") {
  on_every_team([](TeamKind team) {
    Trio trio(team, 10);
    for (uint32_t shard = 0; shard < kThree; ++shard) {
      for (const uint64_t id : ids_in(shard, 6)) Rig::open(trio.owner, id, "counter");
      CHECK(count_refused(trio.drain(trio.owner), AGENTGPU_REASON_TABLE_FULL) == 2);
      CHECK(trio.counters(shard).totals[shm::kSessions] == 4);
    }
  });
}

TEST_CASE("each shard has its share of a quota, rounded up") {
  Rig rig({.engine = {.sessions_max = 100, .shards = kThree},
           .quota_of = [](const std::string&) { return program::Quota{.sessions = 4}; }},
          TeamKind::kCpu);
  rig.load(kCounter);
  Channel& owner = rig.connect();
  for (uint32_t shard = 0; shard < kThree; ++shard) {
    for (const uint64_t id : ids_in(shard, 5)) Rig::open(owner, id, "counter");
    CHECK(count_refused(rig.drain(owner), AGENTGPU_REASON_OVER_QUOTA) == 3);
  }
}

TEST_CASE("an open in another shard's ring is refused") {
  on_every_team([](TeamKind team) {
    Trio trio(team);
    Rig::open(trio.owner, ids_in(0, 1)[0], "counter");
    trio.segment_of(trio.owner, 0).inputs.at(shm::kFirstPosition).words[0] = ids_in(1, 1)[0];
    CHECK(trio.only(trio.owner).reason == AGENTGPU_REASON_MALFORMED);
  });
}

TEST_CASE("one full ring holds up only its own keys, and a serve goes into all rings or none") {
  Trio trio(TeamKind::kCpu);
  const uint64_t crowded = ids_in(1, 1)[0];
  size_t sent = 0;
  while (Rig::submit(trio.owner, resume({crowded, 0}))) ++sent;
  CHECK(sent == limits::kInputSlots);
  CHECK_FALSE(Rig::serve(trio.owner, "pool", 1));
  CHECK(trio.segment_of(trio.owner, 0).inputs.tail == shm::kFirstPosition);
  CHECK(Rig::submit(trio.owner, resume({ids_in(2, 1)[0], 0})));
  CHECK(trio.drain(trio.owner).size() == sent + 1);
}

TEST_CASE("each serve gets one decision, in order") {
  on_every_team([](TeamKind team) {
    Trio trio(team);
    for (uint32_t tag = 0; tag < 40; ++tag) {
      Input input = agentgpu::serve(0, tag);
      input.tag = tag;
      Rig::submit(trio.owner, input, tag % 3 == 0 ? "counter" : "pool");
    }
    const std::vector<Heard> heard = trio.drain(trio.owner);
    REQUIRE(heard.size() == 40);
    for (uint32_t tag = 0; tag < 40; ++tag) {
      CHECK(heard.at(tag).tag == tag);
      CHECK(heard.at(tag).flags == 0);
      CHECK(heard.at(tag).status == (tag % 3 == 0 ? AGENTGPU_REFUSED : AGENTGPU_APPLIED));
    }
  });
}

TEST_CASE("a serve's decision comes before the work that it brings, and after what came before it") {
  for (uint32_t shard = 0; shard < kThree; ++shard) {
    Trio trio(TeamKind::kCpu);
    Rig::open(trio.owner, ids_in(shard, 1)[0], "jobs", {{"copies", 5}});
    Channel& worker = trio.connect();
    for (const uint32_t capacity : {4, 0}) {
      Rig::serve(worker, "pool", capacity);
      trio.run();
    }
    std::string order;
    for (const Heard& heard : trio.drain(worker)) order += heard.has(AGENTGPU_WORK) ? 'w' : 's';
    CHECK(order == "swwwws");
  }
}

TEST_CASE("a worker's capacity holds over all shards, and they take turns at it") {
  on_every_team([](TeamKind team) {
    Trio trio(team);
    for (uint32_t shard = 0; shard < kThree; ++shard)
      Rig::open(trio.owner, ids_in(shard, 1)[0], "jobs", {{"copies", 20}});
    Channel& worker = trio.connect();
    Rig::serve(worker, "pool", 1);
    std::vector<uint64_t> served;
    for (int i = 0; i < 12; ++i) {
      const std::vector<Heard> jobs = trio.jobs_of(worker);
      REQUIRE(jobs.size() == 1);
      served.push_back(jobs[0].session.low);
      Rig::finish_job(worker, jobs[0]);
    }
    for (auto turn = served.begin(); turn + kThree <= served.end(); ++turn)
      CHECK(std::set(turn, turn + kThree).size() == kThree);

    Rig::serve(worker, "pool", 100);
    CHECK(trio.jobs_of(worker).size() == 48);
  });
}

TEST_CASE("a watch is answered once and sees every shard, and a listing's pages go through all") {
  on_every_team([](TeamKind team) {
    Trio trio(team);
    Channel& watcher = trio.connect();
    REQUIRE(watcher.submit_query({.is_watch = true}));
    CHECK(trio.only(watcher).status == AGENTGPU_APPLIED);
    for (uint64_t id = 0; id < 400; ++id) Rig::open(trio.owner, id, "counter");
    trio.drain(trio.owner);
    for (const std::vector<Heard>& seen : {trio.drain(watcher), trio.list(trio.owner)}) {
      std::set<uint64_t> ids;
      for (const Heard& one : seen) CHECK(ids.insert(one.session.low).second);
      CHECK(ids.size() == 400);
    }
    REQUIRE(trio.owner.submit_query({.cursor = shm::first_cursor_of(kThree)}));
    CHECK(trio.only(trio.owner).run == 0);
  });
}

// Two teams that do nothing but report, so that work can fall exactly after the order to park.
class Reporters final : public device::HostBackend {
 public:
  explicit Reporters(bool works_late) : works_late_(works_late) {}

  [[nodiscard]] std::string_view name() const override { return "reporters"; }

  void run(std::span<const device::Shard> shards, std::span<device::Control> controls,
           device::RoundObserver& watcher) override {
    for (const device::Shard& shard : shards) {
      watcher.watch(shm::monotonic_ns(), false);
      CHECK(controls[0].commands == 0);  // This one has yet to report.
      shard.control->is_quiet = 1;
      shard.control->next_due_ns = device::kNever;
    }
    watcher.watch(shm::monotonic_ns(), false);
    for (const device::Control& control : controls) CHECK(control.commands == device::Control::kPark);
    if (works_late_) ++shards[1].counters->totals[shm::kRounds];
  }

 private:
  bool works_late_;
};

TEST_CASE("shards park only when all are quiet, and run again at once if one worked after that") {
  for (const bool works_late : {false, true}) {
    device::Engine engine(std::make_unique<Reporters>(works_late),
                          {.sessions_max = 2, .park_after_ns = 0, .shards = 2});
    device::NoObserver watcher;
    // The second time, what they reported in the first must not count.
    for (int i = 0; i < 2; ++i) CHECK(engine.run(watcher) == (works_late ? 0 : device::kNever));
  }
}

// Two teams that note their commands at each launch. The second may want to go on after its turn.
class TurnTakers final : public device::HostBackend {
 public:
  TurnTakers(bool wants_more, std::vector<uint32_t>& commands)
      : wants_more_(wants_more), commands_(commands) {}

  [[nodiscard]] std::string_view name() const override { return "turn takers"; }

  void run(std::span<const device::Shard> /*shards*/, std::span<device::Control> controls,
           device::RoundObserver& /*watcher*/) override {
    commands_.push_back(controls[0].commands);
    controls[0].is_quiet = 1;
    controls[1].is_quiet = wants_more_ ? 0 : 1;
  }

 private:
  bool wants_more_;
  std::vector<uint32_t>& commands_;
};

TEST_CASE("shards first take a turn, and are launched to stay only if one wants to go on") {
  for (const bool wants_more : {false, true}) {
    std::vector<uint32_t> commands;
    device::Engine engine(std::make_unique<TurnTakers>(wants_more, commands),
                          {.sessions_max = 2, .shards = 2});
    device::NoObserver watcher;
    engine.run(watcher);
    std::vector<uint32_t> expected{device::Control::kPark};
    if (wants_more) expected.push_back(0);
    CHECK(commands == expected);
  }
}

TEST_CASE("a journal opens whole with any number of shards, and its clients connect anew") {
  on_every_team([](TeamKind team) {
    constexpr uint64_t kEach = 30;
    Lives lives(team, {kCounter, kJobs}, {.slack_bytes = 0, .images_min = 4});
    lives.reshard(1);
    Channel& first = lives.connect();
    for (uint64_t id = 0; id < kEach; ++id) {
      Lives::open(first, id, "counter", {{"ring_ms", 1000}});
      Lives::open(first, kEach + id, "jobs");
    }
    Lives::serve(first, "pool", 100);
    std::set<uint64_t> runs;
    for (const Heard& job : lives.jobs_of(first)) runs.insert(job.run);
    REQUIRE(runs.size() == kEach);

    int64_t total = 0;
    Channel* channel = nullptr;
    for (const uint32_t shards : {3, 2, 3, 1, 4}) {
      CAPTURE(shards);
      CHECK(core::verify(lives.disk()).clients == 1);
      lives.reshard(shards);
      CHECK(lives.runtime().dismissed_clients() == 1);
      CHECK(lives.runtime().away().empty());
      channel = &lives.connect();
      ++total;
      for (uint64_t id = 0; id < kEach; ++id) {
        Lives::submit(*channel, resume({id, 0}));
        Lives::send(*channel, id, "add", {{"a", 1}});
        Lives::open(*channel, 100 * total + id, "counter");
      }
      for (const Heard& heard : lives.drain(*channel)) {
        REQUIRE(heard.status == AGENTGPU_APPLIED);
        if (heard.session.low >= kEach) CHECK(runs.insert(heard.run).second);
      }
      for (uint64_t id = 0; id < kEach; ++id) CHECK(lives.ask(*channel, inspect({id, 0})).values[0] == total);
      Lives::serve(*channel, "pool", 100);
      const std::vector<Heard> jobs = lives.jobs_of(*channel);
      CHECK(jobs.size() == kEach);
      for (const Heard& job : jobs) CHECK(job.has(AGENTGPU_REDELIVERED));
    }
    lives.jump_to(1000);
    CHECK(lives.drain(*channel).size() == kEach);
  });
}

constexpr std::string_view kBrief = R"(
name = "brief"
start = "running"
events = { poke = [], end = [] }
states.running = { rules = [{ on = "poke", goto = "running" }, { on = "end", goto = "over" }] }
states.over = { final = true }
)";

TEST_CASE("where a shard's share is too small, its oldest final sessions give way") {
  constexpr size_t kShare = 667;
  constexpr size_t kEnded = 100;
  constexpr size_t kExcess = 33;
  const std::vector<uint64_t> ids = ids_in(0, kShare + kExcess + 1);
  for (const bool ends_first : {true, false}) {
    CAPTURE(ends_first);
    Lives lives(TeamKind::kCpu, {kBrief});
    lives.reshard(1);
    Channel& owner = lives.connect();
    const auto open_some = [&](size_t from, size_t to) {
      for (size_t i = from; i < to; ++i) Lives::open(owner, ids[i], "brief");
      lives.drain(owner);
    };
    open_some(0, ends_first ? kEnded : kShare + kExcess);
    for (size_t i = 0; i < kEnded; ++i) {
      lives.jump_to(static_cast<int64_t>(i));
      Lives::send(owner, ids[i], "end");
      lives.drain(owner);
    }
    if (ends_first) open_some(kEnded, kShare + kExcess);

    // They stay away, also where there would be room.
    for (const auto& [shards, giving_way] : {std::pair{kThree, kExcess}, {1, 0}, {kThree, 0}}) {
      lives.reshard(shards);
      CHECK(lives.runtime().evicted_finals() == giving_way);
      Channel& channel = lives.connect();
      for (size_t i = 0; i < kShare + kExcess; ++i) {
        const Heard heard = lives.ask(channel, inspect({ids[i], 0}));
        REQUIRE((heard.status == AGENTGPU_REFUSED) == (i < kExcess));
        REQUIRE(heard.has(AGENTGPU_FINAL) == (i >= kExcess && i < kEnded));
      }
    }
    Channel& channel = lives.connect();
    Lives::open(channel, ids.back(), "brief");
    CHECK(lives.only(channel).status == AGENTGPU_APPLIED);
    CHECK(lives.ask(channel, inspect({ids[kExcess], 0})).status == AGENTGPU_REFUSED);
  }
}

TEST_CASE("a result that its owner had no room for does not give way to a new number of shards") {
  const std::vector<uint64_t> ids = ids_in(0, 700);
  Lives lives(TeamKind::kCpu, {kBrief});
  lives.reshard(1);
  Channel& owner = lives.connect();
  Channel& other = lives.connect();
  for (const uint64_t id : ids) Lives::open(owner, id, "brief");
  lives.drain(owner);
  const auto send_all = [&](const char* event) {
    for (const uint64_t id : ids) Lives::send(other, id, event);
    lives.drain(other);
  };
  for (size_t notices = 0; notices < limits::kDecisionSlots; notices += ids.size()) send_all("poke");
  send_all("end");
  CHECK_THROWS_WITH(lives.reshard(kThree), doctest::Contains("raise --max-sessions"));
}

TEST_CASE("a journal opens after the version of a session that gave way has been freed") {
  constexpr size_t kShare = 667;
  const std::vector<uint64_t> ids = ids_in(0, kShare + 1);
  Lives lives(TeamKind::kCpu, {kBrief, kCounter});
  lives.reshard(1);
  Channel& owner = lives.connect();
  for (const uint64_t id : ids) Lives::open(owner, id, id == ids.front() ? "brief" : "counter");
  Lives::send(owner, ids.front(), "end");
  lives.drain(owner);
  lives.unload("brief");

  lives.reshard(kThree);
  REQUIRE(lives.runtime().free_unused() == 1);
  lives.run();
  lives.reshard(kThree);
  CHECK(lives.runtime().recovered_sessions() == kShare);
}

TEST_CASE("a journal with more sessions for one shard than that holds is refused, and loses none") {
  Lives lives(TeamKind::kCpu, {kCounter});
  lives.reshard(1);
  Channel& owner = lives.connect();
  for (const uint64_t id : ids_in(0, 700)) Lives::open(owner, id, "counter");
  lives.drain(owner);
  CHECK_THROWS_WITH(
      lives.reshard(kThree),
      "the journal needs room for more than 667 sessions in one of 3 shards; raise --max-sessions");
  lives.reshard(1);
  CHECK(lives.runtime().recovered_sessions() == 700);
  CHECK(lives.runtime().away().size() == 1);
}

}  // namespace
}  // namespace agentgpu::test
