// Loading programs into the library, and its limits.
#include "program/library.hpp"

#include <fmt/core.h>

#include <memory>

#include "program/verify.hpp"
#include "tests/program/machine.hpp"

namespace agentgpu::program::test {
namespace {

using Text = const std::string&;

struct Fixture {
  Loaded load(Text text) { return library.load(space, compile(text, "")); }

  [[nodiscard]] std::string text_of(shm::Name name) const { return catalog->names.at(name).data(); }

  // 0 if it is not published.
  [[nodiscard]] shm::Name name_of(Text text) const {
    for (uint32_t name = 0; name < catalog->name_count; ++name) {
      if (text == catalog->names[name].data()) return static_cast<shm::Name>(name);
    }
    return 0;
  }

  // Searches as the scheduler does.
  [[nodiscard]] device::EventEntry event(size_t state, Text text) const {
    const device::StateEntry& entry = tables.states.at(state);
    const shm::Name name = name_of(text);
    for (uint32_t slot = name;; ++slot) {
      const device::EventEntry& found = tables.events.at(entry.first_event + (slot & entry.event_mask));
      if (found.name == name || found.name == 0) return found;
    }
  }

  [[nodiscard]] device::Route route(size_t state, Text name) const {
    return tables.dispatch.at(tables.states.at(state).first_route + event(state, name).number);
  }

  [[nodiscard]] std::vector<size_t> sizes() const {
    return {tables.code.size(),     tables.route_code.size(),     tables.dispatch.size(),
            tables.states.size(),   tables.events.size(),         tables.vars.size(),
            tables.versions.size(), library.route_labels().size()};
  }

  // Loads programs until one is refused for `limit`, which must leave no trace.
  void fill(const char* limit, const auto& make) {
    for (uint32_t i = 0; i <= limits::kVersions; ++i) {
      const Program program = make(i);
      const std::vector<size_t> before = sizes();
      const uint32_t names_before = catalog->name_count;
      try {
        library.load(space, program);
      } catch (const LibraryFull& full) {
        CHECK(std::string(full.what()).ends_with(limit));
        CHECK(sizes() == before);
        CHECK(catalog->name_count == names_before);
        CHECK(tables.names[name_of(program.name)].newest == i);
        CHECK_FALSE(library.load(space, make(i - 1)).is_new);
        return;
      }
    }
    FAIL("no load was refused");
  }

  std::unique_ptr<shm::Catalog> catalog = std::make_unique<shm::Catalog>();
  Library library;
  device::Space space = library.add_space(*catalog);
  const device::Tables& tables = library.tables();
};

// One program with a var that starts at `number`, so that each number makes a version.
auto versions_of(Text text) {
  return [program = compile(text, "")](uint32_t number) {
    Program changed = program;
    changed.vars[0].first_value = number;
    return changed;
  };
}

std::string many_states(const auto& body) {
  return kHead + numbered(1000, [&](Text i) { return "[states.s" + i + "]\n" + body(i) + "\n"; });
}

}  // namespace

TEST_CASE_FIXTURE(Fixture, "a load fills the catalog and the tables") {
  load("name = 'first'\nstart = 'x'\nvars.n = 1\n[states.x]");
  load(kHead + "call = 'fetch'\nqueue = 'io'\ncount = 65\nargs = { url = 'a', depth = 2 }");

  CHECK(tables.names[name_of("p")].newest == 2);
  CHECK(tables.names[name_of("fetch")].newest == 0);
  const device::VersionEntry& version = tables.versions.at(1);
  CHECK(version.first_state == 2);
  CHECK(version.session_words == 2 + 2 + device::kQueueWords);
  CHECK(version.setting_count == 3);
  CHECK(tables.first_values.at(version.first_var + 1) == -3);
  CHECK(text_of(tables.vars.at(version.first_var + 1).name) == "b");
  CHECK(text_of(catalog->versions[1].program) == "p");
  CHECK(text_of(catalog->versions[1].vars[2]) == "c");

  const shm::Catalog::State& shown = catalog->states[2];
  CHECK(shown.version == 1);
  CHECK(text_of(shown.effect) == "fetch");
  CHECK(text_of(shown.queue) == "io");
  CHECK(text_of(shown.args[1]) == "depth");
  CHECK(text_of(catalog->states[3].name) == "faulted");
  CHECK(tables.states.at(2).queue == 1);
  CHECK(tables.states.at(3).is_final);
  CHECK(bytecode::Instruction::from_word(tables.code.at(tables.states[3].enter)).op == Op::kRest);

  CHECK(text_of(event(2, "go").fields[1]) == "cost");
  CHECK(event(0, "go").name == 0);
  CHECK(route(2, "go") == 0);
}

TEST_CASE_FIXTURE(Fixture, "every event is found, also where names collide") {
  load("name = 'p'\nstart = 's'\n[states.s]\n[events]\n" + numbered(256, [](Text i) {
         return "e" + i + " = [" + numbered(7, [&](Text j) { return "'f" + i + "_" + j + "',"; }) + "]\n";
       }));
  for (int i = 0; i < 256; ++i) CHECK(event(0, fmt::format("e{}", i)).number == bytecode::kBuiltinEvents + i);
  CHECK(event(0, "f0_0").name == 0);
}

TEST_CASE_FIXTURE(Fixture, "equal bodies share a route across states, events and programs") {
  load(R"(name = "one"
start = "x"
vars = { n = 0, m = 0 }
events = { up = ["by"], more = ["amount"], down = ["by"] }
states.x.rules = [
  { on = "up", set = { n = "n + event.by", m = 1 } },
  { on = "more", set = { m = "3 - 2", n = "(n) + event.amount" } },
  { on = "down", set = { n = "n - event.by", m = 1 } },
]
states.y.rules = [{ on = "down", set = { n = "n + event.by", m = 1 } }]
)");
  load(with_rule("set = { a = 'a + event.tokens', b = true }"));

  const device::Route shared = route(0, "up");
  CHECK(route(0, "more") == shared);
  CHECK(route(1, "down") == shared);
  CHECK(route(3, "go") == shared);
  CHECK(route(0, "down") != shared);
  CHECK(tables.versions[0].open == tables.versions[1].open);
  CHECK(library.route_labels() ==
        std::vector<std::string>{"", "one/open\np/open", "one/x/up\np/s/go", "one/x/down"});
}

TEST_CASE_FIXTURE(Fixture,
                  "a shared route's label names each of its programs once, as far as there is room") {
  const auto named = [&](const std::string& name, int first_value) {
    return load(fmt::format("name = '{}'\nstart = 's'\nvars.a = {}\nstates.s = {{}}", name, first_value));
  };
  const uint32_t first = named("first", 0).index;
  named("second", 0);
  named("second", 1);
  named("fir", 0);
  CHECK(library.route_labels().at(1) == "first/open\nsecond/open\nfir/open");
  named(std::string(40, 'x'), 0);
  named("last", 0);
  CHECK(library.route_labels().at(1) == "first/open\nsecond/open\nfir/open\n...");
  library.free({&first, 1});
  CHECK(library.route_labels().at(1).starts_with("second/open\nfir/open"));
}

TEST_CASE_FIXTURE(Fixture, "only a change makes a version") {
  CHECK(load(with_expression("a + 1")).version == 1);
  const std::vector<size_t> before = sizes();
  const Loaded again = load("# The same.\n" + with_expression("a+1"));
  CHECK(again.name == "p");
  CHECK(again.version == 1);
  CHECK_FALSE(again.is_new);
  CHECK(sizes() == before);

  CHECK(load(with_expression("a + 2")).is_new);
  CHECK(load(with_expression("a + 1")).version == 3);
  CHECK(catalog->versions[2].number == 3);
  CHECK(route(4, "go") == route(0, "go"));
}

TEST_CASE_FIXTURE(Fixture, "a load whose commit fails leaves no trace, and clients never see its names") {
  load(with_expression("1"));
  const std::vector<size_t> before = sizes();
  const std::string next = with_expression("2") + "[states.extra]\ncall = 'c'\nqueue = 'q'";
  const auto fail = [&] {
    CHECK(tables.names[name_of("p")].newest == 2);
    CHECK(name_of("extra") == 0);
    throw std::runtime_error("no");
  };
  CHECK_THROWS_WITH(library.load(space, compile(next, ""), 0, fail), "no");
  CHECK(sizes() == before);
  CHECK(tables.names[name_of("p")].newest == 1);
  CHECK(name_of("extra") == 0);
  CHECK_FALSE(library.has_queue(space, 1));

  CHECK(load(next).version == 2);
  CHECK(catalog->states[3].name == name_of("extra"));
  CHECK(library.route_labels().at(route(2, "go")) == "p/s/go");
  CHECK(library.has_queue(space, 1));
}

TEST_CASE_FIXTURE(Fixture, "a namespace gets only its part of the tables, and the others go on") {
  library.set_quota(space, {.parts = 4});
  fill("quota of 65536 states", versions_of(many_states([](Text) { return std::string(); })));
  const auto other = std::make_unique<shm::Catalog>();
  CHECK(library.load(library.add_space(*other), compile(kHead, "")).version == 1);
  CHECK_THROWS_WITH(library.load(space, compile(kHead, ""), limits::kTextBytes / 4 + 1),
                    doctest::Contains("bytes of program text"));
}

TEST_CASE_FIXTURE(Fixture, "an unsound program is not loaded") {
  Program program = compile(with_expression("a"), "");
  program.vars.clear();
  CHECK_THROWS_AS(library.load(space, program), Unsound);
  CHECK(tables.versions.empty());
}

TEST_CASE_FIXTURE(Fixture, "a load past a limit is refused and changes nothing") {
  SUBCASE("versions") { fill("4096 program versions", versions_of(kHead)); }
  SUBCASE("states") {
    fill("262144 states", versions_of(many_states([](Text) { return std::string(); })));
  }
  SUBCASE("table bytes") {
    std::string text = many_states([](Text) { return std::string(); });
    text.insert(text.find("go = "), numbered(255, [](Text i) { return "e" + i + " = []\n"; }));
    fill("bytes of code and dispatch tables", versions_of(text));
  }
  SUBCASE("names") {
    fill("32768 names", [](uint32_t number) {
      return compile(many_states([&](Text i) { return "call = '" + i + "." + std::to_string(number) + "'"; }),
                     "");
    });
    CHECK(load(kHead + "call = 'fits'").is_new);
    CHECK(name_of("fits") == catalog->name_count - 1);
  }
  SUBCASE("routes") {
    fill("16384 routes", [](uint32_t number) {
      const std::string rule = "rules = [{ on = 'go', set.a = " + std::to_string(number) + ", set.b = ";
      return compile(many_states([&](Text i) { return rule + i + " }]"; }), "");
    });
  }
}

}  // namespace agentgpu::program::test
