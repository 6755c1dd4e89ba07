// The oracle itself, on small cases with known answers.
#include "tests/oracle/world.hpp"

#include <doctest/doctest.h>

#include <string>
#include <vector>

namespace oracle {
namespace {

constexpr int64_t kRetentionMs = 100;

Expression plus(const Expression& a, int64_t b) { return node(Op::kAdd, {a, literal(b)}); }
Expression equals(const Expression& a, int64_t b) { return node(Op::kEqual, {a, literal(b)}); }

// Runs `width` copies of a call and adds up their sizes.
Program gather() {
  const std::vector<NamedExpression> add{{"sum", node(Op::kAdd, {var("sum"), field("size")})},
                                         {"last", node(Op::kIndex)}};
  return {.name = "gather",
          .start = "fetching",
          .vars = {{"width", 2}, {"sum", 0}, {"last", -1}},
          .events = {{"got", {"size"}}, {"again"}, {"swap"}},
          .states =
              {{.name = "fetching",
                .call = "fetch",
                .count = var("width"),
                .args = {{"from", var("sum")}},
                .rules = {{.on = "got", .when = equals(node(Op::kPending), 0), .set = add, .target = "done"},
                          {.on = "got", .when = field("size"), .set = add}}},
               {.name = "done", .final = true, .args = {{"sum", var("sum")}, {"last", var("last")}}}},
          .rules = {{.on = "again", .target = "fetching"},
                    {.on = "swap", .set = {{"sum", var("last")}, {"last", var("sum")}}}}};
}

// Each timer that a rule matches appends a digit to `log`: 1 for the deadline, 2 for the timeout.
Program alarm() {
  const auto note = [](int64_t digit) {
    return std::vector<NamedExpression>{{"log", plus(node(Op::kMultiply, {var("log"), literal(10)}), digit)}};
  };
  return {.name = "alarm",
          .start = "set",
          .deadline = var("limit"),
          .vars = {{"limit", 10}, {"delay", 10}, {"log", 0}, {"on", 1}},
          .events = {{"again"}},
          .states = {{.name = "set",
                      .timeout = var("delay"),
                      .rules = {{.on = kTimeout, .when = var("on"), .set = note(2)},
                                {.on = kDeadline, .set = note(1)},
                                {.on = "again", .target = "set"}}}}};
}

// One session, "k", with what everyone hears as text.
class Bench {
 public:
  explicit Bench(const Program& program, int64_t retention_ms = kRetentionMs)
      : world_(retention_ms), program_(program.name) {
    world_.load(program);
  }

  std::string send(Input input, Client sender = 0) {
    input.session = "k";
    return text_of(world_.apply(sender, input));
  }
  std::string open(const std::vector<NamedValue>& vars = {}) {
    return send({.kind = Kind::kOpen, .name = program_, .values = vars});
  }
  std::string resume(Client sender) { return send({.kind = Kind::kResume}, sender); }
  std::string advance_to(int64_t until_ms) { return text_of(world_.advance_to(until_ms)); }
  [[nodiscard]] Inspection inspect() const { return world_.inspect("k").value_or(Inspection{}); }
  World& world() { return world_; }

 private:
  static std::string text_of(const std::vector<Delivery>& deliveries) {
    std::string text;
    for (const auto& [client, decision] : deliveries) {
      const std::string without_key = describe(decision).substr(decision.session.size() + 2);
      text += (text.empty() ? "" : "; ") + std::to_string(client) + without_key;
    }
    return text;
  }

  World world_;
  std::string program_;
};

Input got(int64_t size, uint32_t call, uint32_t index) {
  return {.name = "got", .values = {{"size", size}}, .call = call, .index = index};
}

TEST_CASE("a join counts each copy once") {
  Bench bench(gather());
  CHECK(bench.open() == "0 applied run=1 state=fetching call=1 fetch{from=0} count=2");
  CHECK(bench.send(got(5, 2, 0)) == "0 stale run=1 state=fetching");
  CHECK(bench.send(got(5, 1, 2)) == "0 refused (index out of range)");
  CHECK(bench.send(got(0, 1, 0)) == "0 ignored run=1 state=fetching");
  CHECK(bench.send(got(5, 1, 0)) == "0 applied run=1 state=fetching");
  CHECK(bench.send(got(5, 1, 0)) == "0 duplicate run=1 state=fetching");
  CHECK(bench.send(got(1, 0, 9)) == "0 applied run=1 state=fetching");
  CHECK(bench.inspect().vars.at("last") == 0);
  CHECK(bench.send(got(7, 1, 1)) == "0 applied run=1 state=done final result={last=1 sum=13}");
  CHECK(bench.send(got(7, 1, 1)) == "0 stale run=1 state=done final");
  CHECK(bench.resume(1) == "1 applied run=1 state=done final result={last=1 sum=13}");
}

TEST_CASE("checks come in order") {
  Bench bench(gather());
  CHECK(bench.send({.name = "lost"}) == "0 refused (no session)");
  bench.open();
  CHECK(bench.send({.kind = Kind::kOpen, .name = "lost"}) == "0 refused (unknown program) subject=lost");
  CHECK(bench.open({{"size", 1}}) == "0 refused (unknown var) subject=size");
  CHECK(bench.open() == "0 duplicate run=1 state=fetching");
  CHECK(bench.send({.name = "swap", .seq = kMin}) == "0 applied run=1 state=fetching");
  CHECK(bench.send({.name = kTimeout, .seq = kMin}) == "0 refused (unknown event) subject=timeout");
  CHECK(bench.send({.name = "swap", .values = {{"size", 1}}, .seq = kMin}) ==
        "0 refused (unknown field) subject=size");
  CHECK(bench.send({.name = "swap", .run = 2, .seq = kMin}) == "0 duplicate run=1 state=fetching");
  CHECK(bench.send({.name = "swap", .run = 2, .call = 1, .index = 5, .seq = 9}) ==
        "0 stale run=1 state=fetching");
  CHECK(bench.send({.kind = Kind::kClose, .run = 2}) == "0 stale run=1 state=fetching");
  CHECK(describe(bench.inspect()) ==
        "gather version=1 run=1 state=fetching vars={last=0 sum=-1 width=2} age_ms=0 "
        "seq=-9223372036854775808 owned");
}

TEST_CASE("counts at the edges") {
  Bench bench(gather());
  SUBCASE("none") {
    CHECK(bench.open({{"width", -3}}) == "0 applied run=1 state=fetching");
    CHECK(bench.send(got(1, 1, 0)) == "0 stale run=1 state=fetching");
  }
  SUBCASE("the most") {
    CHECK(bench.open({{"width", 256}}) == "0 applied run=1 state=fetching call=1 fetch{from=0} count=256");
  }
  SUBCASE("too many") {
    CHECK(bench.open({{"width", 257}}) == "0 applied (too many copies) run=1 state=faulted final result={}");
  }
  SUBCASE("too many, but an automatic rule leaves") {
    Program program = gather();
    program.states[0].rules.push_back({.set = {{"sum", node(Op::kPending)}}, .target = "done"});
    bench.world().load(program);
    CHECK(bench.open({{"width", 999}}) == "0 applied run=1 state=done final result={last=-1 sum=999}");
  }
}

TEST_CASE("the 65th automatic move faults before its set") {
  const Rule hop{.when = var("n"), .set = {{"n", plus(var("n"), -1)}}, .target = "s"};
  Bench bench({.name = "p",
               .start = "s",
               .vars = {{"n", 0}},
               .states = {{.name = "s", .call = "f", .rules = {hop}}}});
  CHECK(bench.open({{"n", 64}}) == "0 applied run=1 state=s call=1 f{} count=1");
  CHECK(bench.send({.kind = Kind::kClose}) == "0 applied run=1");
  CHECK(bench.open({{"n", 65}}) == "0 applied (too many moves) run=2 state=faulted final result={}");
  CHECK(bench.inspect().vars.at("n") == 1);
}

TEST_CASE("a call goes to the owner, and resume gives it again") {
  Bench bench(gather());
  bench.send({.kind = Kind::kOpen, .name = "gather", .values = {{"width", 3}}, .tag = 7});
  CHECK(bench.send({.name = "again", .tag = 8}, 1) ==
        "1 applied run=1 tag=8 state=fetching call=2 fetch{from=0} count=3 elsewhere; "
        "0 applied notice run=1 tag=7 state=fetching call=2 fetch{from=0} count=3");
  bench.send(got(5, 2, 1));
  CHECK(bench.resume(1) ==
        "1 applied run=1 state=fetching call=2 fetch{from=0} count=3 redelivered open: 0 2");

  bench.world().disconnect(1);
  CHECK(bench.send({.name = "again"}, 1) ==
        "1 applied run=1 state=fetching call=3 fetch{from=5} count=3 elsewhere");
  CHECK(bench.resume(2) == "2 applied run=1 state=fetching call=3 fetch{from=5} count=3 open: 0 1 2");
}

TEST_CASE("a queue's call is elsewhere for everyone") {
  Program program = gather();
  program.states[0].queue = "tools";
  Bench bench(program);
  CHECK(bench.open() == "0 applied run=1 state=fetching call=1 fetch{from=0} count=2 elsewhere");
  CHECK(bench.resume(0) == "0 applied run=1 state=fetching call=1 fetch{from=0} count=2 elsewhere open: 0 1");
}

TEST_CASE("timers") {
  Bench bench(alarm());
  SUBCASE("the deadline wins a tie, and each fires once") {
    bench.open();
    CHECK(bench.advance_to(9).empty());
    CHECK(bench.advance_to(10) == "0 timer notice run=1 state=set; 0 timer notice run=1 state=set");
    CHECK(bench.advance_to(1000).empty());
    CHECK(bench.inspect().vars.at("log") == 12);
  }
  SUBCASE("entering again restarts only the timeout") {
    bench.open({{"delay", 8}});
    bench.advance_to(5);
    bench.send({.name = "again"});
    CHECK(bench.inspect().timeout_in_ms == 8);
    CHECK(bench.inspect().deadline_in_ms == 5);
  }
  SUBCASE("one that no rule matches is spent in silence") {
    bench.open({{"delay", -4}, {"on", 0}});
    CHECK(bench.inspect().timeout_in_ms == 1);
    CHECK(bench.advance_to(1).empty());
    CHECK(!bench.inspect().timeout_in_ms);
  }
  SUBCASE("one beyond the clock never runs") {
    bench.advance_to(4);
    bench.open({{"delay", 9'223'372'036'850}, {"limit", 9'223'372'036'851}});
    CHECK(bench.inspect().timeout_in_ms == 9'223'372'036'850);
    CHECK(!bench.inspect().deadline_in_ms);
  }
}

TEST_CASE("a final session is forgotten after the retention, unless it is kept") {
  for (const bool keep : {false, true}) {
    Bench bench(gather());
    bench.send({.kind = Kind::kOpen, .name = "gather", .values = {{"width", 1}}, .keep = keep});
    bench.advance_to(7);
    bench.send(got(1, 1, 0));
    bench.advance_to(7 + kRetentionMs - 1);
    CHECK(bench.world().inspect("k").has_value());
    bench.advance_to(7 + kRetentionMs);
    CHECK(bench.world().inspect("k").has_value() == keep);
  }
  Bench forgetful(gather(), 0);
  forgetful.open({{"width", 257}});
  CHECK(forgetful.resume(0) == "0 refused (no session)");
}

TEST_CASE("a running session keeps its version") {
  Bench bench(gather());
  bench.open();
  CHECK(bench.world().load(gather()) == 1);
  Program revised = gather();
  revised.events.push_back({"new"});
  CHECK(bench.world().load(revised) == 2);
  CHECK(bench.send({.name = "new"}) == "0 refused (unknown event) subject=new");
  bench.send({.kind = Kind::kClose});
  bench.open();
  CHECK(bench.send({.name = "new"}) == "0 ignored run=2 state=fetching");
  CHECK(bench.inspect().version == 2);
}

// The numbers come from the formula, worked out apart from this code.
TEST_CASE("random depends on the place and on the rules that have run") {
  const Expression draw = node(Op::kRandom, {literal(1'000'000)});
  const Expression ready = node(Op::kAnd, {var("a"), equals(draw, 428942)});
  Bench bench({.name = "p",
               .start = "s",
               .deadline = draw,
               .vars = {{"a", 0}},
               .events = {{"e"}},
               .states = {{.name = "s",
                           .call = "f",
                           .count = node(Op::kRandom, {literal(200)}),
                           .args = {{"x", draw}},
                           .timeout = draw,
                           .rules = {{.when = literal(0), .target = "s"},
                                     {.on = "e", .when = literal(0)},
                                     {.when = ready, .target = "end"}}},
                          {.name = "end", .final = true, .args = {{"x", draw}, {"a", var("a")}}}},
               .rules = {{.on = kTimeout},
                         {.on = kDeadline},
                         {.on = "e", .when = equals(draw, 615447), .set = {{"a", draw}}}}});
  CHECK(bench.open() == "0 applied run=1 state=s call=1 f{x=934138} count=34");
  CHECK(bench.inspect().deadline_in_ms == 19611);
  CHECK(bench.inspect().timeout_in_ms == 21820);
  CHECK(bench.send({.name = "e"}) == "0 applied run=1 state=end final result={a=408701 x=784645}");
  CHECK(!bench.inspect().deadline_in_ms);
}

}  // namespace
}  // namespace oracle
