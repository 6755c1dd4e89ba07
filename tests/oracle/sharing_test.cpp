// The oracle's amounts and claims on small cases with known answers, and what the audit and the scenarios
// catch.
#include <doctest/doctest.h>

#include <map>
#include <string>

#include "tests/oracle/audit.hpp"
#include "tests/oracle/reader.hpp"
#include "tests/oracle/scenario.hpp"

namespace oracle {
namespace {

constexpr const char* kShelf = R"(
name = "shelf"
start = "open"
shares = true
vars = { total = 10 }
events = { resize = ["total"] }
rules = [{ on = "wake" }, { on = "resize", set = { total = "event.total" } }]

[[states.open.rules]]
when = "free != total - used - held || !places"
set = { free = "total - used - held", places = 1000, most = 100 }
goto = "open"
)";

constexpr const char* kOrder = R"(
name = "order"
start = "placed"
needs = [{ amount = "a", size = "n", used = "used_a" }, { amount = "b", size = "n", used = "used_b" }]
vars = { a = 0, b = 0, n = 0, used_a = 0, used_b = 0 }
events = { use = ["n"] }
states.placed = {}
rules = [{ on = "wake" }, { on = "use", set = { used_a = "event.n", released = 1 } }]
)";

std::map<std::string, Audited> audited_in(const World& world) {
  std::map<std::string, Audited> sessions;
  for (const auto& [key, session] : world.sessions())
    sessions[key] = {session.program, world.inspect(key).value(), amount_of(session.run)};
  return sessions;
}

struct Shop {
  Shop() {
    world.load(read_program(kShelf));
    world.load(read_program(kOrder));
    for (const char* name : {"x", "y"}) send(name, Kind::kOpen, "shelf");
  }

  static std::string key(const std::string& name) { return kSharedPrefix + name; }

  void send(const std::string& name, Kind kind, const char* what = "", std::vector<NamedValue> values = {}) {
    world.apply(sender, {.kind = kind, .session = key(name), .name = what, .values = std::move(values)});
  }
  void order(const std::string& name, int64_t size, int64_t a, int64_t b = 0) {
    send(name, Kind::kOpen, "order", {{"n", size}, {"a", a}, {"b", b}});
  }
  void resize(const std::string& name, int64_t total) {
    send(name, Kind::kEvent, "resize", {{"total", total}});
  }
  [[nodiscard]] int64_t value(const std::string& name, const char* var) const {
    return world.sessions().at(key(name)).vars.at(var);
  }

  const int64_t x = amount_of(1);
  const int64_t y = amount_of(2);
  Client sender = 0;
  World world{100};
};

TEST_CASE_FIXTURE(Shop, "a claim waits behind an older one, but only at the amount that blocks it") {
  order("first", 6, x);
  order("both", 6, x, y);
  order("small", 1, x);
  order("other", 1, y);
  CHECK(value("both", "granted") + value("small", "granted") == 0);
  CHECK(value("other", "granted") == 1);
  CHECK(value("x", "wanted") == 6);
  CHECK(value("y", "wanted") == 0);
  CHECK(value("y", "waiting") == 1);

  send("first", Kind::kEvent, "use", {{"n", 3}});
  CHECK(value("x", "used") == 3);
  CHECK(value("x", "held") == 7);
  CHECK(value("y", "holders") == 2);
}

TEST_CASE_FIXTURE(Shop, "a claim is denied by its first need that can't be met") {
  order("large", 101, 0, y);
  order("twice", 1, x, x);
  order("unknown", 101, 7, y);
  order("waiting", 11, x, y);
  CHECK(value("waiting", "denied") == 0);
  send("x", Kind::kClose);
  CHECK(value("large", "denied") == 2);
  CHECK(value("twice", "denied") == 2);
  CHECK(value("unknown", "denied") == -1);
  CHECK(value("waiting", "denied") == -1);
  CHECK(value("y", "waiting") == 0);
}

TEST_CASE_FIXTURE(Shop, "after three moves a claim keeps its places") {
  resize("x", 0);
  order("both", 5, x, y);
  for (const bool to_y : {true, false, true, false}) {
    CHECK(value(to_y ? "y" : "x", "wanted") == 0);
    resize(to_y ? "y" : "x", 0);
    resize(to_y ? "x" : "y", 10);
  }
  CHECK(value("x", "wanted") == 5);
  CHECK(value("y", "wanted") == 5);
}

TEST_CASE_FIXTURE(Shop, "an owner that goes gives up its place in line, but not what it holds") {
  sender = 1;
  order("holder", 10, x);
  order("waiter", 1, x);
  world.disconnect(1);
  CHECK(value("waiter", "released") == 1);
  CHECK(value("holder", "owned") == 0);
  CHECK(value("x", "held") == 10);
  send("holder", Kind::kResume);
  CHECK(value("holder", "owned") == 1);
}

TEST_CASE_FIXTURE(Shop, "the audit finds each kind of fault") {
  order("holder", 6, x);
  order("leader", 6, x);
  order("follower", 1, x);
  CHECK(audit(audited_in(world)) == 2);
  const auto check_found = [this](const char* name, const char* var, int64_t wrong, const char* message) {
    auto sessions = audited_in(world);
    sessions.at(key(name)).inspection.vars.at(var) = wrong;
    CHECK_THROWS_WITH(audit(sessions), doctest::Contains(message));
  };
  check_found("x", "held", 7, "sum of what claims hold");
  check_found("x", "holders", 2, "miscounted its holders");
  check_found("x", "waiting", 1, "miscounted those that wait");
  check_found("x", "free", 6, "nothing blocks it");
  check_found("x", "wanted", 9, "nobody wants");
  check_found("follower", "granted", 1, "passed an older claim");
  check_found("holder", "used_a", 1, "kept its use");
  check_found("holder", "owned", 0, "wrong about its owner");
}

TEST_CASE("scenarios of sharing reach every outcome, pass the audit, and seldom end early") {
  constexpr uint64_t kSteps = 2000;
  std::map<std::string, uint64_t> counts;
  int complete = 0;
  for (uint64_t seed = 1; seed <= 20; ++seed) {
    Scenario scenario(seed, kSteps, {.traffic = Traffic::kSharing});
    for (int count = 1; const auto action = scenario.next(); ++count) {
      for (const Delivery& delivery : action->expected)
        counts["not shared"] += delivery.decision.reason == Reason::kNotShared ? 1 : 0;
      if (count % 16 == 0) REQUIRE_NOTHROW(audit(audited_in(scenario.world())));
    }
    complete += scenario.steps_done() >= kSteps ? 1 : 0;
    const Tally& tally = scenario.world().tally();
    counts["granted at once"] += tally.granted_at_once;
    counts["granted later"] += tally.granted_later;
    counts["denied at once"] += tally.denied_at_once;
    counts["denied later"] += tally.denied_later;
    counts["denied as gone"] += tally.denied_as_gone;
    counts["follower"] += tally.followers;
    counts["blocked by an older claim"] += tally.blocked_by_older;
    counts["waits at several"] += tally.waits_at_several;
    counts["waiter orphaned"] += tally.waiters_orphaned;
    counts["other orphaned"] += tally.others_orphaned;
    counts["refund"] += tally.refunds;
  }
  for (const auto& count : counts) {
    INFO(count.first);
    CHECK(count.second >= 5);
  }
  CHECK(complete >= 15);
}

}  // namespace
}  // namespace oracle
