// What frames do: their order, their share of work, quotas, and frames that the library would not send.
#include <doctest/doctest.h>

#include "tests/store/fixture.hpp"

namespace agentgpu::test {
namespace {

constexpr size_t kMiB = 1 << 20;

TEST_CASE("a frame that is sent again gets the answers that it had, whatever has been written since") {
  const TemporaryFolder folder;
  Host host(folder);
  Handle handle(host, {.space = "s", .id = 1});
  handle.submit({{AGENTGPU_ADD, "k", "n", "first"},
                 {AGENTGPU_ADD, "k", "n", "second"},
                 {AGENTGPU_CHARGE, "k", "receipt", "budget", 5},
                 {AGENTGPU_GET, "k", "n"},
                 {AGENTGPU_FORGET, "k"}});
  handle.send();
  host.store().commit();
  host.restart();
  Handle other(host, {.space = "s", .id = 2});
  CHECK(other.carry_out({{AGENTGPU_CHARGE, "j", "receipt", "budget", 2}}).at(0).number == 7);

  CHECK(handle.finish() ==
        Answers{{1, AGENTGPU_EXISTS}, {2, AGENTGPU_SUM, "", "", 5}, {3, AGENTGPU_PAYLOAD, "n", "first"}});
  CHECK(other.carry_out({{AGENTGPU_GET_ALL, "k"}, {AGENTGPU_CHARGE, "j", "", "budget", 0}}) ==
        Answers{{1, AGENTGPU_SUM, "", "", 7}});
}

TEST_CASE("a read of several frames gives the key as it was at one moment") {
  Host host;
  Handle reader(host, {.space = "s", .id = 1});
  Handle writer(host, {.space = "s", .id = 2});
  const std::string large(3 * kMiB, 'x');
  writer.carry_out(
      {{AGENTGPU_PUT, "k", "a", "old"}, {AGENTGPU_PUT, "k", "b", large}, {AGENTGPU_PUT, "k", "c", "old"}});
  reader.submit({{AGENTGPU_GET_ALL, "k"}});
  reader.step();
  REQUIRE_FALSE(reader.batch.is_done());

  SUBCASE("what is added is left out") {
    writer.carry_out({{AGENTGPU_PUT, "k", "d", "new"}});
    CHECK(reader.finish() == Answers{{0, AGENTGPU_PAYLOAD, "a", "old"},
                                     {0, AGENTGPU_PAYLOAD, "b", large},
                                     {0, AGENTGPU_PAYLOAD, "c", "old"}});
  }
  SUBCASE("it starts over if a payload that it has yet to send is replaced") {
    writer.carry_out({{AGENTGPU_PUT, "k", "a", "new"}, {AGENTGPU_PUT, "k", "c", "new"}});
    CHECK(reader.finish() == Answers{{0, AGENTGPU_PAYLOAD, "b", large},
                                     {0, AGENTGPU_PAYLOAD, "a", "new"},
                                     {0, AGENTGPU_PAYLOAD, "c", "new"}});
  }
  SUBCASE("it finds nothing of a key that is forgotten") {
    writer.carry_out({{AGENTGPU_FORGET, "k"}});
    host.collect_garbage();
    CHECK(reader.finish().empty());
  }
}

TEST_CASE("no frame does more than its share, however large or many the payloads are") {
  Host host;
  Handle handle(host, {.space = "s"});
  std::vector<Request> requests{{AGENTGPU_PUT, "k", "large", std::string(12 * kMiB, 'x')}};
  for (int i = 0; i < 5000; ++i) requests.push_back({AGENTGPU_PUT, "k", std::to_string(i), "x"});
  requests.push_back({AGENTGPU_GET_ALL, "k"});
  requests.push_back({AGENTGPU_FORGET, "k"});
  for (handle.submit(requests); !handle.batch.is_done();) {
    const int64_t before = host.store().work();
    const std::string reply = handle.send();
    CHECK(host.store().work() - before + reply.size() < 4 * kMiB);
    handle.batch.take_reply(reply);
  }
  CHECK(handle.finish().size() == 5001);

  for (bool has_more = true; has_more;) {
    const int64_t before = host.store().work();
    has_more = host.store().collect_garbage();
    CHECK(host.store().work() - before < 3 * kMiB);
  }
  CHECK(host.bytes_of("s") == 0);
}

TEST_CASE("a quota refuses writes that would pass it, keeps nothing of them, and lets the rest go on") {
  Host host;
  Handle handle(host, {.space = "s", .quota_bytes = 2 * kMiB});
  CHECK(handle.carry_out({{AGENTGPU_PUT, "k", "n", std::string(2 * kMiB, 'x')}}) ==
        Answers{{0, AGENTGPU_OVER_QUOTA}});
  CHECK(host.bytes_of("s") == 0);

  handle.carry_out({{AGENTGPU_CHARGE, "k", "receipt", "budget", 5}, {AGENTGPU_PUT, "k", "n", "kept"}});
  for (size_t bytes = kMiB; bytes > 0; bytes /= 2) {
    handle.carry_out({{AGENTGPU_PUT, "filler", std::to_string(bytes), std::string(bytes, 'x')}});
    CHECK(host.bytes_of("s") <= 2 * kMiB);
  }
  CHECK(handle.carry_out({{AGENTGPU_PUT, "k", "n", "other"},
                          {AGENTGPU_BEGIN_RUN, "k", "agent"},
                          {AGENTGPU_CHARGE, "k", "next receipt", "budget", 1},
                          {AGENTGPU_CHARGE, "k", "receipt", "budget", 5},
                          {AGENTGPU_ADD, "k", "n", "other"},
                          {AGENTGPU_GET, "k", "n"}}) == Answers{{0, AGENTGPU_OVER_QUOTA},
                                                                {1, AGENTGPU_OVER_QUOTA},
                                                                {2, AGENTGPU_OVER_QUOTA},
                                                                {3, AGENTGPU_SUM, "", "", 5},
                                                                {4, AGENTGPU_EXISTS},
                                                                {5, AGENTGPU_PAYLOAD, "n", "kept"}});
  CHECK(Handle(host, {.space = "other", .quota_bytes = 2 * kMiB})
            .carry_out({{AGENTGPU_ADD, "k", "n", "x"}})
            .empty());
  CHECK(handle.carry_out({{AGENTGPU_FORGET, "filler"}, {AGENTGPU_PUT, "k", "n", "other"}}).empty());
}

TEST_CASE("the pieces of an unfinished payload go with their writer, also after a crash") {
  const TemporaryFolder folder;
  Host host(folder);
  Handle staying(host, {.space = "staying", .client_id = 1, .id = 1});
  Handle leaving(host, {.space = "leaving", .client_id = 2, .id = 1});
  const std::string large(3 * kMiB, 'x');
  for (Handle* handle : {&staying, &leaving}) {
    handle->submit({{AGENTGPU_PUT, "k", "n", large}, {AGENTGPU_GET, "k", "n"}});
    handle->step();
    handle->step();
  }
  host.restart();
  CHECK(host.bytes_of("leaving") > kMiB);
  store::FrameHandler::end_stored(host.store(), [](uint64_t client_id) { return client_id == 2; });
  host.collect_garbage();
  CHECK(host.bytes_of("leaving") == 0);
  CHECK(staying.finish() == Answers{{1, AGENTGPU_PAYLOAD, "n", large}});
}

TEST_CASE("a frame that the library would not send is refused whole") {
  using enum shm::Operation;
  const std::string good = raw_operation(kPut, 0, "k", "n", "data", 0);
  std::string too_many;
  for (uint32_t i = 0; i < shm::kFrameOperationsMax; ++i) too_many += good;
  Host host;
  for (const std::string& bad :
       {good.substr(0, 5), good.substr(0, good.size() - 1), too_many, raw_operation({}, 0, "k", "", "", 0),
        raw_operation(kPut, 0, "", "", "", 0), raw_operation(kPut, 0, std::string(201, 'k'), "", "", 0),
        raw_operation(kPut, 0, "k", "", std::string(shm::kPieceBytes + 1, 'x'), 0),
        raw_operation(kCharge, 0, "k", "", "budget", -1), raw_operation(kCharge, 0, "k", "", "", 1),
        raw_operation(kEndRun, 0, "k", "", "short", 0),
        raw_operation(kPiece, 0, "", "", "x", limits::kPayloadBytes + 1)}) {
    CHECK_THROWS_AS(host.carry_out({.space = "s"}, raw_frame(0, good + bad)), store::BadFrame);
    CHECK(host.bytes_of("s") == 0);
  }
}

TEST_CASE("a payload in small pieces is not stored") {
  using enum shm::Operation;
  namespace flag = shm::operation_flag;
  Host host;
  host.carry_out({.space = "s"}, raw_frame(0, raw_operation(kPiece, flag::kFirstPiece, "", "", "x", 2) +
                                                  raw_operation(kPiece, 0, "", "", "y", 2) +
                                                  raw_operation(kPut, flag::kInPieces, "k", "n", "", 2)));
  CHECK(host.bytes_of("s") == 0);
}

}  // namespace
}  // namespace agentgpu::test
