// A batch of the store's requests, as the frames that ask for it and the answers that come back.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "agentgpu/agentgpu_store.h"
#include "shm/store_protocol.hpp"

namespace agentgpu::client {

class Batch {
 public:
  Batch() = default;
  // `first` is the number of its first operation. Throws std::invalid_argument for a bad request.
  Batch(std::span<const agentgpu_request> requests, uint64_t first);

  [[nodiscard]] bool is_done() const { return done_ == operations_.size(); }
  [[nodiscard]] uint64_t end_number() const { return first_ + operations_.size(); }

  // For the operations that are not done. It is the same until `take_reply`.
  [[nodiscard]] std::string next_frame() const;
  // With its head.
  void take_reply(std::string_view reply);

  // Once it is done.
  std::span<const agentgpu_answer> answers();

 private:
  struct Operation {
    size_t end;  // In `bytes_`.
    size_t request;
  };
  struct Answer {
    size_t request;
    shm::Finding finding;
    std::string name;
    std::string data;
    int64_t number;
  };

  void encode(const agentgpu_request& request, size_t place);
  void append(shm::OperationHead head, std::string_view key, std::string_view name, std::string_view data,
              size_t place);
  void add_to_group(size_t request, std::string_view data);

  uint64_t first_ = 0;
  std::string bytes_;
  std::vector<Operation> operations_;
  size_t done_ = 0;
  bool is_in_read_ = false;  // Some answers of operation `done_` have come.
  std::vector<Answer> answers_;
  std::map<std::pair<size_t, std::string>, size_t> groups_;  // By request and group: the answer with its sum.
  std::vector<agentgpu_answer> views_;
};

}  // namespace agentgpu::client
