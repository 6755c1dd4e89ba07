// Sessions that need an owner and have none: how they come about, and how they are found and counted.
#include <set>

#include "tests/device/restart_fixture.hpp"

namespace agentgpu::test {
namespace {

using Ids = std::set<uint64_t>;

template <typename Runner>
Ids orphans_in(Runner& runner, Channel& channel) {
  Ids ids;
  client::Query query{.is_orphan = true};
  do {
    REQUIRE(channel.submit_query(query));
    const std::vector<Heard> page = runner.drain(channel);
    for (size_t i = 0; i + 1 < page.size(); ++i) ids.insert(page[i].session.low);
    query.cursor = page.back().run;
  } while (query.cursor != 0);
  return ids;
}

bool has_news_of_orphans(Rig& rig, Channel& channel) {
  uint32_t found = 0;
  client::Query query{.only_news = true};
  do {
    REQUIRE(channel.submit_query(query));
    const Heard end = rig.only(channel);
    found += end.call;
    query.cursor = end.run;
  } while (query.cursor != 0);
  return found > 0;
}

TEST_CASE("a call that its owner hands back is new to the next, and one that it has started is not") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kApproval);
    Channel& owner = rig.connect();
    Channel& heir = rig.connect();
    for (uint64_t id = 1; id <= 4; ++id) Rig::open(owner, id, "approval");
    rig.drain(owner);
    rig.ask(heir, event({4, 0}, 0), "approve");  // Its owner is sent call 2, and has not read that.

    CHECK(rig.ask(heir, disown({1, 0}, 1)).status == AGENTGPU_IGNORED);
    for (const Input& input : {disown({1, 0}, 1), disown({2, 0}, 2), disown({3, 0}), disown({4, 0}, 2)})
      Rig::submit(owner, input);
    for (const Heard& heard : rig.drain(owner)) CHECK(heard.status == AGENTGPU_APPLIED);
    CHECK(rig.ask(owner, disown({2, 0}, 1)).status == AGENTGPU_IGNORED);
    CHECK(rig.ask(owner, disown({5, 0})).reason == AGENTGPU_REASON_NO_SESSION);

    for (uint64_t id = 1; id <= 4; ++id) {
      const Heard taken = rig.ask(heir, resume_if_ownerless({id, 0}));
      CHECK(taken.has(AGENTGPU_CALL));
      CHECK(taken.has(AGENTGPU_REDELIVERED) == (id == 2 || id == 3));
    }
    rig.pass(1000);
    CHECK(rig.drain(owner).empty());
  });
}

TEST_CASE("an orphan has a call for its owner that is not idle, or a result that is kept") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    for (const std::string& text :
         {std::string(kApproval), std::string(kPatient), std::string(kJobs), errand(1)})
      rig.load(text);
    Channel& owner = rig.connect();
    Channel& reader = rig.connect();
    for (uint64_t id = 1; id <= 6; ++id) Rig::open(owner, id, "approval");
    Rig::open(owner, 7, "patient");
    Rig::open(owner, 8, "jobs");
    Rig::open(owner, 9, "errand");
    Input kept = open(Session{10, 0}, 0);
    kept.flags = AGENTGPU_KEEP;
    Rig::submit(owner, kept, "errand");
    for (const uint64_t id : {9, 10}) Rig::send(owner, id, "finish");
    for (uint64_t id = 2; id <= 5; ++id) Rig::submit(owner, idle({id, 0}, 1));
    Rig::submit(owner, idle({3, 0}, 0));
    Rig::submit(owner, resume({4, 0}));
    for (const uint64_t id : {5, 6}) Rig::send(owner, id, "approve");
    Rig::submit(owner, idle({6, 0}, 1));  // Too late.
    rig.drain(owner);
    CHECK(rig.ask(reader, idle({1, 0}, 1)).status == AGENTGPU_IGNORED);
    CHECK(orphans_in(rig, reader).empty());
    CHECK(rig.ask(reader, inspect({2, 0})).inspection->idle == 1);
    CHECK(rig.ask(reader, inspect({3, 0})).inspection->idle == 0);

    rig.disconnect(owner);
    CHECK(orphans_in(rig, reader) == Ids{1, 3, 4, 5, 6, 10});
    rig.pass(5);
    rig.ask(reader, event({2, 0}, 0), "approve");
    CHECK(orphans_in(rig, reader) == Ids{1, 2, 3, 4, 5, 6, 7, 10});
  });
}

TEST_CASE("a client hears once of each thing that can make an orphan, and of nothing else") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kApproval);
    Channel& owner = rig.connect();
    Channel& reader = rig.connect();
    const auto check_news = [&] {
      CHECK(has_news_of_orphans(rig, reader));
      CHECK_FALSE(has_news_of_orphans(rig, reader));
    };
    has_news_of_orphans(rig, reader);
    for (uint64_t id = 1; id <= 3; ++id) Rig::open(owner, id, "approval");
    Rig::send(owner, 3, "approve");
    rig.drain(owner);
    rig.connect();
    CHECK_FALSE(has_news_of_orphans(rig, reader));

    rig.ask(owner, disown({1, 0}));
    check_news();
    rig.disconnect(owner);
    check_news();
    rig.ask(reader, event({1, 0}, 0), "approve");
    check_news();
    rig.pass(1000);
    check_news();
  });
}

TEST_CASE("an idle mark, and a call that was handed back, outlast a restart") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {kApproval});
    Channel& owner = lives.connect();
    Channel& heir = lives.connect();
    for (uint64_t id = 1; id <= 3; ++id) Lives::open(owner, id, "approval");
    for (const uint64_t id : {1, 2}) Lives::submit(owner, idle({id, 0}, 1));
    for (uint64_t id = 1; id <= 3; ++id) Lives::submit(owner, disown({id, 0}, 1));
    lives.drain(owner);
    lives.ask(heir, event({2, 0}, 0), "approve");

    lives.restart_at(1);
    CHECK(orphans_in(lives, heir) == Ids{2, 3});
    const Heard taken = lives.ask(heir, resume_if_ownerless({3, 0}));
    CHECK((taken.has(AGENTGPU_CALL) && !taken.has(AGENTGPU_REDELIVERED)));
  });
}

TEST_CASE("orphans are counted when the host asks, without a round if there can be none") {
  on_every_team([](TeamKind team) {
    constexpr uint32_t kSessions = 1500;
    Lives lives(team, {kApproval});
    Channel& owner = lives.connect();
    device::Engine& engine = lives.runtime().engine();
    const auto count = [&] {
      engine.count_orphans();
      lives.run();
      std::pair<uint32_t, uint64_t> orphans_and_rounds;
      for (const shm::Counters& shard : engine.counters()) {
        for (const shm::Census::Version& one : shard.census.versions) orphans_and_rounds.first += one.orphans;
        orphans_and_rounds.second += shard.totals[shm::kRounds];
      }
      return orphans_and_rounds;
    };
    const auto for_every_third = [&](Input (*make)(Session)) {
      for (uint64_t id = 0; id < kSessions; id += 3) Lives::submit(owner, make({id, 0}));
      lives.drain(owner);
    };
    for (uint64_t id = 0; id < kSessions; ++id) Lives::open(owner, id, "approval");
    lives.drain(owner);
    CHECK(count().first == 0);
    for_every_third([](Session session) { return disown(session); });
    CHECK(count().first == kSessions / 3);
    CHECK(count().first == kSessions / 3);
    for_every_third(resume);
    const auto none = count();
    CHECK(none.first == 0);
    CHECK(count() == none);
  });
}

}  // namespace
}  // namespace agentgpu::test
