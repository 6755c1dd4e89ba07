// The random scenarios, and what they cover.
#include "tests/oracle/scenario.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <map>
#include <string>

namespace oracle {
namespace {

// How often each thing happened, by name.
class Census {
 public:
  void take(uint64_t seed) {
    Scenario scenario(seed);
    uint64_t last_known_run = 0;
    while (const auto action = scenario.next()) {
      if (const auto* batch = std::get_if<Batch>(&action->what))
        add(*batch, action->expected, last_known_run);
      if (const auto* load = std::get_if<Load>(&action->what)) note("new version", load->version > 1);
      note("new client", std::holds_alternative<ReplaceClient>(action->what));
      for (const Delivery& delivery : action->expected) add(delivery.decision);
      last_known_run = scenario.world().last_run();
    }
    note("clock beyond 32 bits", scenario.world().now_ms() > UINT32_MAX);
    add(scenario.world().tally());
  }

  [[nodiscard]] const std::map<std::string, uint64_t>& counts() const { return counts_; }
  [[nodiscard]] uint64_t percent(const std::string& part, const std::string& whole) const {
    return 100 * counts_.at(part) / counts_.at(whole);
  }

 private:
  void note(const std::string& name, bool happened = true) { counts_[name] += happened ? 1 : 0; }

  void add(const Batch& batch, const std::vector<Delivery>& expected, uint64_t last_known_run) {
    REQUIRE(batch.inputs.size() <= Scenario::kBatchMax);
    note("batch of one", batch.inputs.size() == 1);
    note("batch above 500", batch.inputs.size() > 500);
    size_t answered = 0;
    for (const auto& [client, decision] : expected) {
      if (decision.notice) continue;
      const Input& input = batch.inputs.at(answered++);
      REQUIRE((client == batch.client && decision.tag == input.tag));
      REQUIRE((input.run <= last_known_run || input.run == kNoSuchRun));
      note("input");
      note("event", input.kind == Kind::kEvent);
      note("applied event", input.kind == Kind::kEvent && decision.status == Status::kApplied);
    }
    REQUIRE(answered == batch.inputs.size());
  }

  void add(const Decision& decision) {
    if (!decision.notice || decision.status == Status::kTimer) note(describe(decision.status));
    note(describe(decision.reason));
    note("notice of an event",
         decision.notice && decision.status == Status::kApplied && !decision.state.empty());
    note("notice of a close", decision.notice && decision.state.empty());
    note("result", decision.result && !decision.result->empty());
    const auto wide = [](const auto& arg) { return arg.second > int64_t{1} << 48; };
    note("report in a notice", decision.report && decision.notice);
    note("wide report", decision.report && std::ranges::any_of(*decision.report, wide));
    if (!decision.call) return;
    const Call& call = *decision.call;
    note("elsewhere", call.elsewhere);
    note("redelivered", call.redelivered);
    note("first delivery by resume", !call.open_indexes.empty() && !call.redelivered && !call.elsewhere);
    note("resumed join", !call.open_indexes.empty() && call.open_indexes.size() < call.count);
    note("no args", call.args.empty());
    note("eight args", call.args.size() == 8);
    note("wide arg", std::any_of(call.args.begin(), call.args.end(), wide));
  }

  void add(const Tally& tally) {
    for (size_t op = 0; op < kOpCount; ++op) counts_["operator " + std::to_string(op)] += tally.evaluated[op];
    counts_["longest chain"] += tally.longest_chains;
    counts_["join"] += tally.joins;
    counts_["widest join"] += tally.widest_joins;
    counts_["unmatched timer"] += tally.timers_unmatched;
    counts_["timer tie"] += tally.timer_ties;
    counts_["forgotten"] += tally.forgotten;
    counts_["timeout from delivery"] += tally.timeouts_from_delivery;
    counts_["timeout put off"] += tally.timeouts_put_off;
    counts_["timeout abandoned"] += tally.timeouts_abandoned;
  }

  std::map<std::string, uint64_t> counts_;
};

TEST_CASE("scenarios reach every outcome, and most of their events apply") {
  Census census;
  for (uint64_t seed = 1; seed <= 8; ++seed) census.take(seed);

  for (const auto& count : census.counts()) {
    INFO(count.first);
    CHECK(count.second > 0);
  }
  for (int status = 0; status <= static_cast<int>(Status::kRefused); ++status) {
    const std::string name = describe(static_cast<Status>(status));
    INFO(name);
    CHECK(census.percent(name, "input") >= 2);
  }
  for (int reason = 0; reason <= static_cast<int>(Reason::kTooManyCopies); ++reason) {
    const std::string name = describe(static_cast<Reason>(reason));
    INFO(name);
    CHECK(census.counts().at(name) >= 100);
  }
  CHECK(census.percent("event", "input") >= 60);
  CHECK(census.percent("applied event", "event") >= 60);
  CHECK(census.counts().at("join") >= 1000);
}

TEST_CASE("the seed decides the scenario") {
  const auto decisions = [](uint64_t seed) {
    std::vector<Delivery> all;
    Scenario scenario(seed, 1000);
    while (const auto action = scenario.next()) {
      all.insert(all.end(), action->expected.begin(), action->expected.end());
    }
    return all;
  };
  CHECK(decisions(1) == decisions(1));
  CHECK(decisions(1) != decisions(2));
}

}  // namespace
}  // namespace oracle
