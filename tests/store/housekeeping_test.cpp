// Expiry, the rows of runs, and purges. The date is passed in.
#include "store/housekeeping.hpp"

#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "shm/protocol.hpp"
#include "store/schema.hpp"
#include "tests/oracle/rng.hpp"
#include "tests/store/fixture.hpp"

namespace agentgpu::test {
namespace {

void expire_at(Host& host, int64_t now_ms) {
  while (host.store().expire(now_ms)) {
  }
}

// One column, with a line for each row.
std::string lines_of(Host& host, const char* sql, int column = 0) {
  std::string lines;
  for (store::Rows rows = host.store().reading().query(sql); rows.next();)
    lines += fmt::format("{}\n", rows.bytes(column));
  return lines;
}

std::string runs_in(Host& host) {
  return lines_of(
      host,
      "SELECT printf('%s %s %d-%d %s %d %d %d %d %.2f', key, agent, began_ms, ended_ms, ending, steps,"
      " tool_calls, input_tokens, output_tokens, cost) FROM runs ORDER BY id");
}

TEST_CASE("a key expires at its time, unless that was called off") {
  Host host;
  Handle handle(host, {.space = "s"});
  for (const char* key : {"soon", "never", "called off", "too far"}) handle.carry_out({{AGENTGPU_PUT, key}});
  handle.carry_out({{AGENTGPU_EXPIRE, "soon", "", "", 1000},
                    {AGENTGPU_EXPIRE, "called off", "", "", 1000},
                    {AGENTGPU_EXPIRE, "called off"},
                    {AGENTGPU_EXPIRE, "too far", "", "", INT64_MAX}});
  const auto keys_at = [&](int64_t after_ms) {
    expire_at(host, host.now_ms + after_ms);
    return lines_of(host, "SELECT key FROM keys ORDER BY id");
  };
  CHECK(keys_at(999) == "soon\nnever\ncalled off\ntoo far\n");
  CHECK(keys_at(1000) == "never\ncalled off\ntoo far\n");
  CHECK(host.bytes_of("s") == host.bytes_in_tables());
}

TEST_CASE("a run's row has its times, ending and usage, and can outlast its key for a time") {
  Host host;
  host.now_ms = 100;
  Handle handle(host, {.space = "s"});
  const std::string usage(shm::as_body(agentgpu_run_end{0, 0, {1, 2, 3, 4, 0.5}}));
  handle.carry_out({{AGENTGPU_BEGIN_RUN, "k", "writer"}, {AGENTGPU_PUT, "k", "n", "text"}});
  CHECK(runs_in(host) == "k writer 100-0  0 0 0 0 0.00\n");
  handle.carry_out({{AGENTGPU_END_RUN, "k", "done", usage, 250}});
  CHECK(runs_in(host) == "k writer 100-250 done 1 2 3 4 0.50\n");

  SUBCASE("a retry takes it up again") {
    handle.carry_out({{AGENTGPU_BEGIN_RUN, "k", "editor", "", 300}});
    CHECK(runs_in(host) == "k editor 100-0  1 2 3 4 0.50\n");
    handle.carry_out({{AGENTGPU_FORGET, "k"}});
  }
  SUBCASE("it stays for as long as was asked") {
    CHECK(handle.carry_out({{AGENTGPU_FORGET, "k", "", "", 50}, {AGENTGPU_GET_ALL, "k"}}).empty());
    expire_at(host, 149);
    CHECK(runs_in(host) == "k writer 100-250 done 1 2 3 4 0.50\n");
    expire_at(host, 150);
  }
  CHECK(runs_in(host).empty());
  CHECK(host.bytes_of("s") == 0);
}

TEST_CASE("payloads are found by key, and what expires by date, through an index") {
  Host host;
  for (const auto& [sql, index] :
       {std::pair{"EXPLAIN QUERY PLAN SELECT id FROM runs WHERE space = ? AND idle_ms < ?",
                  "runs_by_idleness"},
        {"EXPLAIN QUERY PLAN SELECT name FROM keys CROSS JOIN payloads ON owner = keys.id WHERE keys.id = 1",
         "payloads_by_name (owner=?)"},
        {"EXPLAIN QUERY PLAN SELECT id FROM runs WHERE expires_ms <= ?", "runs_by_expiry"},
        {"EXPLAIN QUERY PLAN SELECT id FROM runs WHERE space = ? AND expires_ms IS NOT NULL ORDER BY id",
         "runs_of_forgotten_keys"},
        {"EXPLAIN QUERY PLAN SELECT id FROM keys WHERE expires_ms <= ?", "keys_by_expiry"}}) {
    const std::string plan = lines_of(host, sql, 3);
    CAPTURE(plan);
    CHECK(plan.starts_with("SEARCH"));
    CHECK(plan.find(index) != std::string::npos);
    CHECK(plan.find("TEMP B-TREE") == std::string::npos);
  }
}

TEST_CASE("the journal is asked for a purge after 1 s, then every 30 s at most, and again after a crash") {
  const TemporaryFolder folder;
  Host host(folder);
  Handle handle(host, {.space = "s"});
  const Request purge{.kind = AGENTGPU_FORGET, .key = "k", .flags = AGENTGPU_PURGE};
  int wakes = 0;
  std::optional<store::Housekeeping> housekeeping;
  const auto start = [&] { housekeeping.emplace(host.store(), [&] { ++wakes; }); };
  const auto wakes_at = [&](int64_t after_ms) {
    while (housekeeping->advance(host.now_ms + after_ms) == 0) {
    }
    host.store().commit();
    return wakes;
  };
  const auto finish_purge = [&] {
    host.store().pairing().purges_done = host.store().pairing().purges_wanted.load();
  };

  start();
  handle.carry_out({purge});
  CHECK(wakes_at(0) == 0);
  CHECK(wakes_at(999) == 0);
  CHECK(wakes_at(1000) == 1);
  handle.carry_out({purge});  // Too late for that one.
  finish_purge();
  CHECK(wakes_at(2000) == 1);
  CHECK(wakes_at(30'999) == 1);
  CHECK(wakes_at(31'000) == 2);

  host.restart();
  start();
  CHECK(wakes_at(32'000) == 2);
  CHECK(wakes_at(33'000) == 3);
  finish_purge();
  CHECK(wakes_at(34'000) == 3);
  host.restart();
  CHECK(host.store().purges_owed() == 0);
}

constexpr std::string_view kSecret = "secret-";

// The numbers of the texts that are in any of its files.
std::set<int> secrets_in(const TemporaryFolder& folder) {
  std::set<int> found;
  for (const auto& [path, bytes] : folder.files()) {
    for (size_t at = 0; (at = bytes.find(kSecret, at)) != std::string::npos;) {
      at += kSecret.size();
      const std::string digits = bytes.substr(at, 6);
      if (digits.find_first_not_of("0123456789") == 5 && digits[5] == ';') found.insert(std::stoi(digits));
    }
  }
  return found;
}

TEST_CASE("after a purge no forgotten key or payload is in any file, and the file has shrunk") {
  constexpr int kBatches = 40;
  constexpr int kKeysInBatch = 200;
  const auto text_of = [](int number) { return fmt::format("{}{:05};", kSecret, number); };
  oracle::Rng rng(1);
  const TemporaryFolder folder;
  Host host(folder);
  Handle handle(host, {.space = "s"});
  store::Housekeeping housekeeping(host.store(), [] {});

  std::vector<int> kept;
  for (int batch = 0; batch < kBatches; ++batch) {
    std::vector<Request> requests;
    for (int i = 0; i < kKeysInBatch; ++i) {
      const std::string text = text_of(kept.emplace_back(batch * kKeysInBatch + i));
      const std::string label = text + '\0';
      requests.push_back({AGENTGPU_BEGIN_RUN, text, text,
                          std::string(sizeof(agentgpu_run_start), '\0').append(label + label)});
      requests.push_back(
          {AGENTGPU_END_RUN, text, "failed", std::string(sizeof(agentgpu_run_end), '\0') + text});
      requests.push_back(
          {AGENTGPU_PUT, text, "n", std::string(rng.below(rng.percent(2) ? 9000 : 300), '.') + text});
    }
    handle.carry_out(requests);
  }
  host.store().empty_log();
  const uintmax_t full_bytes = std::filesystem::file_size(store::path_in(folder.path()));

  // A stale copy of a row does no harm until that row is forgotten, so the purges come in between.
  for (rng.shuffle(kept); kept.size() > 1000;) {
    const std::set<int> before(kept.begin(), kept.end());
    std::vector<Request> requests;
    for (int i = 0; i < 1000; ++i, kept.pop_back())
      requests.push_back({AGENTGPU_FORGET, text_of(kept.back())});
    handle.carry_out(requests);
    CHECK(
        std::ranges::includes(before, secrets_in(folder)));  // The last purge's don't come back from a cache.
    while (!housekeeping.purge_now(host.now_ms)) host.store().commit();
    CHECK(secrets_in(folder) == std::set(kept.begin(), kept.end()));
  }
  CHECK(std::filesystem::file_size(store::path_in(folder.path())) < full_bytes / 2);
  CHECK(lines_of(host, "PRAGMA integrity_check") == "ok\n");
}

TEST_CASE("the file of a store that is held does not change, and the purge waits") {
  const TemporaryFolder folder;
  Host host(folder);
  Handle handle(host, {.space = "s"});
  store::Housekeeping housekeeping(host.store(), [] {});
  const auto file = [&] { return folder.files().at(std::string(store::kFileName)); };
  handle.carry_out({{AGENTGPU_PUT, "secret-00001;"}});
  host.store().hold();
  const std::string before = file();
  handle.carry_out({{AGENTGPU_FORGET, "secret-00001;"}, {AGENTGPU_PUT, "k", "n", std::string(6 << 20, 'x')}});
  CHECK(housekeeping.purge_now(host.now_ms));
  CHECK((file() == before));

  host.store().release();
  while (!housekeeping.purge_now(host.now_ms)) host.store().commit();
  CHECK(secrets_in(folder).empty());
}

}  // namespace
}  // namespace agentgpu::test
