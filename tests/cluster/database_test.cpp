// A cluster's URL, its history of terms, the log of the store's pages, and a store on such pages.
#include <doctest/doctest.h>

#include <algorithm>
#include <map>
#include <random>

#include "cluster/database/compression.hpp"
#include "cluster/database/history.hpp"
#include "cluster/database/page_log.hpp"
#include "cluster/database/url.hpp"
#include "journal/disk.hpp"
#include "store/store.hpp"

namespace agentgpu::test {
namespace {

// All that a user may get to see of a URL.
std::string said_of(const std::string& url) try {
  return cluster::Url(url).shown();
} catch (const std::invalid_argument& error) {
  return error.what();
}

TEST_CASE("a compressed write comes back whole, and one that is cut or has another length is damaged") {
  std::mt19937 random(1);
  std::string noise(100'000, 0);
  std::ranges::generate(noise, [&] { return static_cast<char>(random()); });
  std::string room;
  for (const std::string& bytes : {std::string(), std::string("a"), noise, std::string(4 << 20, 0)}) {
    std::string stored(cluster::compress(bytes, room));
    CHECK((cluster::decompress(stored, room) == bytes));
    for (const size_t size : {size_t{0}, size_t{4}, stored.size() - 1})
      CHECK(!cluster::decompress(std::string_view(stored).substr(0, size), room));
    for (const int bit : {0, 30, 31}) {
      std::string other = stored;
      other[bit / 8] = static_cast<char>(other[bit / 8] ^ 1 << bit % 8);
      CHECK(!cluster::decompress(other, room));
    }
  }
}

TEST_CASE("a URL's schema is taken out, and the rest goes to libpq") {
  const std::string start = "postgres://me:p%40ss@a:1,b:2/shop";
  CHECK(cluster::Url(start).schema() == "agentgpu");
  for (const char* query : {"?schema=x_1&sslmode=require", "?sslmode=require&schema=x_1"}) {
    const cluster::Url url(start + query);
    CHECK(url.schema() == "x_1");
    CHECK(url.for_libpq() == start + "?sslmode=require");
    CHECK(url.shown() == "postgresql://a,b:1,2/shop?schema=x_1");
  }
}

TEST_CASE("a wrong URL is refused with its cause") {
  for (const auto& [url, cause] : std::map<std::string, std::string>{
           {"host=a password=b", "it must begin with postgresql://"},
           {"postgresql://a/b\n", "a line break"},
           {"postgresql://a:port/b", "a port is no number"},
           {"postgresql://me:p@ss@a/b", "write @ as %40"},
           {"postgresql://me:p/ss@a/b", "and / as %2F"},
           {"postgresql://a/b?colour=red", "invalid URI query parameter"},
           {"postgresql://a/b?schema=", "a schema's name"},
           {"postgresql://a/b?schema=x\"y", "a schema's name"},
           {"postgresql://a/b?schema=" + std::string(64, 'x'), "a schema's name"}}) {
    CHECK_MESSAGE(said_of(url).find(cause) != std::string::npos, url, " gave ", said_of(url));
  }
}

TEST_CASE("no part of a password with odd characters is shown") {
  const std::string odd = "@/:?&=#%[],\"' \\";
  for (const auto& [before, after] : {std::pair{"postgresql://me:", "@host/db"},
                                      {"postgresql://me:", "@host:5432"},
                                      {"postgresql://host/db?password=", ""},
                                      {"postgresql://host:5432?user=me&password=", "&schema=x"}}) {
    std::string leak;
    for (const char first : odd) {
      for (const char second : odd) {
        const std::string url = before + std::string("QQ") + first + "QQ" + second + "QQ" + after;
        if (said_of(url).find('Q') != std::string::npos) leak = url + " gave " + said_of(url);
      }
    }
    CHECK(leak == "");
  }
}

TEST_CASE("commits are lost if the next term began before what was seen, or the term itself is gone") {
  std::vector<cluster::TermStart> history{{1, 11, {0, 0}}, {2, 22, {5, 7}}, {4, 44, {90, 90}}};
  CHECK(!cluster::is_lost({}, history));
  CHECK(!cluster::is_lost({1, 11, {5, 7}}, history));
  CHECK(cluster::is_lost({1, 11, {6, 7}}, history));
  CHECK(cluster::is_lost({1, 11, {5, 8}}, history));
  CHECK(cluster::is_lost({2, 99, {}}, history));
  CHECK(!cluster::is_lost({4, 44, {100, 100}}, history));

  history.clear();  // Only the latest terms are kept.
  for (int64_t number = 10; number < 1010; ++number) history.push_back({number, number, {}});
  CHECK(!cluster::is_lost({9, -1, {}}, history));
  CHECK(cluster::is_lost({10, -1, {}}, history));
}

TEST_CASE("the log of any changes to pages gives those pages back") {
  std::mt19937 random(1);
  cluster::Pages written;
  cluster::Pages read;
  for (int commit = 0; commit < 200; ++commit) {
    std::string changes;
    for (int count = 0; count < 3; ++count) {
      const uint32_t number = std::array{0U, 1U, 70'000U, UINT32_MAX}[random() % 4];
      store::Page page = written[number];
      for (auto spans = random() % 4; spans > 0; --spans) {
        const size_t bytes = 1 + random() % (size_t{1} << random() % 13);
        const size_t room = page.size() - bytes;
        std::fill_n(page.begin() + std::array{size_t{0}, room, random() % (room + 1)}[random() % 3], bytes,
                    static_cast<unsigned char>(random()));
      }
      cluster::log_changes(changes, number, std::exchange(written[number], page), page);
    }
    REQUIRE(cluster::apply_changes(changes, read));
    REQUIRE((read == written));
    cluster::Pages cut;
    REQUIRE(!cluster::apply_changes(changes.substr(0, changes.size() - 1), cut));
  }
}

TEST_CASE("a small change to a page takes few bytes of the log") {
  store::Page page{};
  page[1000] = 1;
  std::string changes;
  cluster::log_changes(changes, 0, {}, page);
  CHECK(changes.size() == 24);
}

// Pages that fail at a chosen call. A commit that fails may have been made.
class FailingPages final : public store::PageFile {
 public:
  FailingPages(std::vector<store::Page>& durable, int calls, bool keeps_last_commit)
      : durable_(durable), pages_(durable), calls_(calls), keeps_last_commit_(keeps_last_commit) {}

  [[nodiscard]] std::string path() const override { return "pages"; }
  [[nodiscard]] uint32_t page_count() const override { return static_cast<uint32_t>(pages_.size()); }
  const store::Page& read(uint32_t number) override {
    count_call();
    return pages_.at(number);
  }
  void write(uint32_t number, const store::Page& page) override {
    count_call();
    pages_.resize(std::max(page_count(), number + 1));
    pages_[number] = page;
  }
  void truncate(uint32_t count) override { pages_.resize(count); }
  void commit() override {
    if (calls_ > 0 || (calls_ == 0 && keeps_last_commit_)) durable_ = pages_;
    count_call();
  }
  void checkpoint() override { commit(); }

 private:
  void count_call() {
    if (calls_-- <= 0) throw journal::DiskError("the pages have failed");
  }

  std::vector<store::Page>& durable_;
  std::vector<store::Page> pages_;
  int calls_;
  bool keeps_last_commit_;
};

using Payloads = std::map<std::string, std::string>;

Payloads payloads_in(store::Store& store) {
  Payloads found;
  for (char key = 'a'; key <= 'h'; ++key) {
    const store::Id owner = store.find_key(store.space("space"), {&key, 1});
    if (owner == 0) continue;
    store.read(store.find(owner, ""), [&](const store::Store::Payload& one) { found[{key}] = one.data; });
  }
  return found;
}

void change_some(store::Store& store, Payloads& payloads, std::mt19937& random) {
  const store::Id space = store.space("space");
  for (int count = 0; count < 3; ++count) {
    const std::string key(1, static_cast<char>('a' + random() % 8));
    const store::Id known = store.find_key(space, key);
    if (known != 0 && random() % 3 == 0) {
      payloads.erase(key);
      store.forget(space, known);
    } else {
      const size_t bytes = random() % (size_t{1} << random() % 16);
      payloads[key] = std::string(bytes, static_cast<char>(random()));
      store.put(space, known != 0 ? known : store.make_key(space, key), {"", payloads[key]});
    }
  }
  store.collect_garbage();
}

TEST_CASE("a store on pages that fail at any call has all of each commit or none") {
  std::mt19937 random(2);
  std::vector<store::Page> durable;
  journal::StorePosition journal;
  Payloads committed;
  Payloads attempted;
  int commits_in_doubt = 0;
  for (int life = 0; life < 150; ++life) {
    CAPTURE(life);
    FailingPages pages(durable, life, life % 2 == 0);
    try {
      store::Store store(pages, journal);
      journal = {store.pairing().folder, store.pairing().start, store.pairing().store_commits, 1};
      const Payloads found = payloads_in(store);
      REQUIRE((found == committed || found == attempted));
      commits_in_doubt += found != committed ? 1 : 0;
      committed = attempted = found;
      REQUIRE(store.reading().integer("SELECT integrity_check = 'ok' FROM pragma_integrity_check") == 1);
      for (;; committed = attempted) {
        change_some(store, attempted, random);
        if (random() % 4 == 0) store.shrink();
        store.commit();
      }
    } catch (const journal::DiskError& error) {
      REQUIRE(std::string(error.what()) == "the pages have failed");
    }
  }
  CHECK(commits_in_doubt > 0);
}

TEST_CASE("a payload that is forgotten is in none of the pages, which are fewer") {
  std::vector<store::Page> durable;
  FailingPages pages(durable, INT32_MAX, false);
  store::Store store(pages, {});
  const auto pages_with_secret = [&] {
    return std::ranges::count_if(durable, [](const store::Page& page) {
      return std::string_view(reinterpret_cast<const char*>(page.data()), page.size()).find("~~~~~~~~") !=
             std::string_view::npos;
    });
  };
  const store::Id space = store.space("space");
  const store::Id key = store.make_key(space, "key");
  for (size_t i = 1; i <= 40; ++i) store.put(space, key, {std::to_string(i), std::string(i * i * 20, '~')});
  store.commit();
  const size_t full = durable.size();
  CHECK(pages_with_secret() > 100);

  store.forget(space, key);
  while (store.collect_garbage() || store.shrink()) store.commit();
  store.empty_log();
  CHECK(pages_with_secret() == 0);
  CHECK(durable.size() < full);
}

}  // namespace
}  // namespace agentgpu::test
