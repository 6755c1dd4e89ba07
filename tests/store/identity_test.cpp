// Which journals and stores belong together.
#include "store/identity.hpp"

#include <doctest/doctest.h>

#include "tests/store/fixture.hpp"

namespace agentgpu::test {
namespace {

std::string verdict_on(const journal::StorePosition& journal, const store::Identity& identity) try {
  store::check_pair("DIR", journal, identity);
  return "";
} catch (const store::Damage& damage) {
  return damage.what();
}

TEST_CASE("a journal and a store are a pair if a crash could have left them so") {
  struct Case {
    const char* situation;
    journal::StorePosition journal;  // Folder, start, the store's commits, blocks.
    store::Identity store;           // The same, and the earlier start.
    std::string cause;
  };
  const store::Identity used{{1, 20, 50, 70}, 20};
  const store::Identity starting{{1, 30, 51, 70}, 20};
  const store::Identity unused{{1, 10, 1, 0}, 0};
  const std::string apart = "the journal and the payload store are from different ";
  for (const Case& one : std::vector<Case>{
           {"a new folder", {}, {}, ""},
           {"a journal that has never had a store", {0, 0, 0, 9}, {}, ""},
           {"a crash before its first mark", {0, 0, 0, 9}, unused, ""},
           {"a crash before the first journal", {}, unused, ""},
           {"both at rest", {1, 20, 50, 70}, used, ""},
           {"each has gone on since the other looked", {1, 20, 40, 80}, used, ""},
           {"a crash before the journal had the new start", {1, 20, 50, 70}, starting, ""},
           {"a crash after that", {1, 30, 51, 71}, starting, ""},
           {"no store", {1, 20, 50, 70}, {}, "the payload store is missing or empty"},
           {"no journal", {}, used, "the journal is missing"},
           {"no journal, and a store that has served", {}, {{1, 10, 2, 0}, 10}, "the journal is missing"},
           {"another folder's journal", {2, 20, 50, 70}, used, apart + "folders"},
           {"an older store", {1, 20, 51, 70}, used, "the payload store is older than the journal"},
           {"an older journal",
            {1, 20, 50, 69},
            used,
            "the journal is older than the payload store, or has lost its end"},
           {"a copy that went on apart", {1, 21, 50, 70}, used, apart + "moments"},
           {"a journal from before there was a store", {0, 0, 0, 99}, used, apart + "moments"}}) {
    CAPTURE(std::string(one.situation));
    CHECK(verdict_on(one.journal, one.store) == (one.cause.empty() ? "" : "in DIR, " + one.cause));
  }
}

TEST_CASE("a store opens after any number of starts that never reached the journal") {
  const TemporaryFolder folder;
  journal::StorePosition journal;
  for (uint64_t life = 1; life <= 2; ++life) {
    for (int crashes = 0; crashes < 3; ++crashes) CHECK_NOTHROW(store::Store(folder.path(), journal));
    store::Store store(folder.path(), journal);
    const journal::StorePosition before = journal;
    journal = {store.pairing().folder, store.pairing().start, store.pairing().store_commits, life};
    store.space(std::to_string(life));
    store.commit();
    CHECK(verdict_on(before, store::read_identity(store.reading())) != "");
  }
}

TEST_CASE("a store of a later format, or another program's database, is refused and left as it is") {
  for (const auto& [change, cause] : {std::pair{"PRAGMA user_version = 4", "store format version 4"},
                                      {"PRAGMA application_id = 1", "another program's database"}}) {
    const TemporaryFolder folder;
    store::Store(folder.path(), {}).reading().run_script(change);
    const auto before = folder.files();
    const doctest::Contains message(cause);
    CHECK_THROWS_WITH(store::Store(folder.path(), {}), message);
    CHECK((folder.files() == before));
  }
}

}  // namespace
}  // namespace agentgpu::test
