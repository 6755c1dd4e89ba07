// Who sees which sessions and how much each may take: keys, listing, namespaces, quotas and fair turns.
#include <map>
#include <set>

#include "tests/device/rig.hpp"

namespace agentgpu::test {
namespace {

using Keys = std::multiset<std::string>;

Keys keys_of(const std::vector<Heard>& listed) {
  Keys keys;
  for (const Heard& one : listed) keys.insert(one.key_text);
  return keys;
}

// Differs for each number, if it is long enough, and along its length.
std::string key_of(uint64_t number, size_t bytes) {
  std::string key = std::to_string(number);
  while (key.size() < bytes) key += static_cast<char>('A' + (number + key.size()) % 58);
  return key.substr(0, bytes);
}

size_t count_applied(const std::vector<Heard>& heard) {
  return std::ranges::count(heard, AGENTGPU_APPLIED, &Heard::status);
}

TEST_CASE("keys of 1 to 200 bytes come back whole in work and listings, and no key as none") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kJobs);
    Channel& owner = rig.connect();
    Keys keys{"", std::string("z\0ü€😀", 11)};
    for (size_t bytes = 1; bytes <= limits::kKeyBytes; ++bytes) keys.insert(key_of(bytes, bytes));
    // The text follows the values, so it starts at several places of a slot.
    for (const std::string& key : keys) {
      if (key.empty()) {
        Rig::open(owner, 1, "jobs");
      } else if (key.size() % 3 == 0) {
        Rig::open_key(owner, key, "jobs");
      } else {
        Rig::open_key(owner, key, "jobs", {{"sum", key.size() % 3 == 1 ? 1 : INT64_MAX}});
      }
    }
    CHECK(count_applied(rig.drain(owner)) == keys.size());
    CHECK(keys_of(rig.list(owner)) == keys);
    Channel& worker = rig.connect();
    Rig::serve(worker, "pool", 1000);
    CHECK(keys_of(rig.jobs_of(worker)) == keys);
  });
}

TEST_CASE("an open that claims more key text than it has is refused") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& channel = rig.connect();
    shm::Segment& segment = rig.segment_of(channel);
    for (const uint16_t bytes : std::array<uint16_t, 4>{33, 200, 201, 0xFFFF}) {
      segment.inputs.at(segment.inputs.tail++) = {shm::InputKind::kOpen,        1,     0,      0,
                                                  channel.find_name("counter"), bytes, {bytes}};
      CHECK(rig.only(channel).reason == AGENTGPU_REASON_MALFORMED);
    }
    CHECK(rig.list(rig.connect()).empty());
  });
}

// The second open of each is a duplicate, and must not keep any room.
void open_twice(Rig& rig, Channel& channel, const Keys& keys) {
  for (const size_t applied : {keys.size(), size_t{0}}) {
    for (const std::string& key : keys) Rig::open_key(channel, key, "counter");
    REQUIRE(count_applied(rig.drain(channel)) == applied);
  }
}

void end_all(Rig& rig, Channel& channel, const Keys& keys, bool closes) {
  for (const std::string& key : keys) {
    const Session session = client::hash_key(key);
    Rig::submit(channel, closes ? close(session) : event(session, 0), closes ? "" : "finish");
  }
  rig.drain(channel);
}

TEST_CASE("the room of a key is used again after a close, an expiry or an eviction, whatever its length") {
  on_every_team([](TeamKind team) {
    constexpr uint64_t kSize = 100;
    Rig rig(team, {.sessions_max = kSize, .retention_ms = 10});
    Channel& channel = rig.connect();
    for (uint64_t lap = 0; lap < 30; ++lap) {
      Keys keys;
      for (uint64_t i = lap * kSize; i < (lap + 1) * kSize; ++i) {
        keys.insert(key_of(i, lap % 2 == 0 ? 200 - lap / 2 * 13 : 5 + i * 37 % 196));
      }
      open_twice(rig, channel, keys);
      REQUIRE(keys_of(rig.list(channel)) == keys);
      end_all(rig, channel, keys, lap % 3 == 0);
      if (lap % 3 == 1) rig.pass(10);
    }
    CHECK(rig.total(shm::kExpired) == 10 * kSize);
    CHECK(rig.total(shm::kEvicted) == 9 * kSize);
  });
}

TEST_CASE("a listing takes pages, and names each lasting session once while others come and go") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& owner = rig.connect();
    Keys keys;
    for (uint64_t i = 0; i < 1500; ++i) {
      Rig::open_key(owner, *keys.insert(key_of(i, 5 + i % 196)), i % 2 == 0 ? "counter" : "ticker");
      if (i % 500 == 499) rig.drain(owner);
    }
    uint64_t pages = 1;
    Keys listed = keys_of(rig.list(rig.connect(), false, [&] {
      Rig::open(owner, ++pages, "counter");
      Rig::submit(owner, close({pages - 3, 0}));
      rig.drain(owner);
    }));
    listed.erase("");
    CHECK(listed == keys);
    CHECK(pages > 1);
  });
}

TEST_CASE("a listing tells state and owner, can be narrowed to the ownerless, and takes nothing over") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& stayer = rig.connect();
    Channel& leaver = rig.connect();
    Rig::open_key(stayer, "owned", "counter");
    for (const char* key : {"left", "over", "taken"}) Rig::open_key(leaver, key, "counter");
    Rig::submit(leaver, event(client::hash_key("over"), 0), "finish");
    const uint64_t run = rig.only(stayer).run;
    rig.drain(leaver);
    rig.disconnect(leaver);
    Channel& viewer = rig.connect();  // It may have the leaver's port.
    rig.ask(stayer, resume(client::hash_key("taken")));

    std::map<std::string, std::string> seen;
    for (const Heard& one : rig.list(viewer)) {
      seen[one.key_text] =
          fmt::format("{}{}{}", state_of(viewer, one), one.has(AGENTGPU_OWNED) ? " owned" : "",
                      one.has(AGENTGPU_FINAL) ? " final" : "");
      CHECK((one.run == run) == (one.key_text == "owned"));
      CHECK(one.session.high == client::hash_key(one.key_text).high);
    }
    CHECK(seen == decltype(seen){{"owned", "counting owned"},
                                 {"left", "counting"},
                                 {"over", "done final"},
                                 {"taken", "counting owned"}});
    CHECK(keys_of(rig.list(viewer, true)) == Keys{"left", "over"});
  });
}

TEST_CASE("equal keys and program names in two namespaces don't meet") {
  on_every_team([](TeamKind team) {
    Rig rig({.engine = {.sessions_max = 1000}}, team);
    CHECK(rig.load(errand(1), "a").version == 1);
    CHECK(rig.load(errand(2), "b").version == 1);
    Channel& a = rig.connect("a");
    Channel& b = rig.connect("b");
    for (uint64_t id = 0; id < 300; ++id) {
      Rig::open(a, id, "errand", {{"number", 10}});
      Rig::open(b, id, "errand", {{"number", 20}});
      Rig::send(a, id, "finish");
    }
    for (const Heard& one : rig.drain(a)) REQUIRE((!one.has(AGENTGPU_FINAL) || one.values[0] == 1));
    CHECK(count_applied(rig.drain(b)) == 300);
    CHECK(rig.ask(a, close({7, 0})).status == AGENTGPU_APPLIED);
    const Heard result = rig.ask(b, event({7, 0}, 0), "finish");
    CHECK(result.values[0] == 2);
    CHECK(result.values[1] == 20);
    CHECK(rig.drain(a).empty());
  });
}

TEST_CASE("another namespace's sessions can't be reached or listed, from any cursor") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kCounter, "other");
    Channel& owner = rig.connect();
    for (uint64_t i = 0; i < 500; ++i) Rig::open_key(owner, key_of(i, 100), "counter");
    rig.drain(owner);
    Channel& stranger = rig.connect("other");
    const Session session = client::hash_key(key_of(1, 100));
    for (const Input& input : {resume(session), inspect(session), close(session), event(session, 0)}) {
      const char* name = input.kind == AGENTGPU_EVENT ? "finish" : "";
      CHECK(rig.ask(stranger, input, name).reason == AGENTGPU_REASON_NO_SESSION);
    }
    CHECK(rig.list(stranger).empty());
    for (int bit = 0; bit < 64; ++bit) {
      for (const uint64_t cursor : {uint64_t{1} << bit, UINT64_MAX >> bit})
        stranger.submit_query({.cursor = cursor});
      for (const Heard& one : rig.drain(stranger)) REQUIRE_FALSE(one.has(AGENTGPU_NOTICE));
    }
    Rig::open_key(stranger, "mine", "counter");
    rig.drain(stranger);
    CHECK(keys_of(rig.list(stranger)) == Keys{"mine"});
    CHECK(rig.list(owner).size() == 500);
  });
}

TEST_CASE("a catalog shows no name of another namespace, and no number reaches its programs or queues") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kJobs);
    rig.load("name = 'mine'\nstart = 'alone'\n[states.alone]", "other");
    Channel& stranger = rig.connect("other");
    for (const char* name : {"counter", "jobs", "pool", "total", "add", "working", "report"}) {
      CHECK(stranger.find_name(name) == 0);
    }
    CHECK(rig.connect().find_name("mine") == 0);
    for (Name name = 0; name < 200; ++name) {
      const std::array inputs{open(Session{name, 0}, name), serve(name, 1)};
      REQUIRE(stranger.submit(inputs) == 2);
    }
    CHECK(count_applied(rig.drain(stranger)) == 1);
  });
}

TEST_CASE("queues of one name in two namespaces don't meet") {
  on_every_team([](TeamKind team) {
    Rig rig({.engine = {.sessions_max = 100}}, team);
    for (const char* space : {"a", "b"}) rig.load(kJobs, space);
    Channel& worker_a = rig.connect("a");
    Rig::serve(worker_a, "pool", 10);
    Rig::open(rig.connect("a"), 1, "jobs", {{"copies", 2}});
    Rig::open(rig.connect("b"), 1, "jobs", {{"copies", 3}});
    CHECK(rig.jobs_of(worker_a).size() == 2);
    rig.disconnect(worker_a);
    Channel& worker_b = rig.connect("b");
    Rig::serve(worker_b, "pool", 10);
    const std::vector<Heard> jobs = rig.jobs_of(worker_b);
    CHECK(jobs.size() == 3);
    for (const Heard& job : jobs) CHECK_FALSE(job.has(AGENTGPU_REDELIVERED));
  });
}

// The namespace "tenant" may have 50 sessions, 2 clients and 2 versions.
core::Options with_quota() {
  return {.engine = {.sessions_max = 1000}, .quota_of = [](const std::string& space) {
            return space == "tenant" ? program::Quota{.sessions = 50, .clients = 2, .programs = 2}
                                     : program::Quota{};
          }};
}

TEST_CASE("a quota of sessions holds exactly, over all clients of its namespace and no others") {
  on_every_team([](TeamKind team) {
    Rig rig(with_quota(), team);
    for (const char* space : {"tenant", "free"}) rig.load(kCounter, space);
    const std::array tenants{&rig.connect("tenant"), &rig.connect("tenant")};
    Channel& free = rig.connect("free");
    for (uint64_t id = 0; id < 200; ++id) {
      Rig::open(*tenants.at(id % 2), id, "counter");
      Rig::open(free, id, "counter");
    }
    std::map<uint8_t, int> reasons;
    for (Channel* tenant : tenants) {
      for (const Heard& one : rig.drain(*tenant)) ++reasons[one.reason];
    }
    CHECK(reasons == std::map<uint8_t, int>{{AGENTGPU_REASON_NONE, 50}, {AGENTGPU_REASON_OVER_QUOTA, 150}});
    CHECK(count_applied(rig.drain(free)) == 200);
  });
}

TEST_CASE("a session leaves its quota once: when it is closed, or ends without being kept") {
  on_every_team([](TeamKind team) {
    Rig rig(with_quota(), team);
    rig.load(kCounter, "tenant");
    Channel& tenant = rig.connect("tenant");
    Input kept = open(Session{0, 0}, 0);
    kept.flags = AGENTGPU_KEEP;
    rig.ask(tenant, kept, "counter");
    // Of opens that come at once, any may be the ones to find no room.
    for (const uint64_t id : {1, 2, 3}) rig.ask(tenant, open(Session{id, 0}, 0), "counter");
    uint64_t next_id = 4;
    const auto room = [&] {
      rig.drain(tenant);
      for (int i = 0; i < 60; ++i) Rig::open(tenant, next_id++, "counter");
      return count_applied(rig.drain(tenant));
    };
    CHECK(room() == 46);
    CHECK(rig.ask(tenant, kept, "counter").status == AGENTGPU_DUPLICATE);
    for (const uint64_t id : {0, 1, 2}) Rig::send(tenant, id, "finish");
    CHECK(room() == 2);
    Rig::submit(tenant, close({1, 0}));
    rig.pass(3'600'000);
    CHECK(room() == 0);
    for (const uint64_t id : {0, 3}) Rig::submit(tenant, close({id, 0}));
    CHECK(room() == 2);
  });
}

TEST_CASE("quotas of clients and programs refuse by name, and only in their namespace") {
  Rig rig(with_quota(), TeamKind::kCpu);
  for (const int version : {1, 2, 2}) rig.load(errand(version), "tenant");
  CHECK_THROWS_WITH_AS(rig.load(kCounter, "tenant"), doctest::Contains("quota"), program::LibraryFull);
  CHECK_THROWS_WITH(rig.load(errand(3), "tenant"), doctest::Contains("quota"));
  for (const int version : {1, 2, 3}) CHECK(rig.load(errand(version), "free").is_new);

  const std::array tenants{&rig.connect("tenant"), &rig.connect("tenant")};
  CHECK_THROWS_WITH_AS(rig.connect("tenant"), doctest::Contains("quota"), std::length_error);
  for (int i = 0; i < 3; ++i) rig.connect("free");
  rig.disconnect(*tenants[0]);
  Channel& tenant = rig.connect("tenant");
  Rig::open(tenant, 1, "errand");
  Rig::send(tenant, 1, "finish");
  CHECK(rig.drain(tenant).back().values[0] == 2);
}

// Its open takes about twice as many operations as it has terms.
std::string program_of(int terms) {
  std::string sum = "v";
  for (int i = 0; i < terms; ++i) sum += fmt::format(" + v * {}", i + 2);
  return fmt::format(
      "name = 'p'\nstart = 's'\nvars = {{ v = 1 }}\nstates.s = {{ call = 'c', args = {{ a = '{}' }} }}", sum);
}

// Floods a namespace with opens, and counts those that run before a quiet client in another has had all
// of its own. Run numbers rise, so they tell the order.
size_t steps_ahead(TeamKind team, int terms, size_t flooders, uint64_t flood_each, uint64_t quiet_opens) {
  Rig rig({.engine = {.sessions_max = 30'000}}, team);
  rig.load(program_of(terms), "loud");
  rig.load(program_of(0), "quiet");
  std::vector<Channel*> loud;
  for (size_t i = 0; i < flooders; ++i) {
    loud.push_back(&rig.connect("loud"));
    for (uint64_t id = 0; id < flood_each; ++id) REQUIRE(Rig::open(*loud[i], i * flood_each + id, "p"));
  }
  Channel& quiet = rig.connect("quiet");
  for (uint64_t id = 0; id < quiet_opens; ++id) Rig::open(quiet, id, "p");
  const uint64_t last_run = std::ranges::max(rig.drain(quiet), {}, &Heard::run).run;
  size_t ahead = 0;
  for (Channel* channel : loud) {
    const std::vector<Heard> heard = rig.drain(*channel);
    REQUIRE(count_applied(heard) == flood_each);
    ahead += std::ranges::count_if(heard, [&](const Heard& one) { return one.run < last_run; });
  }
  return ahead;
}

TEST_CASE("a flood from one client or from many leaves another namespace its turn") {
  on_every_team([](TeamKind team) {
    CHECK(steps_ahead(team, 0, 1, 4000, 1) <= device::kStepsMax);
    CHECK(steps_ahead(team, 0, 1, 4000, 1000) <= 1000 + device::kStepsMax);
    // When a round can't hold them all, each gets the least share, twice if it is the one that fills a round.
    CHECK(steps_ahead(team, 0, 40, 300, 1) <= 40 * 2 * shm::kInputSlotsMax);
  });
}

TEST_CASE("a namespace with very long rules gets fewer steps in a round, and still all of them") {
  on_every_team([](TeamKind team) {
    // Within a round the order is free, so it takes several for the last not to matter.
    const size_t when_short = steps_ahead(team, 0, 1, 3000, 3000);
    const size_t when_long = steps_ahead(team, 3000, 1, 3000, 3000);
    CHECK(when_short >= 2500);
    CHECK(when_long <= when_short / 2);
    // However many clients it has. A GPU's round could afford a step for each of these.
    if (team == TeamKind::kCpu) CHECK(steps_ahead(team, 3000, 200, 2, 1) <= 100);
  });
}

}  // namespace
}  // namespace agentgpu::test
