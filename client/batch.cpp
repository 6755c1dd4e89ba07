#include "client/batch.hpp"

#include <algorithm>
#include <stdexcept>

#include "client/key.hpp"
#include "shm/protocol.hpp"
#include "shm/run_records.hpp"

namespace agentgpu::client {
namespace {

using shm::Finding;

static_assert(AGENTGPU_PUT == static_cast<int>(shm::Operation::kPut) &&
              AGENTGPU_TOUCH == static_cast<int>(shm::Operation::kTouch) &&
              AGENTGPU_PURGE == shm::operation_flag::kPurge &&
              AGENTGPU_IF_STORED == shm::operation_flag::kIfStored &&
              AGENTGPU_RUN_SUM == static_cast<int>(Finding::kRunSum) &&
              AGENTGPU_BY_LABEL == static_cast<int>(shm::Grouping::kLabel) &&
              AGENTGPU_NESTED == shm::run_flag::kNested);
static_assert(sizeof(agentgpu_run_start) == sizeof(shm::RunStart) &&
              sizeof(agentgpu_run_end) == sizeof(shm::RunEnd) &&
              sizeof(agentgpu_run_filter) == sizeof(shm::RunFilter) &&
              sizeof(agentgpu_run_row) == sizeof(shm::RunHead) &&
              sizeof(agentgpu_run_sum) == sizeof(shm::RunSum));

std::string_view bytes_at(const void* start, size_t bytes) {
  if (start == nullptr && bytes > 0) throw std::invalid_argument("a request has a size without its pointer");
  return {static_cast<const char*>(start), bytes};
}

const char* problem_with(const agentgpu_request& request, std::string_view key, std::string_view name,
                         std::string_view data) {
  static_assert(limits::kKeyBytes == 200 && limits::kPayloadBytes == 256 << 20,
                "the messages name the limits");
  if (request.kind < AGENTGPU_PUT || request.kind > AGENTGPU_TOUCH) return "a request is of no known kind";
  const auto operation = static_cast<shm::Operation>(request.kind);
  if (!key.empty() || !shm::allows_key(operation, 0)) {
    if (const char* problem = problem_with_key(key)) return problem;
    if (!shm::allows_key(operation, key.size())) return "that kind of request takes no key";
  }
  if (request.name_bytes > limits::kKeyBytes) return "a payload's name has at most 200 bytes";
  if (request.number < 0) return "a request's number is at least 0";
  switch (request.kind) {
    case AGENTGPU_PUT:
    case AGENTGPU_ADD: return data.size() > limits::kPayloadBytes ? "a payload has at most 256 MiB" : nullptr;
    case AGENTGPU_CHARGE: return problem_with_key(data);
    case AGENTGPU_BEGIN_RUN:
    case AGENTGPU_END_RUN:
    case AGENTGPU_LIST_RUNS:
    case AGENTGPU_SUM_RUNS: return shm::problem_with_run_data(operation, name, data, request.number);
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
  if (const char* problem = problem_with(request, key, name, data)) throw std::invalid_argument(problem);

  shm::OperationHead head{};
  head.operation = static_cast<shm::Operation>(request.kind);
  head.flags = request.flags & (place == 0 ? AGENTGPU_PURGE : AGENTGPU_PURGE | AGENTGPU_IF_STORED);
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
  bool is_unfinished = false;
  while (!rest.is_empty()) {
    const auto head = rest.take<shm::AnswerHead>();
    const std::string_view name = rest.take(head.name_bytes);
    const std::string_view data = rest.take(head.data_bytes);
    expect(!rest.is_short() && done_ + head.operation < operations_.size());
    const size_t request = operations_[done_ + head.operation].request;
    if (head.finding == Finding::kStartOver) {
      while (!answers_.empty() && answers_.back().request == request) answers_.pop_back();
      groups_.clear();
    } else if (head.finding == Finding::kUnfinished) {
      is_unfinished = true;
    } else if (head.finding == Finding::kRunSum) {
      add_to_group(request, data);
    } else if (head.finding == Finding::kPiece) {
      expect(!answers_.empty());
      answers_.back().data += data;
    } else {
      answers_.push_back({request, head.finding, std::string(name), std::string(data), head.number});
    }
  }
  done_ = done;
  is_in_read_ = is_unfinished ||
                (!is_done() && !answers_.empty() && answers_.back().request == operations_[done_].request);
  if (is_done()) bytes_ = std::string();
}

void Batch::add_to_group(size_t request, std::string_view data) {
  expect(data.size() >= sizeof(shm::RunSum));
  const auto [group, is_new] =
      groups_.try_emplace({request, std::string(shm::texts_after<shm::RunSum>(data))}, answers_.size());
  if (is_new) return answers_.push_back({request, Finding::kRunSum, {}, std::string(data), 0});
  std::string& total = answers_[group->second].data;
  auto sum = shm::body_of<shm::RunSum>(total);
  shm::add_to(sum, shm::body_of<shm::RunSum>(data));
  total.replace(0, sizeof sum, shm::as_body(sum));
}

std::span<const agentgpu_answer> Batch::answers() {
  views_.clear();
  for (const auto& [request, finding, name, data, number] : answers_)
    views_.push_back(
        {request, name.data(), data.data(), name.size(), data.size(), number, static_cast<uint8_t>(finding)});
  return views_;
}

}  // namespace agentgpu::client
