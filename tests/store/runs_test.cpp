// The table of runs: listings and sums beside a plain model, what they cost, retention, verify and salvage.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "agentgpu/agentgpu_runs.hpp"
#include "shm/protocol.hpp"
#include "store/housekeeping.hpp"
#include "store/salvage.hpp"
#include "store/schema.hpp"
#include "store/verify.hpp"
#include "tests/oracle/rng.hpp"
#include "tests/store/fixture.hpp"

namespace agentgpu::test {
namespace {

using Keys = std::vector<std::string>;

Request beginning(const std::string& key, const std::string& agent, const Labels& labels = {},
                  int64_t at_ms = 0, int64_t turn = 0) {
  std::string data(shm::as_body(agentgpu_run_start{turn}));
  for (const auto& [name, value] : labels) data.append(name).append(1, '\0').append(value).append(1, '\0');
  return {AGENTGPU_BEGIN_RUN, key, agent, data, at_ms};
}

Request ending(const std::string& key, const std::string& how, const agentgpu_run_end& end = {},
               const std::string& reason = {}) {
  return {AGENTGPU_END_RUN, key, how, std::string(shm::as_body(end)) + reason};
}

Request listing(const RunFilter& filter, int64_t limit = 0) {
  return {AGENTGPU_LIST_RUNS, filter.key, "", detail::data_of(filter), limit};
}

agentgpu_answer view_of(const Answer& one) {
  return {one.request,     one.name.data(), one.data.data(), one.name.size(),
          one.data.size(), one.number,      one.kind};
}

std::vector<RunRow> rows_in(const Answers& answers) {
  std::vector<RunRow> rows;
  for (const Answer& answer : answers) rows.push_back(run_row_of(view_of(answer)));
  return rows;
}

Keys keys_listed(Handle& handle, const RunFilter& filter = {}, int64_t limit = 0) {
  Keys keys;
  for (const Answer& answer : handle.carry_out({listing(filter, limit)})) keys.push_back(answer.name);
  return keys;
}

void keep_house(Host& host) {
  store::Housekeeping housekeeping(host.store(), [] {});
  while (housekeeping.advance(host.now_ms) == 0) {
  }
  host.store().commit();
}

journal::StorePosition position_of(Host& host) {
  const journal::Pairing& pairing = host.store().pairing();
  return {pairing.folder, pairing.start, pairing.store_commits, 1};
}

bool is_selected(const RunRow& row, const RunFilter& filter) {
  return (filter.key.empty() || filter.key == row.key) &&
         (filter.agent.empty() || filter.agent == row.agent) &&
         (filter.ending.empty() || filter.ending == row.ending) &&
         (!filter.is_under_way || row.ending.empty()) && row.began_ms >= filter.since_ms &&
         (filter.until_ms == 0 || row.began_ms < filter.until_ms) &&
         std::ranges::all_of(filter.labels,
                             [&](const auto& one) { return std::ranges::count(row.labels, one); });
}

RunFilter random_filter(oracle::Rng& rng) {
  RunFilter filter;
  if (rng.percent(10)) filter.key = std::to_string(rng.below(2000));
  if (rng.percent(40)) filter.agent = rng.one_of({"a", "b"});
  if (rng.percent(40)) filter.ending = rng.one_of({"done", "failed"});
  for (const char* name : {"tenant", "user"}) {
    if (rng.percent(40)) filter.labels.emplace_back(name, rng.one_of({"1", "2", ""}));
  }
  if (rng.percent(30)) filter.since_ms = rng.between(1, 40);
  if (rng.percent(30)) filter.until_ms = rng.between(1, 60);
  filter.is_under_way = filter.ending.empty() && rng.percent(15);
  return filter;
}

// Many begin in the same millisecond, and not in the order of their dates. Returns them newest first.
std::vector<RunRow> store_random_runs(Handle& handle, oracle::Rng& rng) {
  std::vector<RunRow> rows;
  std::vector<Request> requests;
  for (int i = 0; i < 2000; ++i) {
    const RunFilter like = random_filter(rng);
    RunRow row;
    row.key = std::to_string(i);
    row.agent = like.agent;
    row.labels = like.labels;
    row.ending = like.ending;
    row.began_ms = rng.between(1, 50);
    row.usage.steps = row.ending.empty() ? 0 : rng.between(1, 9);
    requests.push_back(beginning(row.key, row.agent, row.labels, row.began_ms));
    if (!row.ending.empty() && rng.percent(20))  // It is retried.
      requests.insert(requests.end(), {ending(row.key, "failed"), requests.back()});
    if (!row.ending.empty()) requests.push_back(ending(row.key, row.ending, {0, 0, row.usage}));
    if (rng.percent(10)) {
      requests.push_back({AGENTGPU_FORGET, row.key});
    } else {
      rows.push_back(row);
    }
  }
  REQUIRE(handle.carry_out(requests).empty());
  std::ranges::stable_sort(rows, {}, &RunRow::began_ms);
  std::ranges::reverse(rows);
  return rows;
}

TEST_CASE("pages and sums of runs are those of a plain model, also if the daemon restarts within one") {
  oracle::Rng rng(1);
  const TemporaryFolder folder;
  Host host(folder);
  Handle handle(host, {.space = "s", .client_id = 1});
  Handle(host, {.space = "other"}).carry_out({beginning("1", "a", {{"user", "1"}}, 20)});
  const std::vector<RunRow> rows = store_random_runs(handle, rng);

  int restarts = 0;
  for (int i = 0; i < 60; ++i) {
    RunFilter filter = random_filter(rng);
    Keys expected;
    std::map<std::optional<std::string>, std::pair<int64_t, int64_t>> expected_sums;
    for (const RunRow& row : rows) {
      if (!is_selected(row, filter)) continue;
      expected.push_back(row.key);
      const auto user = std::ranges::find(row.labels, "user", &Labels::value_type::first);
      auto& [runs, steps] =
          expected_sums[user == row.labels.end() ? std::nullopt : std::optional(user->second)];
      ++runs;
      steps += row.usage.steps;
    }

    handle.submit({{AGENTGPU_SUM_RUNS, filter.key, "user", detail::data_of(filter), AGENTGPU_BY_LABEL}});
    handle.step();
    if (!handle.batch.is_done() && restarts++ % 2 == 0) host.restart();
    decltype(expected_sums) sums;
    for (const Answer& answer : handle.finish()) {
      const RunSum sum = run_sum_of(view_of(answer));
      REQUIRE(sums.try_emplace(sum.group, sum.runs, sum.usage.steps).second);
    }
    REQUIRE((sums == expected_sums));

    Keys paged;
    for (std::vector<RunRow> page;
         !(page = rows_in(handle.carry_out({listing(filter, rng.one_of({7, 100, 1500}))}))).empty();) {
      for (const RunRow& row : page) paged.push_back(row.key);
      filter.until_ms = page.back().began_ms;
      filter.until_id = page.back().id;
    }
    REQUIRE((paged == expected));
  }
  CHECK(restarts > 2);
  CHECK(store::verify(folder.path(), position_of(host)).runs == rows.size() + 1);
}

TEST_CASE("a page of runs takes no more steps of SQLite in a table that is 20 times as large") {
  Host host;
  Handle handle(host, {.space = "s"});
  const Labels rare{{"user", "rare"}};
  const Labels common{{"tenant", "0"}};
  const std::vector<RunFilter> filters{
      {},
      {.key = "7"},
      {.agent = "1"},
      {.ending = "failed"},
      {.ending = "refused"},
      {.labels = rare},
      {.labels = common},
      {.labels = {rare[0], common[0]}},
      {.agent = "0", .labels = rare},
      {.agent = "0", .ending = "failed"},      // Each is common, and none is both.
      {.ending = "failed", .labels = common},  // The same.
      {.since_ms = 1, .until_ms = 2, .until_id = 200},
      {.labels = common, .is_under_way = true}};
  int stored = 0;
  const auto steps_with = [&](int runs) {
    std::vector<Request> requests;
    for (; stored < runs; ++stored) {
      const std::string key = std::to_string(stored);
      const std::string half = std::to_string(stored % 2);
      requests.push_back(beginning(key, half, {{"tenant", half}, {"user", stored < 9 ? "rare" : key}}, 2));
      if (stored > 2) requests.push_back(ending(key, half == "0" ? "done" : "failed"));
    }
    handle.carry_out(requests);
    std::vector<int64_t> steps;
    for (const RunFilter& filter : filters) {
      const int64_t before = host.store().reading().steps();
      handle.carry_out({listing(filter, 20)});
      steps.push_back(host.store().reading().steps() - before);
    }
    return steps;
  };
  const std::vector<int64_t> few = steps_with(200);
  const std::vector<int64_t> many = steps_with(4000);
  for (size_t i = 0; i < filters.size(); ++i) CHECK_MESSAGE((few[i] > 0 && many[i] <= few[i] * 5 / 4), i);
}

TEST_CASE("a query that finds nothing for long, and the forgetting of a long chat, take many short frames") {
  Host host;
  Handle handle(host, {.space = "s"});
  std::vector<Request> requests{{AGENTGPU_PUT, "chat", "n", "text"}};
  for (int turn = 1; turn <= 4000; ++turn)
    requests.push_back(beginning("chat", "a", {{turn % 2 == 0 ? "even" : "odd", "yes"}}, 0, turn));
  handle.carry_out(requests);
  for (const Request& request :
       {listing({.labels = {{"even", "yes"}, {"odd", "yes"}}}), Request{AGENTGPU_FORGET, "chat"}}) {
    int frames = 0;
    for (handle.submit({request}); !handle.batch.is_done(); ++frames) {
      const int64_t before = host.store().work();
      handle.step();
      REQUIRE(host.store().work() - before < int64_t{2} * shm::kFrameBytesMax);
    }
    CHECK(frames > 3);
    CHECK(handle.finish().empty());
  }
  CHECK(host.bytes_of("s") == 0);
  CHECK(host.store().reading().integer("SELECT count(*) FROM run_index") == 0);
}

TEST_CASE("each turn has its row, and a sum keeps the spending of nested runs apart") {
  Host host;
  Handle handle(host, {.space = "s"});
  handle.carry_out({beginning("chat", "a", {{"user", "u"}}, 500, 1),
                    ending("chat", "failed", {1, AGENTGPU_ESTIMATED, {1, 2, 3, 4, 0.5}}, "why"),
                    beginning("chat", "a", {}, 400, 2), ending("chat", "done", {1, 0, {}}),
                    beginning("inner", "a"),
                    ending("inner", "done", {0, AGENTGPU_NESTED, {1, 0, 3, 0, 0.25}})});
  const std::vector<RunRow> turns = rows_in(handle.carry_out({listing({.key = "chat"})}));
  REQUIRE(turns.size() == 2);
  CHECK(
      (turns[0].turn == 2 && turns[0].ending.empty() && turns[0].labels.empty() && turns[0].began_ms == 500));
  CHECK((turns[1].reason == "why" && turns[1].is_estimated && turns[1].labels == Labels{{"user", "u"}}));

  const Answers sums = handle.carry_out({{AGENTGPU_SUM_RUNS, "", "", "", AGENTGPU_BY_AGENT}});
  const RunSum sum = run_sum_of(view_of(sums.at(0)));
  CHECK((sum.group == "a" && sum.runs == 3 && sum.under_way == 1 && sum.is_estimated));
  CHECK((sum.usage.steps == 2 && sum.usage.input_tokens == 3 && sum.usage.cost == 0.5 &&
         sum.nested.cost == 0.25));
}

TEST_CASE("a run that begins only if its record was stored does not reopen another's, even across frames") {
  Host host;
  Handle handle(host, {.space = "s"});
  Request begin = beginning("k", "a");
  begin.flags = AGENTGPU_IF_STORED;
  handle.carry_out({{AGENTGPU_ADD, "k", "start"}, begin, ending("k", "done")});
  for (const size_t fillers : {0U, shm::kFrameOperationsMax - 1}) {
    std::vector<Request> requests(fillers, {AGENTGPU_FORGET_IDLE, "", "", "", INT64_MAX});
    requests.insert(requests.end(), {{AGENTGPU_ADD, "k", "start"}, begin});
    CHECK(handle.carry_out(requests) == Answers{{fillers, AGENTGPU_EXISTS}});
    CHECK(keys_listed(handle, {.ending = "done"}) == Keys{"k"});
  }
}

TEST_CASE("retention forgets a key only once its last row has ended and it has been idle") {
  Host host;
  Handle handle(host, {.space = "s"});
  Handle other(host, {.space = "other"});
  other.carry_out({beginning("old", "a"), ending("old", "done")});
  for (const char* key : {"old", "touched", "retried", "chat", "used again"})
    handle.carry_out({{AGENTGPU_PUT, key, "n", "text"}, beginning(key, "a"), ending(key, "done")});
  handle.carry_out({beginning("retried", "a"),
                    beginning("chat", "a", {}, 0, 1),
                    {AGENTGPU_FORGET, "used again", "", "", INT64_MAX},
                    {AGENTGPU_PUT, "used again", "n", "text"},
                    beginning("used again", "a")});
  host.now_ms += 1000;
  handle.carry_out({{AGENTGPU_TOUCH, "touched"}, {AGENTGPU_FORGET_IDLE, "", "", "", 1000}});
  keep_house(host);
  CHECK(keys_listed(handle).size() == 7);

  handle.carry_out({{AGENTGPU_FORGET_IDLE, "", "", "", 999}});
  keep_house(host);
  CHECK(keys_listed(handle) == Keys{"used again", "chat", "chat", "retried", "touched"});
  CHECK(handle.carry_out({{AGENTGPU_GET_ALL, "old"}, {AGENTGPU_GET_ALL, "used again"}}) ==
        Answers{{1, AGENTGPU_PAYLOAD, "n", "text"}});

  handle.carry_out(
      {ending("chat", "done", {1, 0, {}}), ending("retried", "done"), ending("used again", "done")});
  host.now_ms += 1000;
  keep_house(host);
  CHECK(keys_listed(handle).size() == 5);  // The request is not a standing one.
  handle.carry_out({{AGENTGPU_FORGET_IDLE, ""}});
  keep_house(host);
  CHECK(host.bytes_of("s") == 0);
  CHECK(keys_listed(other) == Keys{"old"});
}

TEST_CASE("labels and reasons count against the quota, which refuses no ending") {
  Host host;
  Handle handle(host, {.space = "s", .quota_bytes = 3000});
  const std::string text(limits::kLabelBytes, 'x');
  CHECK(handle.carry_out({beginning("k", "a", {{text, text}, {"b", text}}),
                          beginning("k", "a", {{"a", text}}), ending("k", "failed", {}, text)}) ==
        Answers{{0, AGENTGPU_OVER_QUOTA}});
  const RunRow row = rows_in(handle.carry_out({listing({})})).at(0);
  CHECK((row.ending == "failed" && row.reason.empty()));
  CHECK(host.bytes_of("s") > std::ssize(text) + store::kRunRowBytes);
}

TEST_CASE("at the quota, the oldest rows of forgotten keys give way, and no others") {
  Host host;
  Handle handle(host, {.space = "s", .quota_bytes = 10'000});
  Handle other(host, {.space = "other"});
  const auto run_and_forget = [](Handle& writer, const std::string& key) {
    return writer.carry_out({{AGENTGPU_PUT, key, "n", "text"},
                             beginning(key, "a"),
                             ending(key, "done"),
                             {AGENTGPU_FORGET, key, "", "", INT64_MAX}});
  };
  run_and_forget(other, "other");
  handle.carry_out({beginning("kept", "a"), ending("kept", "done")});
  for (int number = 0; number < 100; ++number) CHECK(run_and_forget(handle, std::to_string(number)).empty());

  const Keys listed = keys_listed(handle);
  REQUIRE(listed.size() > 10);
  CHECK(listed.back() == "kept");
  CHECK(listed[listed.size() - 2] == std::to_string(101 - listed.size()));
  CHECK(keys_listed(other) == Keys{"other"});
  CHECK(handle.carry_out({{AGENTGPU_PUT, "k", "n", std::string(10'000, 'x')}}) ==
        Answers{{0, AGENTGPU_OVER_QUOTA}});
  CHECK(keys_listed(handle) == listed);
}

TEST_CASE("the library names what is wrong with a request about runs") {
  Host host;
  Handle handle(host, {.space = "s"});
  Request unfinished = beginning("k", "a");
  unfinished.data += "name";
  for (const auto& [request, cause] : std::vector<std::pair<Request, const char*>>{
           {unfinished, "each ends with a NUL"},
           {beginning("k", "a", Labels(33)), "at most 32 labels"},
           {listing({.labels = {{"a", std::string(801, 'x')}}}), "at most 800 bytes"},
           {beginning("k", "a", {}, 0, -1), "a turn is at least 0"},
           {ending("k", ""), "must not be empty"},
           {ending("k", "done", {0, 0, {-1, 0, 0, 0, 0}}), "usage is at least 0"},
           {ending("k", "done", {}, std::string(1001, 'x')), "at most 1,000 bytes"},
           {{AGENTGPU_SUM_RUNS, "", "", "", 3}, "by agent, ending or label"},
           {{AGENTGPU_FORGET_IDLE, "k"}, "takes no key"}}) {
    const doctest::Contains message(cause);
    const std::vector batch{request};
    CHECK_THROWS_WITH(handle.submit(batch), message);
  }
}

TEST_CASE("verify finds a wrong index of runs, and a salvage makes a new one") {
  for (const char* damage :
       {"DELETE FROM run_index WHERE term = 1", "INSERT INTO run_index VALUES (1, 1, 1, 1)"}) {
    const TemporaryFolder folder;
    const TemporaryFolder salvaged;
    Host host(folder);
    Handle(host, {.space = "s"})
        .carry_out({beginning("k", "a", {{"user", "u"}}), ending("k", "failed", {}, "why")});
    host.store().reading().run_script(damage);
    host.store().empty_log();
    CHECK_THROWS_WITH(store::verify(folder.path(), position_of(host)), doctest::Contains("index of runs"));

    store::salvage(folder.path(), salvaged.path());
    CHECK(store::verify(salvaged.path(), {}).runs == 1);
    Host copy(salvaged);
    const Answers found = Handle(copy, {.space = "s"}).carry_out({listing({.labels = {{"user", "u"}}})});
    CHECK(rows_in(found).at(0).reason == "why");
  }
}

}  // namespace
}  // namespace agentgpu::test
