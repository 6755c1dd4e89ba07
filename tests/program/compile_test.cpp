// What the compiler makes of declarations, states and rules.
#include "program/presets.hpp"
#include "tests/program/machine.hpp"

namespace agentgpu::program::test {

using Strings = std::vector<std::string>;

TEST_CASE("declarations keep the order of the text") {
  const Program program = compile(R"(name = "any name, even ünïcode"
start = "z"
vars = { y = 1, x = -2 }
events = { "tool.result" = ["n", "m"], cancel = [] }
[states.z]
call = "fetch"
queue = "io"
args = { q = 1, p = 2 }
[states.a]
final = true
)",
                                  "");
  CHECK(program.vars == std::vector<Var>{{"y", 1, true, 0}, {"x", -2, true, 1}});
  CHECK(program.events == std::vector<Event>{{"tool.result", {"n", "m"}}, {"cancel", {}}});
  REQUIRE(program.states.size() == 3);
  CHECK(program.states[0].args == Strings{"q", "p"});
  CHECK(program.states[0].effect == "fetch");
  CHECK(program.states[0].queue == "io");
  CHECK(program.states[1].is_final);
  CHECK(program.states[2].name == "faulted");
}

TEST_CASE("layout, comments, line ends and a byte order mark make no difference") {
  const std::string plain = with_rule("set = { a = 'a+1', b = 1 }");
  const Program expected = compile(plain, "one.toml");
  CHECK(compile(with_rule("# It's “fine”...\n[states.s.rules.set]\nb = true\na = ' (a + 1) '"), "") ==
        expected);
  std::string windows = "\xEF\xBB\xBF";
  for (const char c : plain) windows += c == '\n' ? "\r\n" : std::string(1, c);
  CHECK(compile(windows, "") == expected);
  check_refused(windows + "goto = 'x'\r\n", 13, "unknown state 'x'");
  CHECK_FALSE(compile(with_rule("set = { a = 'a+2', b = 1 }"), "") == expected);
}

TEST_CASE("a state's rules come before the global ones, and a final state has neither") {
  Machine machine(with_rule("when = 'event.cost'\ngoto = 'faulted'") +
                  "[states.t]\nfinal = true\n[[rules]]\non = 'go'\ngoto = 't'");
  CHECK(machine.run(machine.on()).out.bits == 1);
  machine.frame[bytecode::kFirstField + 1] = 1;
  CHECK(machine.run(machine.on()).out.bits == 2);
  CHECK(machine.on(1) == kNoRules);
  CHECK(machine.program.states[0].on[bytecode::kTimeoutEvent] == kNoRules);
}

TEST_CASE("rules that can never run leave no code, but are still checked") {
  const std::string later = "[[states.s.rules]]\non = 'go'\n";
  const Machine machine(with_rule(later + "set.a = 1"));
  CHECK(machine.length(machine.on()) == 1);
  CHECK(Machine(with_rule("when = '1 > 2'")).on() == kNoRules);
  check_refused(with_rule(later + "set.a = 'nope'"), 14, "unknown var 'nope'");
}

TEST_CASE("entering sets pending, then tries automatic rules, then works out args and timeout") {
  Machine machine(kHead + R"(call = "work"
count = "a + pending"
args = { copies = "pending" }
timeout = "a * 10"
[[states.s.rules]]
when = "pending > 256"
set = { c = "pending" }
goto = "faulted"
[[states.s.rules]]
on = "timeout"
)");
  const State& state = machine.program.states[0];
  CHECK(machine.run(state.enter).op == Op::kRest);
  CHECK(machine.frame[bytecode::kFirstArg] == 7);
  CHECK(machine.frame[bytecode::kTimeoutMs] == 70);
  CHECK(machine.run(state.stay).op == Op::kRemain);

  machine.vars[0] = -4;
  machine.run(state.enter);
  CHECK(machine.frame[bytecode::kPending] == 0);
  machine.vars[0] = 300;
  CHECK(machine.run(state.enter).op == Op::kGoto);
  CHECK(machine.vars[2] == 300);
}

TEST_CASE("after a rule that stays, an automatic rule is tried only if its guard can have changed") {
  const auto is_tried = [](const std::string& guard) {
    const Machine machine(with_rule("set.a = 1") + "[[states.s.rules]]\ngoto = 'faulted'\nwhen = '" + guard +
                          "'\n[[rules]]\non = 'timeout'\nset.b = 1\n"
                          "[[rules]]\non = 'deadline'\nset.c = 1\ngoto = 's'");
    return machine.length(machine.program.states[0].stay) > 1;
  };
  for (const char* guard : {"a > c", "b", "c + pending", "index", "age > 5", "random(c)"})
    CHECK(is_tried(guard));
  CHECK_FALSE(is_tried("c > 3"));
}

TEST_CASE("a constant count bounds the copies") {
  const auto copies = [](const std::string& keys) { return compile(kHead + keys, "").states[0].copies_max; };
  CHECK(copies("") == 0);
  CHECK(copies("call = 'f'") == 1);
  CHECK(copies("call = 'f'\ncount = '8 * 8'") == 64);
  CHECK(copies("call = 'f'\ncount = -1") == 0);
  CHECK(copies("call = 'f'\ncount = 257") == 256);
  CHECK(copies("call = 'f'\ncount = 'a'") == 256);
}

TEST_CASE("every preset compiles under its own name") {
  REQUIRE(preset("tool_loop").has_value());
  CHECK_FALSE(preset("tool").has_value());
  for (const std::string_view name : preset_names()) {
    CHECK(compile(preset(name).value_or(""), name).name == name);
  }
}

}  // namespace agentgpu::program::test
