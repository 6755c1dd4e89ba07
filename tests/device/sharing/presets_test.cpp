// The rules of `budget` and `rate` that claims depend on.
#include <fmt/core.h>

#include <chrono>

#include "tests/device/sharing/market.hpp"

namespace agentgpu::test {
namespace {

struct OnCpu {
  Rig rig{TeamKind::kCpu};
  Market<Rig> market{rig};

  void pass(int64_t ms) {
    for (const int64_t until_ms = rig.now_ms() + ms; rig.advance(until_ms);) market.hear();
    market.hear();
  }
};

int64_t ms_since_1970(std::chrono::sys_days day) {
  return std::chrono::milliseconds(day.time_since_epoch()).count();
}

TEST_CASE_FIXTURE(OnCpu, "a budget renews with each hour, day or month of the calendar") {
  using namespace std::chrono;  // NOLINT(google-build-using-namespace): the calendar's literals.
  const auto renews_after = [&](int64_t ms) {
    market.send("team", "settle", {{"used", 7}});
    pass(ms - 1);
    const int64_t spent = market.value("team", "spent");
    pass(1);
    return spent == 7 && market.value("team", "spent") == 0;
  };
  for (const auto& [renews, length_ms] : {std::pair{1, 3'600'000}, std::pair{2, 86'400'000}}) {
    market.open("team", "budget",
                {{"total", 9}, {"renews", renews}, {"date_ms", ms_since_1970(2027y / 1 / 1) + 5}});
    CHECK((renews_after(length_ms - 5) && renews_after(length_ms)));
    market.close("team");
  }
  for (const year first : {1999y, 2027y, 2099y}) {
    market.open("team", "budget",
                {{"total", 9}, {"renews", 3}, {"date_ms", ms_since_1970(first / 1 / 31) + 5}});
    CHECK(renews_after(86'400'000 - 5));
    for (year_month month = first / 2; month < (first + years(2)) / 4; month += months(1))
      CHECK(renews_after(ms_since_1970((month + months(1)) / 1) - ms_since_1970(month / 1)));
    market.close("team");
  }
}

TEST_CASE_FIXTURE(OnCpu, "a total that a budget was lowered from comes back only by a resize") {
  market.open("team", "budget", {{"total", 1000}});
  const auto total_after = [&](const char* name, int64_t total) {
    market.send("team", name, {{"total", total}});
    return market.value("team", "left");
  };
  CHECK(total_after("declare", 500) == 500);
  CHECK(total_after("declare", 20) == 20);
  CHECK(total_after("declare", 1000) == 20);
  CHECK(total_after("declare", 500) == 20);
  CHECK(total_after("declare", 50) == 50);
  CHECK(total_after("resize", 1000) == 1000);
  CHECK(total_after("declare", 50) == 1000);
  CHECK(total_after("resize", 10) == 10);
  CHECK(total_after("declare", 50) == 10);
}

TEST_CASE_FIXTURE(OnCpu, "a budget that is given a period keeps what was spent until that ends") {
  market.open("team", "budget", {{"total", 9}, {"spent", 7}});
  pass(500);
  market.send("team", "configure", {{"renews", 1}, {"date_ms", 3'599'000}});
  pass(999);
  CHECK(market.value("team", "spent") == 7);
  pass(1);
  CHECK(market.value("team", "spent") == 0);
}

TEST_CASE_FIXTURE(OnCpu,
                  "a claim that isn't sent in time is withdrawn, and a refund is only for what it names") {
  const int64_t team = market.open("team", "budget", {{"total", 100}});
  const int64_t rate = market.open("rate", "rate", {});
  market.claim("late", {{"amount_1", team}, {"size_1", 100}, {"send_ms", 5}});
  market.claim("lost", {{"amount_1", team},
                        {"size_1", 60},
                        {"amount_2", rate},
                        {"size_2", 7},
                        {"refundable", 1},
                        {"hold_ms", 9}});
  pass(5);
  CHECK((market.state("late") == "withdrawn" && market.send("lost", "send") == "sent"));
  CHECK(market.send("lost", "refund") == "sent");
  pass(9);
  CHECK(market.value("team", "spent") == 60);
  CHECK(market.send("lost", "refund") == "settled");
  CHECK((market.value("team", "spent") == 0 && market.value("rate", "tokens") == 7));
}

TEST_CASE_FIXTURE(OnCpu, "an amount lapses only when it has been idle for long enough") {
  for (const char* preset : {"budget", "rate"}) {
    const int64_t amount = market.open(preset, preset, {{"lapse_ms", 100}});
    market.claim("holder", {{"amount_1", amount}});
    pass(1000);
    market.close("holder");
    pass(99);
    CHECK(market.state(preset) != "lapsed");
    pass(1);
    CHECK(market.state(preset) == "lapsed");
  }
}

TEST_CASE_FIXTURE(OnCpu, "a rate spaces requests evenly, and pauses when it is told to") {
  const int64_t rate = market.open("rate", "rate", {{"per_minute", 6000}, {"minute_ms", 60'000}});
  for (int i = 0; i < 400; ++i) market.claim(fmt::format("c{}", i), {{"amount_1", rate}});
  CHECK(market.grants.size() == 1);
  pass(1000);
  CHECK(market.grants.size() == 101);
  CHECK(market.send("rate", "late", {{"ms", 900}}) == "spacing");
  CHECK(market.send("rate", "slow_down", {{"pause_ms", 500}}) == "spacing");
  pass(499);
  CHECK(market.grants.size() == 101);
  pass(1001);
  CHECK((market.grants.size() >= 201 && market.grants.size() <= 204));
  const size_t granted = market.grants.size();
  market.send("rate", "late", {{"ms", 70}});
  market.send("rate", "late", {{"ms", 60}});
  pass(69);
  CHECK(market.grants.size() == granted);
  pass(1);
  CHECK(market.grants.size() == granted + 1);
}

TEST_CASE_FIXTURE(OnCpu, "a rate slows down for many refusals but not for a few, and recovers") {
  const int64_t rate = market.open("rate", "rate", {{"per_minute", 6000}});
  int calls = 0;
  const auto call = [&](bool is_refused) {
    const std::string name = fmt::format("c{}", ++calls);
    market.claim(name, {{"amount_1", rate}});
    while (market.state(name) == "waiting") pass(1);
    if (is_refused) market.send("rate", "slow_down", {{"claimed", 1}});
    market.close(name);
    return market.value("rate", "pace");
  };
  for (int i = 0; i < 200; ++i) REQUIRE(call(i % 25 == 0) == 6000);
  CHECK(market.value("rate", "passed_ms") == 0);
  for (int i = 0; i < 4; ++i) call(true);
  CHECK((market.value("rate", "pace") / 100 == 48 && market.value("rate", "passed_ms") > 0));
  const int64_t slowed_ms = rig.now_ms();
  while (call(false) < 6000) REQUIRE(rig.now_ms() < slowed_ms + 15'000);
  CHECK(market.value("rate", "pace") == 6000);
}

TEST_CASE_FIXTURE(OnCpu, "a temporary rate finds a pace, and ends some time after the last refusal") {
  const int64_t rate = market.open("rate", "rate", {{"temporary", 1}, {"lapse_ms", 5000}});
  for (int i = 0; i < 50; ++i) market.send("rate", "slow_down", {{"pause_ms", 100}});
  CHECK(market.value("rate", "pace") == 1200);
  for (int i = 0; i < 100; ++i) market.claim(fmt::format("c{}", i), {{"amount_1", rate}});
  pass(1100);
  CHECK((market.value("rate", "pace") > 2200 && market.value("rate", "pace") < 2600));
  pass(3899);
  CHECK((market.grants.size() == 100 && market.state("rate") != "lapsed"));
  pass(1);
  CHECK(market.state("rate") == "lapsed");
}

TEST_CASE_FIXTURE(OnCpu, "limits that a rate was last told of don't undo a resize, and any others apply") {
  market.open("rate", "rate", {{"per_minute", 100}});
  const auto pace_after = [&](const char* name, int64_t per_minute) {
    market.send("rate", name, {{"per_minute", per_minute}});
    return market.value("rate", "pace");
  };
  CHECK(pace_after("resize", 50) == 50);
  CHECK(pace_after("declare", 100) == 50);
  CHECK(pace_after("declare", 200) == 200);
}

TEST_CASE_FIXTURE(OnCpu, "a rate counts a claim's tokens from its grant, and then what it really used") {
  const int64_t rate = market.open("rate", "rate", {{"tokens_per_minute", 60'000}, {"minute_ms", 60'000}});
  CHECK(market.claim("large", {{"amount_1", rate}, {"size_1", 60'001}}) == "denied");
  for (const char* name : {"a", "b", "c"}) market.claim(name, {{"amount_1", rate}, {"size_1", 1000}});
  pass(999);
  CHECK(market.grants.size() == 1);
  pass(1);
  CHECK(market.grants.size() == 2);
  market.send("a", "settle", {{"used_1", 1500}});
  market.send("b", "settle", {{"used_1", 800}});
  pass(1299);
  CHECK(market.grants.size() == 2);
  pass(1);
  CHECK(market.grants.size() == 3);
}

}  // namespace
}  // namespace agentgpu::test
