// The compiler's messages for mistakes in a program.
#include "program/suggest.hpp"
#include "tests/program/machine.hpp"

namespace agentgpu::program::test {

TEST_CASE("an error gives file, line and cause") {
  CHECK_THROWS_WITH_AS(compile(with_rule("goto = 'fualted'"), "dir/p.toml"),
                       "dir/p.toml:12: unknown state 'fualted'; did you mean 'faulted'?", Error);
}

TEST_CASE("unknown names get the nearest one") {
  check_refused("strat = 's'\n" + kHead, 1, "did you mean 'start'?");
  check_refused(kHead + "timeout_ms = 5", 10, "did you mean 'timeout'?");
  check_refused(with_rule("go_to = 's'"), 12, "did you mean 'goto'?");
  check_refused(with_rule("next = 's'"), 12, "the keys are 'on', 'when', 'set', 'goto'");
  check_refused(kHead + "[[rules]]\non = 'Go'", 11, "unknown event 'Go'; did you mean 'go'?");
  check_refused(kHead + "[[rules]]\non = 'stop'", 11, "not declared in [events]");
  check_refused(with_rule("set.A = 1"), 12, "unknown var 'A'; did you mean 'a'?");
  check_refused(with_expression("pendng"), 12, "did you mean 'pending'?");
  check_refused(with_expression("event.token"), 12,
                "no field 'token' in 'event.token'; did you mean 'tokens'?");
  check_refused(with_expression("rand(3)"), 12, "did you mean 'random'?");
  check_refused(with_expression("abs(a)"), 12, "there are min, max and random");
  check_refused("name = 'p'\nstart = 'idel'\n[states.idle]", 2, "did you mean 'idle'?");
}

TEST_CASE("slips that are valid TOML") {
  const std::string head = "name = 'p'\nstart = 'idle'\n";
  const std::string rule = "[states.idle]\n[[states.idel.rules]]\ngoto = 'idle'";
  check_refused(head + rule, 4, "unknown state 'idel'; did you mean 'idle'?");
  CHECK_NOTHROW(compile(head + "[states.idel]\n" + rule, "p.toml"));
  check_refused(head + "[vars]\ndeadline = 5\n[states.idle]\n[[rules]]\non = 'deadline'", 1, "move it above");
}

TEST_CASE("habits from other languages get advice") {
  check_refused(with_expression("a = 1"), 12, "write '=='");
  check_refused(with_expression("a and b"), 12, "write '&&'");
  check_refused(with_expression("not a"), 12, "write '!'");
  check_refused(with_expression("a ** 2"), 12, "1 << n");
  check_refused(with_expression("a * 1.5"), 12, "no fractions");
  check_refused(with_expression("a == \"ok\""), 12, "never text");
  check_refused(with_expression("tokens"), 12, "did you mean 'event.tokens'?");
  check_refused(with_expression("vars.a"), 12, "without a prefix");
  check_refused(with_rule("set.a = 0.5"), 12, "not a float");
  check_refused(with_rule("set = 'a = 1'"), 12, "'set' must be a table");
  check_refused(with_rule("goto = “s”"), 12, "quotes must be straight");
}

TEST_CASE("broken expressions say what was expected") {
  check_refused(with_expression(" "), 12, "empty");
  check_refused(with_expression("a +"), 12, "expected a value but found the end");
  check_refused(with_expression("(a"), 12, "expected ')'");
  check_refused(with_expression("a)"), 12, "expected an operator but found ')'");
  check_refused(with_expression("a ? b"), 12, "expected ':'");
  check_refused(with_expression("a ≥ b"), 12, "found '≥'");
  check_refused(with_expression("min(a)"), 12, "takes two arguments but has 1");
  check_refused(with_expression("random()"), 12, "takes one argument but has 0");
  check_refused(with_expression("max"), 12, "needs parentheses");
  check_refused(with_expression("event"), 12, "needs a field");
  check_refused(with_expression("0x10"), 12, "not a decimal integer");
  check_refused(with_expression("9223372036854775808"), 12, "64 bits");
  check_refused(kHead + "call = 'f'\nargs.n = 'event.cost'", 11, "outside a rule with 'on'");
  check_refused(kHead + "[[rules]]\non = 'timeout'\nwhen = 'event.cost'", 12,
                "'timeout' has no field 'cost'");
}

TEST_CASE("mistakes in a program's shape") {
  check_refused("", 1, "needs a 'name'");
  check_refused("name = 'p'", 1, "needs a 'start'");
  check_refused("name = 'p'\n[vars]\nstart = 's'", 3, "top of the file");
  check_refused(kHead + "call = ", 10, "not valid TOML");
  check_refused(kHead + "call = '\xFF'", 10, "not valid TOML");
  for (const char* broken : {"[=", "[[ #", "x = [}", "x = \"\"\"\\ é"})
    check_refused(broken, 1, "not valid TOML");
  check_refused("\xFF\xFEn", 1, "UTF-16");
  check_refused(kHead + "on = 'go'", 10, "belongs in a rule");
  check_refused(with_rule("timeout = 5"), 12, "belongs right under [states.NAME]");
  check_refused(kHead + "[rules]\non = 'go'", 10, "[[rules]], not [rules]");
  check_refused(kHead + "[states.s.rules]\non = 'go'", 10, "[[states.s.rules]], not");
  check_refused(kHead + "[[rules]]\ngoto = 's'", 10, "needs 'on'");
  check_refused(kHead + "[[states.s.rules]]\nwhen = 'a'", 10, "needs 'goto'");
  check_refused(kHead + "[[rules]]\non = ['go']", 11, "one event name");
  check_refused(kHead + "final = 'yes'", 10, "true or false");
  check_refused(kHead + "call = 'f'\nfinal = true", 10, "is final");
  check_refused(kHead + "args.n = 1", 10, "no 'call'");
  check_refused(kHead + "count = 2", 10, "no 'call'");
  check_refused(kHead + "queue = 'q'", 10, "no 'call'");
  check_refused(kHead + "timeout = 5", 10, "no rule with on = \"timeout\"");
  check_refused("deadline = 5\n" + kHead, 1, "no rule with on = \"deadline\"");
}

TEST_CASE("mistakes with timeout_from and report") {
  const std::string timed = kHead + "call = 'f'\ntimeout = 5\nrules = [{ on = 'timeout' }]\n";
  CHECK(compile(timed + "timeout_from = 'entry'", "") == compile(timed, ""));
  CHECK(compile(timed + "timeout_from = 'delivery'", "") != compile(timed, ""));
  check_refused(timed + "timeout_from = 'sent'", 13, R"(must be "entry" or "delivery", not 'sent')");
  check_refused(timed + "timeout_from = true", 13, "not a boolean");
  check_refused(timed + "timeout_from = 'delivery'\nqueue = 'q'", 13, "a queued call is timed from entry");
  check_refused(kHead + "timeout = 5\ntimeout_from = 'delivery'", 11, "no 'call'");
  check_refused(kHead + "call = 'f'\ntimeout_from = 'delivery'", 11, "no 'timeout'");

  check_refused(kHead + "report.n = 1\ncall = 'f'", 10, "a call's values go in 'args'");
  check_refused(kHead + "report.n = 1\nfinal = true", 10, "is final");
  check_refused(kHead + "report.n = 1\nargs.m = 1", 11, "no 'call'");
  check_refused(kHead + "report = 'a'", 10, "'report' must be a table");
  check_refused(kHead + "report.n = 'event.cost'", 10, "outside a rule with 'on'");
}

TEST_CASE("mistakes in declarations") {
  for (const std::string name :
       {"pending", "index", "age", "event", "true", "false", "min", "max", "random"}) {
    check_refused("vars." + name + " = 0", 1, "built-in");
  }
  check_refused("events.timeout = []", 1, "built-in");
  check_refused("events.deadline = []", 1, "built-in");
  check_refused("[states.faulted]", 1, "built-in");
  check_refused(with_rule("set.age = 0"), 12, "can't be set");
  check_refused("vars.max-steps = 0", 1, "letters, digits");
  check_refused("vars.n = '1'", 1, "must be an integer, not a string");
  check_refused("events.e = 'n'", 1, "a list of field names");
  check_refused("events.e = [1]", 1, "a name in quotes");
  check_refused("events.e = ['n',\n'n']", 2, "twice");
  check_refused("name = ''", 1, "empty");
  check_refused(R"(name = "a\u009B")", 1, "control character");
}

TEST_CASE("mistakes in an amount or a claim") {
  const std::string wake = "[[rules]]\non = 'wake'\n";
  const std::string need = "{ amount = 'a', size = 'b', used = 'c' }";
  // `role` is line 1, and `more` starts on line 11.
  const auto program = [&](const std::string& role, const std::string& more = "") {
    return role + "\n" + kHead + more + "\n" + wake;
  };
  const auto needing = [&](const std::string& needs) { return program("needs = [" + needs + "]"); };
  const std::string amount = "shares = true";
  const std::string claim = "needs = [" + need + "]";
  CHECK(compile(program(amount), "").role == device::Role::kAmount);
  CHECK(compile(program(claim), "").role == device::Role::kClaim);
  CHECK(compile("shares = false\n" + kHead, "") == compile(kHead, ""));

  check_refused(program("shares = 1"), 1, "true or false");
  check_refused(program("needs = " + need), 1, "a list of tables");
  check_refused(program(amount + "\n" + claim), 2, "both 'shares' and 'needs'");
  check_refused(needing(""), 1, "1 to 6 needs, not 0");
  check_refused(needing(repeat(need + ",", 7)), 1, "1 to 6 needs, not 7");
  check_refused(needing("'a'"), 1, "a need must be a table, not a string");
  check_refused(needing("{ amount = 'a', size = 'b' }"), 1, "a need has 'amount', 'size' and 'used'");
  check_refused(needing("{ amount = 'a', sise = 'b', used = 'c' }"), 1, "did you mean 'size'?");
  check_refused(needing("{ amount = 1, size = 'b', used = 'c' }"), 1, "'amount' must be");
  check_refused(needing("{ amount = 'A', size = 'b', used = 'c' }"), 1, "unknown var 'A'");
  check_refused(needing("{ amount = 'a', size = 'b', used = 'd' }"), 1, "unknown var 'd'");
  check_refused(needing("{ amount = 'a', size = 'b', used = 'released' }"), 1, "one of your own vars");
  check_refused(needing("{ amount = 'a', size = 'c', used = 'c' }"), 1, "must not change, but 'c' can");
  check_refused(needing("{ amount = 'owned', size = 'b', used = 'c' }"), 1,
                "must not change, but 'owned' can");
  check_refused(needing(need + ",\n" + need), 2, "its own 'used', but two have 'c'");
  check_refused(program(claim) + "set.a = 1", 1, "must not change, but 'a' can");

  const std::string without_global_rule = "\n" + kHead + "rules = [{ on = 'wake' }]";
  for (const std::string& role : {amount, claim}) {
    check_refused(role + without_global_rule, 1, R"(a rule in [[rules]] with on = "wake")");
    check_refused(program(role + "\ndeadline = 5"), 1, "can't have a 'deadline'");
    check_refused(program(role, "call = 'f'\nqueue = 'q'"), 1, "can't have a 'queue'");
    check_refused(program(role) + "[[rules]]\non = 'deadline'", 15, "unknown event 'deadline'");
  }
  check_refused(kHead + wake, 11, "unknown event 'wake'");
}

TEST_CASE("mistakes with what is built into an amount or a claim") {
  const auto program = [](const std::string& role, const std::string& more, const std::string& set = "") {
    return role + "\nname = 'p'\nstart = 's'\nstates.s = {}\nrules = [{ on = 'wake', set = { " + set +
           " } }]\nvars.a = 0\nvars.u = 0\n" + more;
  };
  const auto check_role = [&](const std::string& role, std::initializer_list<std::string> settable,
                              std::initializer_list<std::string> kept) {
    for (const std::string& var : settable) {
      CHECK_NOTHROW(compile(program(role, "", var + " = 1"), ""));
      check_refused(program(role, "vars." + var + " = 0"), 1, "its own var '" + var + "'");
    }
    for (const std::string& var : kept) {
      check_refused(program(role, "", var + " = 1"), 5, "'" + var + "' is built in and can't be set");
      check_refused(program(role, "vars." + var + " = 0"), 1, "its own var '" + var + "'");
    }
    check_refused(program(role, "events.wake = []"), 1, "its own event 'wake'");
    const auto vars = [](size_t count) {
      return numbered(count - 2, [](const std::string& n) { return "vars.v" + n + " = 0\n"; });
    };
    CHECK_NOTHROW(compile(program(role, vars(48)), ""));
    check_refused(program(role, vars(49)), 1, "more than 48 vars");
  };
  check_role("shares = true", {"free", "places", "most", "spent", "used"},
             {"held", "holders", "grants", "waiting", "wanted"});
  check_role("needs = [{ amount = 'a', size = 'a', used = 'u' }]", {"released"},
             {"granted", "denied", "owned"});
  // Other programs may go on using those names.
  CHECK_NOTHROW(compile(program("", "vars.held = 0\nevents.wake = []", "held = 1"), ""));
}

TEST_CASE("messages hold no control characters") {
  check_refused(R"("\u001B[2J" = 1)", 1, R"('\x1b[2J')");
  CHECK(std::string(Error("a\nb", 1, "c\td").what()) == R"(a\nb:1: c\td)");
  CHECK(escape("é \"a\\b\"") == "é \"a\\b\"");
  CHECK(escape("\x9B\xC2\x9B\xE2") == R"(\x9b\x9b\xe2)");
  CHECK(quote(std::string(100'000, 'x')).size() < 200);
}

TEST_CASE("only a close name is suggested") {
  const std::vector<std::string> names = {"reply", "replay", "failure"};
  CHECK(suggest("relpy", names) == "; did you mean 'reply'?");
  CHECK(suggest("REPLAY", names) == "; did you mean 'replay'?");
  CHECK(suggest("fail", names) == "; did you mean 'failure'?");
  CHECK(suggest("cancel", names).empty());
  CHECK(suggest("", names).empty());
}

}  // namespace agentgpu::program::test
