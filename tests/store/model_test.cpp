// Random batches of several writers, frame by frame and through crashes, beside a plain model.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <deque>

#include "shm/protocol.hpp"
#include "tests/oracle/rng.hpp"
#include "tests/store/fixture.hpp"

namespace agentgpu::test {
namespace {

constexpr std::array kModelKeys{"a", "b", "c"};

bool is_read(const Request& request) {
  return request.kind == AGENTGPU_GET || request.kind == AGENTGPU_GET_ALL;
}

// One namespace.
class Model {
 public:
  Answers carry_out(const Request& request, size_t place) {
    auto& payloads = keys_[request.key].payloads;
    const auto named = std::ranges::find(payloads, request.name, &Payload::name);
    const bool exists = named != payloads.end();
    Answers answers;
    switch (request.kind) {
      case AGENTGPU_ADD:
        if (exists) return {{place, AGENTGPU_EXISTS}};
        [[fallthrough]];
      case AGENTGPU_PUT:
        if (exists) payloads.erase(named);
        payloads.push_back({request.name, request.data});
        break;
      case AGENTGPU_CHARGE:
        if (!exists && request.number > 0) {
          payloads.push_back({request.name, request.data});
          keys_[request.data].sum += request.number;
        }
        return {{place, AGENTGPU_SUM, "", "", keys_[request.data].sum}};
      case AGENTGPU_FORGET: keys_.erase(request.key); break;
      default:
        for (const auto& [name, data] : payloads) {
          if (request.kind == AGENTGPU_GET_ALL || name == request.name)
            answers.push_back({place, AGENTGPU_PAYLOAD, name, data});
        }
    }
    return answers;
  }

 private:
  struct Payload {
    std::string name;
    std::string data;
  };
  struct Key {
    std::vector<Payload> payloads;
    int64_t sum = 0;
  };
  std::map<std::string, Key> keys_;
};

// A handle that keeps the model in step with its committed frames, and checks each batch's answers.
class CheckedHandle {
 public:
  CheckedHandle(Host& host, const store::Writer& writer, Model& model)
      : handle(host, writer), model_(model) {}

  void submit(const std::vector<Request>& requests) {
    entries_.clear();
    uint64_t number = handle.batch.end_number();
    for (const Request& request : requests) {
      const size_t bytes = request.data.size();
      if (bytes > shm::kPieceBytes) number += (bytes + shm::kPieceBytes - 1) / shm::kPieceBytes;
      entries_.push_back({request, number++});
    }
    handle.submit(requests);
  }

  void note_commit(std::string_view reply) {
    const uint64_t first = shm::body_of<shm::FrameHead>(handle.batch.next_frame()).first;
    const uint64_t end = first + shm::body_of<shm::ReplyHead>(reply).done;
    for (size_t place = 0; place < entries_.size(); ++place) {
      auto& [request, number, allowed] = entries_[place];
      const bool may_have_read = number >= first && number <= end && !is_overtaken(place);
      if (is_read(request) ? may_have_read : number < end && allowed.empty())
        allowed.push_back(model_.carry_out(request, place));
    }
  }

  void check_answers() {
    std::vector<Answers> by_request(entries_.size());
    for (Answer& answer : handle.finish()) by_request.at(answer.request).push_back(std::move(answer));
    for (size_t place = 0; place < entries_.size(); ++place) {
      const Entry& entry = entries_[place];
      REQUIRE_MESSAGE(std::ranges::count(entry.allowed, by_request[place]) > 0,
                      fmt::format("request {} is of kind {}", place, entry.request.kind));
    }
  }

  Handle handle;

 private:
  struct Entry {
    Request request;
    uint64_t number;  // Of its last operation.
    // A write has one answer. A read has one for each moment at which it may have been done.
    std::vector<Answers> allowed = {};
  };

  // Whether a later write of the batch has been done to the same key.
  [[nodiscard]] bool is_overtaken(size_t place) const {
    return std::ranges::any_of(std::span(entries_).subspan(place + 1), [&](const Entry& later) {
      return !is_read(later.request) && later.request.key == entries_[place].request.key &&
             !later.allowed.empty();
    });
  }

  Model& model_;
  std::vector<Entry> entries_;
};

// No two pieces are alike, so that one out of place shows.
std::string random_data(oracle::Rng& rng) {
  constexpr size_t kPiece = shm::kPieceBytes;
  const size_t bytes = rng.percent(10) ? rng.one_of({kPiece, kPiece + 1, 2 * kPiece, 5 * kPiece + 7})
                                       : rng.one_of<size_t>({0, 1, 100, 5000});
  std::string data(bytes, 'x');
  for (size_t at = 0; at < bytes; at += 1000) data[at] = static_cast<char>(rng.bits());
  return data;
}

Request random_request(oracle::Rng& rng) {
  Request request{rng.one_of<uint8_t>({AGENTGPU_PUT, AGENTGPU_PUT, AGENTGPU_PUT, AGENTGPU_ADD, AGENTGPU_ADD,
                                       AGENTGPU_GET, AGENTGPU_GET_ALL, AGENTGPU_GET_ALL, AGENTGPU_CHARGE,
                                       AGENTGPU_CHARGE, AGENTGPU_FORGET}),
                  rng.pick(kModelKeys), rng.one_of({"", "1", "2", "3"})};
  if (request.kind == AGENTGPU_PUT || request.kind == AGENTGPU_ADD) request.data = random_data(rng);
  if (request.kind == AGENTGPU_CHARGE) {
    request.data = rng.pick(kModelKeys);
    request.number = rng.between(0, 9);
  }
  return request;
}

void run_writers(Host& host, oracle::Rng& rng) {
  std::map<std::string, Model> models;
  std::deque<CheckedHandle> writers;
  for (const char* space : {"one", "one", "one", "two"})
    writers.emplace_back(host, store::Writer{space, INT64_MAX, 7, writers.size()}, models[space]);

  for (int frames = 0; frames < 400; ++frames) {
    CheckedHandle& writer = writers[rng.below(writers.size())];
    if (writer.handle.batch.is_done()) {
      std::vector<Request> requests(rng.between(1, 8));
      for (Request& request : requests) request = random_request(rng);
      writer.submit(requests);
    }
    if (rng.percent(20)) host.store().collect_garbage();
    const std::string reply = writer.handle.send();
    if (rng.percent(4)) {
      host.restart();
      continue;
    }
    host.store().commit();
    writer.note_commit(reply);
    if (rng.percent(10)) {
      host.restart();
      continue;
    }
    writer.handle.batch.take_reply(reply);
    if (writer.handle.batch.is_done()) writer.check_answers();
    REQUIRE(host.bytes_of("one") + host.bytes_of("two") == host.bytes_in_tables());
  }
  for (CheckedHandle& writer : writers) writer.handle.end();
}

TEST_CASE(
    "through lost commits and lost replies, each write takes effect once and each read is of one moment") {
  for (uint64_t seed = 1; seed <= 3; ++seed) {
    CAPTURE(seed);
    oracle::Rng rng(seed);
    const TemporaryFolder folder;
    Host host(folder);
    run_writers(host, rng);

    for (const char* space : {"one", "two"}) {
      Handle last(host, {.space = space});
      for (const char* key : kModelKeys) last.carry_out({{AGENTGPU_FORGET, key}});
      host.collect_garbage();
      CHECK(host.bytes_of(space) == 0);
    }
    CHECK(host.bytes_in_tables() == 0);
  }
}

}  // namespace
}  // namespace agentgpu::test
