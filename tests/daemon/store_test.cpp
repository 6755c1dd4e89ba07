// The payload store, through the library and a real daemon.
#include <doctest/doctest.h>
#include <fmt/core.h>
#include <poll.h>

#include <filesystem>
#include <random>
#include <thread>

#include "shm/limits.hpp"
#include "tests/daemon/support/agents.hpp"
#include "tests/daemon/support/payloads.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;
using doctest::test_suite;
namespace fs = std::filesystem;

constexpr size_t kMiB = 1 << 20;

// Returns with some of its pieces stored, and the rest not sent.
void put_in_part(const DaemonDir& dir, Store& store, std::string_view key, std::string_view data) {
  store.submit(std::array{store_request(AGENTGPU_PUT, key, "", data)});
  REQUIRE(eventually([&] {
    REQUIRE_FALSE(store.wait(0ms));
    return fs::file_size(dir.state_dir() + "/store.sqlite-wal") > 2 * kMiB;
  }));
}

TEST_CASE("a client that stops reading holds up no other's writes, and gets its answer later" *
          test_suite("store")) {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    Store stalled(dir.socket());
    Store other(dir.socket());
    const std::string large(3 * kMiB, 'x');
    CHECK(put(other, "large", large));
    stalled.submit(std::array{store_request(AGENTGPU_GET, "large")});
    pollfd reply{stalled.fd(), POLLIN, 0};
    REQUIRE(::poll(&reply, 1, std::chrono::milliseconds(kPatience).count()) == 1);

    for (int i = 0; i < 20; ++i) CHECK(put(other, "small", std::to_string(i)));
    CHECK((data_of(stalled.wait(kPatience).value()[0]) == large));
  });
}

TEST_CASE("others write and step while the largest payload is stored, and never see a part of it" *
          test_suite("store")) {
  const DaemonDir dir(Mode::kDurable);
  const Daemon daemon(dir);
  Store heavy(dir.socket());
  Store other(dir.socket());
  Counter counter(dir, "a");
  std::string large(kIsSanitized ? 24 * kMiB : limits::kPayloadBytes, 'x');
  for (size_t at = 0; at < large.size(); at += 4096) large[at] = static_cast<char>(at / 4096 % 251);

  int writes_before_it = 0;
  for (heavy.submit(std::array{store_request(AGENTGPU_PUT, "large", "", large)}); !heavy.wait(0ms);) {
    REQUIRE(put(other, "small", "x"));
    counter.step();
    const std::optional<std::string> seen = get(other, "large");
    REQUIRE((!seen || seen == large));
    writes_before_it += seen ? 0 : 1;
  }
  CHECK(writes_before_it >= 10);
  CHECK((get(other, "large") == large));
  large.resize(limits::kPayloadBytes + 1);
  CHECK(try_to_put(heavy, "too large", large) == AGENTGPU_ERROR_INVALID);
}

TEST_CASE("through kills and stops, no payload is lost or added twice, and charges add up exactly" *
          test_suite("store")) {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  const Client client(dir.socket());
  std::array stores{Store(dir.socket(), client.get()), Store(dir.socket(), client.get())};
  const auto data_for = [](int round) {
    return std::string(round % 4 == 0 ? kMiB + round : round, static_cast<char>(round));
  };
  const int rounds = scaled(30, 8);
  std::mt19937 random;
  int64_t sum = 0;
  for (int round = 1; round <= rounds; ++round) {
    for (Store& store : stores) {
      const std::string key = fmt::format("{} {}", round, &store - stores.data());
      // Without its receipt, a charge that was carried out again would count again.
      store.submit(std::array{store_request(AGENTGPU_ADD, key, "", data_for(round)),
                              store_request(AGENTGPU_CHARGE, "receipts", key, "budget", round),
                              store_request(AGENTGPU_FORGET, "receipts")});
      sum += round;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
    daemon.restart(round % 5 == 0 ? SIGTERM : SIGKILL);
    int64_t highest = 0;
    for (Store& store : stores) {
      const auto answers = store.wait(kPatience).value();
      REQUIRE(answers.size() == 1);
      highest = std::max(highest, answers[0].number);
    }
    REQUIRE(highest == sum);
  }
  daemon.restart();
  for (int round = 1; round <= rounds; ++round) {
    for (const int store : {0, 1})
      CHECK((get(stores[0], fmt::format("{} {}", round, store)) == data_for(round)));
  }
}

TEST_CASE("no write of a client takes effect after it has left, and its pieces are given back" *
          test_suite("store")) {
  for (const bool is_away : {false, true}) {
    CAPTURE(is_away);
    const DaemonDir dir(Mode::kDurable);
    Daemon daemon(dir, {.flags = {"--quota-store-mb=17"}});
    std::optional<Client> client(std::in_place, dir.socket());
    Store store(dir.socket(), client->get());
    const std::string large(16 * kMiB, 'x');
    put_in_part(dir, store, "k", large);
    if (is_away) daemon.restart();
    client.reset();
    REQUIRE(eventually([&] { return dir.client_locks() == 0; }));

    Store heir(dir.socket());
    CHECK_FALSE(get(heir, "k"));
    CHECK(agentgpu_store_wait(store.get(), -1, nullptr) == AGENTGPU_ERROR_CLOSED);
    CHECK_FALSE(get(heir, "k"));
    CHECK(eventually([&] { return put(heir, "other", large); }));
  }
}

TEST_CASE("a handle goes on with its own folder, from any working directory, and with no other" *
          test_suite("store")) {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  const Client client(dir.socket());
  const fs::path home = fs::current_path();
  fs::current_path(dir.folder());
  Store store("socket", client.get());
  fs::current_path(home);
  Store without_client(dir.socket());
  daemon.restart();
  CHECK(put(store, "k", "kept"));
  CHECK(try_to_put(without_client, "k", "late") == AGENTGPU_ERROR_CLOSED);

  daemon.kill();
  fs::rename(dir.state_dir(), dir.folder() + "/own");
  std::optional<std::string> expected;
  SUBCASE("a new one") {}
  SUBCASE("a copy") {
    fs::copy(dir.folder() + "/own", dir.state_dir(), kWholeFolder);
    expected = "kept";
  }
  daemon.start();
  CHECK(try_to_put(store, "k", "late") == AGENTGPU_ERROR_CLOSED);
  Store fresh(dir.socket());
  CHECK(get(fresh, "k") == expected);
}

TEST_CASE("a writer's second connection takes over from its first" * test_suite("store")) {
  const DaemonDir dir;
  const Daemon daemon(dir);
  const auto connect = [&] {
    client::Connection connection(dir.socket());
    connection.ask(shm::MessageKind::kStore, shm::MessageKind::kDone, shm::as_body(shm::StoreBody{0, 7}));
    return connection;
  };
  const client::Connection first = connect();
  const client::Connection second = connect();
  CHECK(eventually([&] { return first.has_hung_up(); }));
  CHECK_FALSE(second.has_hung_up());
}

bool is_in_a_file(const DaemonDir& dir, std::string_view text) {
  return std::any_of(fs::directory_iterator(dir.state_dir()), {}, [text](const fs::directory_entry& entry) {
    return entry.path().filename() != "clients" && mentions(contents_of(entry.path()), text);
  });
}

TEST_CASE("a purged key leaves the files of both halves, also if the daemon is killed or stopped first" *
          test_suite("store")) {
  constexpr std::string_view kKey = "alice@example.com";
  for (const int signal : {0, SIGKILL, SIGTERM}) {
    CAPTURE(signal);
    const DaemonDir dir(Mode::kDurable);
    Daemon daemon(dir);
    Counter kept(dir, "bob@example.com");
    Counter counter(dir, std::string(kKey));
    counter.step();
    REQUIRE(ask(counter.client, close(counter.session)).status == AGENTGPU_APPLIED);
    REQUIRE(is_in_a_file(dir, kKey));
    Store store(dir.socket());
    CHECK(put(store, kKey, kKey));
    StoreRequest forget = store_request(AGENTGPU_FORGET, kKey);
    forget.flags = AGENTGPU_PURGE;
    store.carry_out({&forget, 1});

    if (signal != 0) daemon.kill(signal);
    if (signal == SIGTERM) CHECK_FALSE(is_in_a_file(dir, kKey));
    if (signal != 0) daemon.start();
    CHECK(eventually([&] { return !is_in_a_file(dir, kKey); }));
    daemon.restart();
    CHECK_FALSE(is_in_a_file(dir, kKey));
    kept.step();
  }
}

TEST_CASE("a forked child makes its own handle, and its parent's goes on" * test_suite("store")) {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Client client(dir.socket());
  std::optional<Store> store(std::in_place, dir.socket(), client.get());
  store->submit(std::array{store_request(AGENTGPU_ADD, "parent", "", "under way")});
  Child child([&](const Child::Pause& pause) {
    CHECK(agentgpu_store_wait(store->get(), 0, nullptr) == AGENTGPU_ERROR_CLOSED);
    CHECK_THROWS_WITH(Store(dir.socket(), client.get()), doctest::Contains("must poll its client"));
    CHECK_FALSE(client.wait(0ms));
    store.emplace(dir.socket(), client.get());
    pause();
    CHECK(put(*store, "child", "its own"));
  });
  CHECK(store->wait(kPatience).value().empty());
  daemon.restart();
  child.finish();
  CHECK(get(*store, "parent") == "under way");
  CHECK(get(*store, "child") == "its own");
}

TEST_CASE("a load if absent leaves a program of that name as it is" * test_suite("store")) {
  const DaemonDir dir;
  const Daemon daemon(dir);
  const auto text_with = [](int value) {
    return fmt::format("name = 'p'\nstart = 's'\nvars = {{ v = {} }}\n[states.s]", value);
  };
  const auto load_if_absent = [&](int value) {
    const std::string text = text_with(value);
    agentgpu_loaded loaded{};
    REQUIRE(agentgpu_load_if_absent(dir.socket().c_str(), "p", text.data(), text.size(), &loaded) == 0);
    return fmt::format("version {}, {}", loaded.version, loaded.is_new != 0 ? "new" : "present");
  };
  CHECK(load_if_absent(1) == "version 1, new");
  CHECK(load_if_absent(2) == "version 1, present");
  CHECK(load("p", text_with(2), dir.socket()).version == 2);
  CHECK(load_if_absent(1) == "version 2, present");
}

}  // namespace
}  // namespace agentgpu::test
