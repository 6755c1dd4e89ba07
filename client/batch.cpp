#include "client/batch.hpp"

#include <algorithm>
#include <stdexcept>

#include "client/key.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::client {
namespace {

using shm::Finding;

static_assert(AGENTGPU_PUT == static_cast<int>(shm::Operation::kPut) &&
              AGENTGPU_END_RUN == static_cast<int>(shm::Operation::kEndRun) &&
              AGENTGPU_PURGE == shm::operation_flag::kPurge &&
              AGENTGPU_SUM == static_cast<int>(Finding::kSum) &&
              sizeof(agentgpu_usage) == sizeof(shm::RunUsage));

std::string_view bytes_at(const void* start, size_t bytes) {
  if (start == nullptr && bytes > 0) throw std::invalid_argument("a request has a size without its pointer");
  return {static_cast<const char*>(start), bytes};
}

const char* problem_with(const agentgpu_request& request, std::string_view key, std::string_view data) {
  static_assert(limits::kKeyBytes == 200 && limits::kPayloadBytes == 256 << 20,
                "the messages name the limits");
  if (request.kind < AGENTGPU_PUT || request.kind > AGENTGPU_END_RUN) return "a request is of no known kind";
  if (const char* problem = problem_with_key(key)) return problem;
  if (request.name_bytes > limits::kKeyBytes) return "a payload's name has at most 200 bytes";
  if (request.number < 0) return "a request's number is at least 0";
  switch (request.kind) {
    case AGENTGPU_PUT:
    case AGENTGPU_ADD: return data.size() > limits::kPayloadBytes ? "a payload has at most 256 MiB" : nullptr;
    case AGENTGPU_CHARGE: return problem_with_key(data);
    case AGENTGPU_END_RUN:
      return data.size() != sizeof(agentgpu_usage) ? "a run ends with an agentgpu_usage" : nullptr;
    default: return data.empty() ? nullptr : "that kind of request takes no data";
  }
}

void expect(bool holds) {
  if (!holds) throw std::runtime_error("the store's reply makes no sense");
}

}  // namespace

Batch::Batch(std::span<const agentgpu_request> requests, uint64_t first) : first_(first) {
  for (size_t place = 0; place < requests.size(); ++place) encode(requests[place], place);
}

void Batch::encode(const agentgpu_request& request, size_t place) {
  const std::string_view key = bytes_at(request.key, request.key_bytes);
  const std::string_view name = bytes_at(request.name, request.name_bytes);
  std::string_view data = bytes_at(request.data, request.data_bytes);
  if (const char* problem = problem_with(request, key, data)) throw std::invalid_argument(problem);

  shm::OperationHead head{};
  head.operation = static_cast<shm::Operation>(request.kind);
  head.flags = request.flags & AGENTGPU_PURGE;
  head.number = request.number;
  if (data.size() > shm::kPieceBytes) {
    head.flags = shm::operation_flag::kInPieces;
    head.number = std::ssize(data);
    shm::OperationHead piece{shm::Operation::kPiece, shm::operation_flag::kFirstPiece, 0, 0, 0, head.number};
    for (; !data.empty();
         data.remove_prefix(std::min<size_t>(data.size(), shm::kPieceBytes)), piece.flags = 0)
      append(piece, {}, {}, data.substr(0, shm::kPieceBytes), place);
  }
  append(head, key, name, data, place);
}

void Batch::append(shm::OperationHead head, std::string_view key, std::string_view name,
                   std::string_view data, size_t place) {
  head.key_bytes = static_cast<uint8_t>(key.size());
  head.name_bytes = static_cast<uint8_t>(name.size());
  head.data_bytes = static_cast<uint32_t>(data.size());
  bytes_.append(shm::as_body(head)).append(key).append(name).append(data);
  operations_.push_back({bytes_.size(), place});
}

std::string Batch::next_frame() const {
  const size_t start = done_ == 0 ? 0 : operations_[done_ - 1].end;
  const size_t count = std::min<size_t>(operations_.size() - done_, shm::kFrameOperationsMax);
  const auto candidates = std::span(operations_).subspan(done_, count);
  const size_t end =
      std::prev(std::ranges::upper_bound(candidates, start + shm::kFrameBytesMax, {}, &Operation::end))->end;
  const shm::FrameHead head{static_cast<uint32_t>(end - start), is_in_read_ ? 1U : 0U, first_ + done_};
  return std::string(shm::as_body(head)).append(bytes_, start, end - start);
}

void Batch::take_reply(std::string_view reply) {
  shm::Unpacker rest(reply);
  const size_t done = done_ + rest.take<shm::ReplyHead>().done;
  expect(done <= operations_.size());
  while (!rest.is_empty()) {
    const auto head = rest.take<shm::AnswerHead>();
    const std::string_view name = rest.take(head.name_bytes);
    const std::string_view data = rest.take(head.data_bytes);
    expect(!rest.is_short() && done_ + head.operation < operations_.size());
    const size_t request = operations_[done_ + head.operation].request;
    if (head.finding == Finding::kStartOver) {
      while (!answers_.empty() && answers_.back().request == request) answers_.pop_back();
    } else if (head.finding == Finding::kPiece) {
      expect(!answers_.empty());
      answers_.back().data += data;
    } else {
      answers_.push_back({request, head.finding, std::string(name), std::string(data), head.number});
    }
  }
  done_ = done;
  is_in_read_ = !is_done() && !answers_.empty() && answers_.back().request == operations_[done_].request;
  if (is_done()) bytes_ = std::string();
}

std::span<const agentgpu_answer> Batch::answers() {
  views_.clear();
  for (const auto& [request, finding, name, data, number] : answers_)
    views_.push_back(
        {request, name.data(), data.data(), name.size(), data.size(), number, static_cast<uint8_t>(finding)});
  return views_;
}

}  // namespace agentgpu::client
