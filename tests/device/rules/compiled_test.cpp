// Which programs run compiled routes. oracle_test.cpp has what those routes decide.
#include <map>

#include "program/presets.hpp"
#include "tests/device/restart_fixture.hpp"
#include "tests/oracle/rng.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/marks.hpp"

namespace agentgpu::test {
namespace {

using Edits = std::initializer_list<std::pair<std::string_view, std::string_view>>;

// The preset `tool_call`, with each text replaced wherever it stands.
std::string edited_tool_call(Edits edits) {
  std::string text(program::preset("tool_call").value());
  for (const auto& [before, after] : edits) {
    REQUIRE(text.find(before) != std::string::npos);
    for (size_t at = 0; (at = text.find(before, at)) != std::string::npos; at += after.size())
      text.replace(at, before.size(), after);
  }
  return text;
}

bool is_compiled(Lives& lives, const std::string& name) {
  return lives.runtime().library().find(0, name)->compiled != nullptr;
}

// Checks that all which `steps` does runs the one way.
template <typename Steps>
void check_way(TeamKind team, bool compiled, Steps steps) {
  const auto has_marks = [&] { return team == TeamKind::kKernel ? fetch_kernel_marks() : kHasAssertions; };
  has_marks();
  forget_marks();
  steps();
  if (!has_marks()) return;
  CHECK(is_reached(Mark::kCompiledRoute) == compiled);
  CHECK(is_reached(Mark::kInterpretedRoute) == !compiled);
}

TEST_CASE("a preset stays compiled with other names and first values, and is interpreted with other rules") {
  struct Variant {
    std::string text;
    bool is_compiled;
    std::string state;  // After a success.
    int64_t attempts;
  };
  const std::string_view failed = "[states.failed]";
  const std::string_view timed_out = "[states.timed_out]";
  const std::vector<Variant> variants{
      {edited_tool_call({}), true, "succeeded", 1},
      {edited_tool_call({{"succeeded", "fine"}, {"attempts", "tries"}}), true, "fine", 1},
      {edited_tool_call({{"\nattempts = 0", "\nattempts = 7"}}), true, "succeeded", 8},
      {edited_tool_call({{"+ 1\" }\ngoto = \"succeeded", "+ 2\" }\ngoto = \"succeeded"}}), false, "succeeded",
       2},
      {edited_tool_call({{"goto = \"succeeded\"", "goto = \"failed\""}}), false, "failed", 1},
      {edited_tool_call({{failed, "@"}, {timed_out, failed}, {"@", timed_out}}), false, "succeeded", 1}};
  on_every_team([&](TeamKind team) {
    Lives lives(team, {});
    Channel& owner = lives.connect();
    for (uint64_t id = 0; const Variant& variant : variants) {
      ++id;
      CAPTURE(id);
      lives.load(variant.text);
      CHECK(is_compiled(lives, "tool_call") == variant.is_compiled);
      check_way(team, variant.is_compiled, [&] {
        const Heard call = lives.ask(owner, open(Session{id, 0}, 0), "tool_call");
        const Heard result = lives.ask(owner, answer(call, 0), "success");
        CHECK(state_of(owner, result) == variant.state);
        CHECK(result.values[0] == variant.attempts);
      });
    }
  });
}

TEST_CASE("compiled and interpreted versions that share routes may come and go in any order") {
  // The interpreted one differs only in what a success counts for.
  const std::string_view success = "+ 1\" }\ngoto = \"succeeded";
  const std::map<std::string, std::string> texts{
      {"tool_call", edited_tool_call({})},
      {"twin", edited_tool_call({{"\"tool_call\"", "\"twin\""}})},
      {"cousin",
       edited_tool_call({{"\"tool_call\"", "\"cousin\""}, {success, "+ 5\" }\ngoto = \"succeeded"}})},
      {"budget", std::string(program::preset("budget").value())}};
  on_every_team([&](TeamKind team) {
    Lives lives(team, {});
    Channel& owner = lives.connect();
    const auto live_once = [&](const std::string& name) {
      const Heard first = lives.ask(owner, open(Session{1, 0}, 0), name.c_str());
      if (name == "budget") {
        CHECK(lives.ask(owner, event({1, 0}, 0), "resize", {{"total", 9}}).values[1] == 9);
      } else {
        CHECK(lives.ask(owner, answer(first, 0), "success").values[0] == (name == "cousin" ? 5 : 1));
      }
      lives.ask(owner, close({1, 0}));
    };
    oracle::Rng rng(1);
    size_t freed = 0;
    for (int turn = 1; turn <= 40; ++turn) {
      const auto& changed = rng.pick(texts);
      const auto is_loaded = [&](const std::string& name) {
        return lives.runtime().library().find(0, name) != nullptr;
      };
      if (is_loaded(changed.first)) {
        lives.unload(changed.first);
      } else {
        lives.load(changed.second);
      }
      if (rng.percent(70)) freed += lives.runtime().free_unused();
      if (rng.percent(10)) lives.restart_at(turn);
      for (const auto& loaded : texts) {
        if (is_loaded(loaded.first))
          check_way(team, loaded.first != "cousin", [&] { live_once(loaded.first); });
      }
    }
    CHECK(freed >= 10);
  });
}

}  // namespace
}  // namespace agentgpu::test
