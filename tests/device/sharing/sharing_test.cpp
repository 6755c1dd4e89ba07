// Claims on shared amounts, on every team.
#include <fmt/core.h>

#include <set>

#include "tests/device/sharing/market.hpp"

namespace agentgpu::test {
namespace {

using Names = std::vector<std::string>;

template <typename Test>
void in_every_market(Test test) {
  on_every_team([&](TeamKind team) {
    Rig rig(team);
    Market market(rig);
    test(rig, market);
  });
}

TEST_CASE("claims are granted in order, and a small one doesn't pass a large one") {
  in_every_market([](Rig&, auto& market) {
    const int64_t team = market.open("team", "budget", {{"total", 1000}});
    CHECK(market.claim("a", {{"amount_1", team}, {"size_1", 600}}) == "granted");
    CHECK(market.claim("b", {{"amount_1", team}, {"size_1", 600}}) == "waiting");
    CHECK(market.claim("c", {{"amount_2", team}, {"size_2", 1}}) == "waiting");
    market.send("team", "reserve", {{"amount", 1}});
    CHECK(market.value("team", "ticket") == 0);
    market.send("a", "settle", {{"used_1", 100}});
    CHECK(std::ranges::is_permutation(market.grants, Names{"a", "b", "c"}));
    CHECK((market.value("team", "spent") == 100 && market.value("team", "held") == 601));
  });
}

TEST_CASE("thousands of claims wait without a step, and are served in order") {
  in_every_market([](Rig& rig, auto& market) {
    const int64_t team = market.open("team", "budget", {{"total", 10}});
    market.claim("first", {{"amount_1", team}, {"size_1", 10}});
    Names expected{"first"};
    for (int i = 0; i < 2000; ++i) {
      expected.push_back(fmt::format("c{}", i));
      market.submit_open(*market.spender, expected.back(), "claim", {{"amount_1", team}, {"size_1", 1}});
      if (i % 500 == 499) market.hear();
    }
    CHECK(rig.next_due_ns() == device::kNever);
    market.close("first");
    CHECK(market.grants.size() == 11);
    // Those of one round are told in any order.
    for (int64_t total = 110; total <= 2010; total += 100) {
      market.send("team", "resize", {{"total", total}});
      const int64_t granted = std::min<int64_t>(total + 1, std::ssize(expected));
      CHECK(std::multiset(market.grants.begin(), market.grants.end()) ==
            std::multiset(expected.begin(), expected.begin() + granted));
    }
    CHECK(market.value("team", "held") == 2000);
  });
}

TEST_CASE("a claim holds nothing until it can have all, and blocks only the amount that it waits at") {
  in_every_market([](Rig&, auto& market) {
    const int64_t rate = market.open("rate", "rate", {{"concurrent", 2}});
    const int64_t busy = market.open("busy", "budget", {{"total", 5}});
    const int64_t calm = market.open("calm", "budget", {{"total", 50}});
    const auto claim = [&](const char* name, int64_t budget) {
      return market.claim(name, {{"amount_1", budget}, {"size_1", 5}, {"amount_2", rate}});
    };
    CHECK(claim("busy 1", busy) == "granted");
    CHECK(claim("busy 2", busy) == "waiting");
    CHECK(claim("calm 1", calm) == "granted");
    CHECK(claim("calm 2", calm) == "waiting");
    CHECK(market.value("calm", "held") == 5);
    market.close("calm 1");
    CHECK(market.state("calm 2") == "granted");
    CHECK(claim("calm 3", calm) == "waiting");
    market.close("busy 1");
    CHECK(market.grants == Names{"busy 1", "calm 1", "calm 2", "busy 2"});
  });
}

TEST_CASE("two amounts that are always busy don't pass over a claim on both") {
  in_every_market([](Rig&, auto& market) {
    const std::array amounts{market.open("x", "budget", {{"total", 1}}),
                             market.open("y", "budget", {{"total", 1}})};
    const auto name_of = [](int turn) { return fmt::format("single {}", turn); };
    const auto claim = [&](int turn) {
      market.claim(name_of(turn), {{"amount_1", amounts.at(turn % 2)}, {"size_1", 1}});
    };
    claim(0);
    claim(1);
    market.claim("both", {{"amount_1", amounts[0]}, {"size_1", 1}, {"amount_2", amounts[1]}, {"size_2", 1}});
    int turn = 0;
    for (; turn < 20 && market.state("both") == "waiting"; ++turn) {
      claim(turn + 2);
      market.close(name_of(turn));
    }
    CHECK(turn == 5);
  });
}

TEST_CASE("a claim that can never be met is denied, at once or when its turn comes") {
  in_every_market([](Rig& rig, auto& market) {
    const int64_t team = market.open("team", "budget", {{"total", 10}});
    const auto is_denied = [&](const char* name, int64_t need, int64_t gone) {
      return market.state(name) == "denied" && market.value(name, "need") == need &&
             market.value(name, "gone") == gone;
    };
    for (const char* name : {"a", "b", "c"}) market.claim(name, {{"amount_1", team}, {"size_1", 6}});
    market.claim("large", {{"amount_1", team}, {"size_1", 11}});
    market.claim("twice", {{"amount_1", team}, {"amount_3", team}});
    market.claim("unknown", {{"amount_1", team}, {"amount_2", team + 1000}});
    CHECK((is_denied("large", 1, 0) && is_denied("twice", 3, 0) && is_denied("unknown", 2, 1)));
    market.send("a", "settle", {{"used_1", 5}});
    CHECK((is_denied("b", 1, 0) && is_denied("c", 1, 0)));

    Channel& stranger = rig.connect("other");
    rig.load(program::preset("claim").value(), "other");
    market.submit_open(stranger, "foreign", "claim", {{"amount_1", team}, {"size_1", 1}});
    CHECK(state_of(stranger, rig.drain(stranger).back()) == "denied");
    REQUIRE(Rig::open_key(stranger, "no prefix", "claim"));
    CHECK(rig.only(stranger).reason == AGENTGPU_REASON_NOT_SHARED);
    REQUIRE(Rig::open_key(stranger, market.key_of("cheat"), "claim", {{"granted", 1}}));
    CHECK(rig.only(stranger).reason == AGENTGPU_REASON_UNKNOWN_VAR);
  });
}

TEST_CASE("the claims on a dropped amount are denied, and don't touch one that takes its key") {
  in_every_market([](Rig&, auto& market) {
    const int64_t team = market.open("team", "budget", {{"total", 1}});
    for (const char* name : {"holder", "a", "b"}) market.claim(name, {{"amount_1", team}, {"size_1", 1}});
    market.claim("c", {{"amount_2", team}, {"size_2", 1}});
    market.close("team");
    for (const char* name : {"a", "b", "c"}) CHECK(market.value(name, "gone") == 1);
    market.open("team", "budget", {{"total", 1}});
    market.send("holder", "settle", {{"used_1", 1}});
    market.inspect("team");
    CHECK((market.value("team", "spent") == 0 && market.value("team", "held") == 0));
  });
}

TEST_CASE("a holder that dies frees its place, but a call that it had sent stays charged") {
  in_every_market([](Rig& rig, auto& market) {
    const int64_t team = market.open("team", "budget", {{"total", 100}});
    const int64_t rate = market.open("rate", "rate", {{"concurrent", 2}});
    const Rig::Values needs{{"amount_1", team}, {"size_1", 30}, {"amount_2", rate}};
    for (const char* name : {"sent", "unsent", "queued"}) market.claim(name, needs);
    market.send("sent", "send");
    Channel& dying = *std::exchange(market.spender, &rig.connect());
    CHECK(market.claim("survivor", needs) == "waiting");
    rig.disconnect(dying);
    market.hear();
    CHECK(market.grants == Names{"sent", "unsent", "survivor"});
    CHECK(Names{market.inspect("sent"), market.inspect("unsent"), market.inspect("queued")} ==
          Names{"abandoned", "withdrawn", "withdrawn"});
    CHECK((market.value("team", "spent") == 30 && market.value("team", "held") == 30));
    for (int twice = 0; twice < 2; ++twice) market.send("sent", "settle", {{"used_1", 7}});
    CHECK(market.value("team", "spent") == 7);
  });
}

TEST_CASE("a claim that another client has resumed outlives its first owner") {
  in_every_market([](Rig& rig, auto& market) {
    const int64_t team = market.open("team", "budget", {{"total", 1}});
    market.claim("a", {{"amount_1", team}, {"size_1", 1}});
    Channel& first = *std::exchange(market.spender, &rig.connect());
    rig.ask(*market.spender, resume(client::hash_key(market.key_of("a"))));
    rig.disconnect(first);
    CHECK(market.inspect("a") == "granted");
    rig.disconnect(*std::exchange(market.spender, nullptr));
    market.hear();
    CHECK(market.inspect("a") == "withdrawn");
  });
}

TEST_CASE("a restart keeps what is held and the order of those that wait") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {});
    Market market(lives);
    const int64_t budget = market.open("team", "budget", {{"total", 10}});
    const int64_t rate = market.open("rate", "rate", {{"concurrent", 1}});
    market.claim("a", {{"amount_1", budget}, {"size_1", 4}, {"amount_2", rate}});
    market.claim("b", {{"amount_1", rate}});
    market.claim("c", {{"amount_1", budget}, {"size_1", 4}, {"amount_2", rate}});
    market.claim("d", {{"amount_1", rate}});
    for (int64_t ms = 1; const char* name : {"a", "b", "c"}) {
      lives.restart_at(ms++);
      market.send(name, "settle", {{"used_1", 3}});
    }
    market.send("d", "send");
    CHECK(market.grants == Names{"a", "b", "c", "d"});
    CHECK((market.value("team", "spent") == 6 && market.value("team", "held") == 0));

    lives.reshard(3);  // Its clients don't return.
    market.keeper = &lives.connect();
    market.spender = &lives.connect();
    CHECK(market.claim("e", {{"amount_1", rate}}) == "granted");
    CHECK(market.inspect("d") == "abandoned");
  });
}

}  // namespace
}  // namespace agentgpu::test
