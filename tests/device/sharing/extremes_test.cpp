// Amounts and claims at the limits of their numbers, and of a round's page of the journal.
#include <fmt/core.h>

#include "core/durable/state_tools.hpp"
#include "tests/device/sharing/market.hpp"
#include "tests/journal/simulated_disk.hpp"

namespace agentgpu::test {
namespace {

TEST_CASE("a claim waits if its size would overflow what is held") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Market market(rig);
    const int64_t rate = market.open("rate", "rate", {});
    CHECK(market.claim("small", {{"amount_1", rate}, {"size_1", 5}}) == "granted");
    CHECK(market.claim("huge", {{"amount_1", rate}, {"size_1", INT64_MAX}}) == "waiting");
    market.close("small");
    CHECK(market.state("huge") == "granted");
    market.close("huge");
    CHECK(market.value("rate", "tokens") == 0);
  });
}

TEST_CASE("a claim that is resumed between the loss of its owner and its wake does not wait for ever") {
  on_every_team([](TeamKind team) {
    // Claims that lapse fill the next rounds' room for timers, so that inputs overtake wakes.
    constexpr uint64_t kLapsing = 2 * device::kStepsMax;
    Rig rig(team, {.sessions_max = 20'000});
    Market market(rig);
    const int64_t rate = market.open("rate", "rate", {{"concurrent", 1}});
    for (const char* name : {"holder", "late"}) market.claim(name, {{"amount_1", rate}});
    Channel& crowd = rig.connect();
    for (uint64_t id = 1; id <= kLapsing; ++id) {
      const std::string key = market.key_of(fmt::format("lapsing {}", id));
      REQUIRE(Rig::open_key(crowd, key, "claim", {{"hold_ms", 1}}));
      if (id % 500 == 0) rig.drain(crowd);
    }
    rig.drain(crowd);
    rig.skip_to_ns(rig.next_due_ns());
    rig.disconnect(*std::exchange(market.spender, nullptr));
    REQUIRE(Rig::submit(*market.keeper, resume(client::hash_key(market.key_of("late")))));
    market.hear();
    CHECK(market.inspect("late") == "withdrawn");
  });
}

// As large as an amount's record can be: all the vars, and a call with all the args and copies.
std::string widest_amount() {
  std::string text = R"(
name = "wide"
start = "open"
shares = true
rules = [{ on = "wake" }]
states.open.call = "idle"
states.open.count = 256
states.open.args = { a = 1, b = 2, c = 3, d = 4, e = 5, f = 6, g = 7, h = 8 }
)";
  for (uint32_t i = 0; i < limits::kSharingVars; ++i) text += fmt::format("vars.v{} = {}\n", i, INT64_MAX);
  return text;
}

// Rules that are long would make a round take fewer steps.
std::string plainest_claim() {
  std::string text = "name = 'claim'\nstart = 'open'\nstates.open = {}\nrules = [{ on = 'wake' }]\n";
  std::string needs;
  for (uint32_t n = 1; n <= limits::kNeeds; ++n) {
    text += fmt::format("vars.amount_{0} = 0\nvars.used_{0} = 0\n", n);
    needs += fmt::format("{{ amount = 'amount_{0}', size = 'size', used = 'used_{0}' }},", n);
  }
  return fmt::format("{}vars.size = 0\nneeds = [{}]", text, needs);
}

TEST_CASE("the journal has room for a round in which every step and every grant changes six amounts") {
  constexpr uint32_t kClaims = device::kStepsMax + device::kSerialWorkMax;
  // The wakes that follow grants leave room for fewer closes.
  uint32_t grants = 0;
  SUBCASE("with closes alone") {}
  SUBCASE("with grants too") { grants = device::kSerialWorkMax; }
  on_every_team([&](TeamKind team) {
    SimulatedDisk disk(1);
    const core::Options options{.engine = {.sessions_max = 10'000}};
    std::optional<Rig> rig(std::in_place, options, team, &disk);
    rig->load(widest_amount());
    rig->load(plainest_claim());
    Channel& owner = rig->connect();
    Channel& latecomer = rig->connect();
    const auto key_of = [](uint32_t claim, const auto& part) {
      return fmt::format("{}{}/{}", shm::kSharedPrefix, claim, part);
    };
    const auto open_claim = [&](Channel& channel, uint32_t claim, std::span<const Heard> amounts) {
      const auto run = [&](size_t need) {
        return static_cast<int64_t>(amounts[claim * limits::kNeeds + need].run);
      };
      REQUIRE(Rig::open_key(channel, key_of(claim, "claim"), "claim",
                            {{"amount_1", run(0)},
                             {"amount_2", run(1)},
                             {"amount_3", run(2)},
                             {"amount_4", run(3)},
                             {"amount_5", run(4)},
                             {"amount_6", run(5)}}));
    };
    std::vector<Heard> amounts;
    for (uint32_t i = 0; i < kClaims * limits::kNeeds; ++i) {
      REQUIRE(Rig::open_key(owner, key_of(i / limits::kNeeds, i % limits::kNeeds), "wide", {{"places", 1}}));
      if ((i + 1) % kClaims == 0) std::ranges::copy(rig->drain(owner), std::back_inserter(amounts));
    }
    std::ranges::sort(amounts, {}, &Heard::run);
    for (uint32_t claim = 0; claim < device::kStepsMax; ++claim) {
      open_claim(owner, claim, amounts);
      if (claim % 256 == 255) rig->drain(owner);
    }

    // Closes of no session fill the round that takes these opens. The next grants them, and closes the
    // others.
    for (uint32_t claim = device::kStepsMax; claim < device::kStepsMax + grants; ++claim)
      open_claim(latecomer, claim, amounts);
    const auto close_claims = [&](uint32_t first) {
      for (uint32_t claim = first; claim < first + device::kStepsMax; ++claim)
        REQUIRE(Rig::submit(owner, close(client::hash_key(key_of(claim, "claim")))));
    };
    if (grants > 0) close_claims(kClaims);
    close_claims(0);
    const auto is_timer = [](const Heard& heard) { return heard.status == AGENTGPU_TIMER; };
    rig->drain(owner);
    CHECK(std::ranges::count_if(rig->drain(latecomer), is_timer) == grants);

    rig.reset();
    CHECK(core::verify(disk).sessions == amounts.size() + grants);
  });
}

}  // namespace
}  // namespace agentgpu::test
