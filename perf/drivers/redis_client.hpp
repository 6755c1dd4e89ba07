// A client of Redis, where tool_loop.lua makes the decisions.
#pragma once

#include <fmt/format.h>
#include <hiredis.h>
#include <poll.h>

#include <deque>
#include <memory>
#include <optional>

#include "agentgpu/agentgpu.hpp"
#include "ctl/bench/figures.hpp"

namespace agentgpu::perf {

using Reply = std::unique_ptr<redisReply, decltype(&freeReplyObject)>;

inline std::string_view text_of(const redisReply& reply) { return {reply.str, reply.len}; }

// A pipelined connection that never blocks, so that the client can spin on it as it does on a ring.
class Connection {
 public:
  explicit Connection(const char* socket) : context_(redisConnectUnixNonBlock(socket), redisFree) {
    if (!context_) throw std::bad_alloc();
    if (context_->err != 0) fail();
  }

  // A command is its words in turn, and then `end_command`.
  void add(std::string_view word) {
    words_.append(word);
    sizes_.push_back(word.size());
  }
  void add(int64_t number) { add(std::string_view(fmt::format_int(number).c_str())); }
  void end_command() {
    starts_.clear();
    for (const char* start = words_.data(); const size_t size : sizes_) {
      starts_.push_back(std::exchange(start, start + size));
    }
    const auto count = static_cast<int>(sizes_.size());
    if (redisAppendCommandArgv(context_.get(), count, starts_.data(), sizes_.data()) != REDIS_OK) fail();
    words_.clear();
    sizes_.clear();
  }

  // Redis reads on while its replies pile up, so this ends.
  void flush() {
    for (int done = 0; done == 0;) {
      if (redisBufferWrite(context_.get(), &done) != REDIS_OK) fail();
    }
  }

  // Empty if no whole reply has come yet.
  Reply next_reply() {
    Reply reply = parse();
    if (reply) return reply;
    if (redisBufferRead(context_.get()) != REDIS_OK) fail();
    return parse();
  }

  bool await_readable(std::chrono::milliseconds timeout) {
    pollfd descriptor{.fd = context_->fd, .events = POLLIN, .revents = 0};
    return ::poll(&descriptor, 1, static_cast<int>(timeout.count())) > 0;
  }

  void load_functions(std::string_view lua) { call({"FUNCTION", "LOAD", lua}); }

  Reply call(std::initializer_list<std::string_view> words) {
    for (const std::string_view word : words) add(word);
    end_command();
    flush();
    while (await_readable(std::chrono::seconds(10))) {
      if (Reply reply = next_reply()) return reply;
    }
    throw std::runtime_error("Redis does not answer");
  }

 private:
  Reply parse() {
    void* parsed = nullptr;
    if (redisGetReplyFromReader(context_.get(), &parsed) != REDIS_OK) fail();
    Reply reply(static_cast<redisReply*>(parsed), freeReplyObject);
    if (reply && reply->type == REDIS_REPLY_ERROR) {
      throw std::runtime_error(fmt::format("Redis: {}", text_of(*reply)));
    }
    return reply;
  }

  [[noreturn]] void fail() const { throw std::runtime_error(std::string("Redis: ") + context_->errstr); }

  std::unique_ptr<redisContext, decltype(&redisFree)> context_;
  std::string words_;
  std::vector<size_t> sizes_;
  std::vector<const char*> starts_;
};

// Stands in for `agentgpu::Client`: an input is one FCALL, and its reply is the decision.
class RedisClient {
 public:
  explicit RedisClient(std::span<Connection> connections) : connections_(connections) {}

  // From here on the clock stands still between two such calls.
  void set_time(int64_t now_ns) { virtual_now_ns_ = now_ns; }

  // Only while no decision is awaited.
  std::vector<Decision> fire_timers() {
    const Reply reply = connections_.front().call({"FCALL", "fire_timers", "0", std::to_string(now_ms())});
    std::vector<Decision> notices;
    for (size_t i = 0; i + 1 < reply->elements; i += 2) {
      Decision& notice = notices.emplace_back(decision_of(*reply->element[i + 1], 0));
      text_of(*reply->element[i]).copy(reinterpret_cast<char*>(&notice.session), sizeof notice.session);
      notice.flags |= AGENTGPU_NOTICE;
    }
    return notices;
  }

  Name name(std::string_view text) {
    const auto place = static_cast<size_t>(std::ranges::find(names_, text) - names_.begin());
    if (place == names_.size()) names_.emplace_back(text);
    return static_cast<Name>(place);
  }
  [[nodiscard]] std::string_view text(Name name) const { return names_[name]; }

  size_t submit(std::span<const Input> inputs) {
    const int64_t sent_ms = now_ms();
    const size_t share = bench::kDiskPace.in_flight_max / connections_.size();
    for (size_t at = 0; at < inputs.size(); at += share) {
      Connection& connection = connections_[turn_++ % connections_.size()];
      for (const Input& input : inputs.subspan(at, std::min(share, inputs.size() - at))) {
        add_command(connection, input, sent_ms);
        awaited_.push_back({&connection, input.tag});
      }
      connection.flush();
    }
    return inputs.size();
  }

  std::span<Decision> poll(std::span<Decision> buffer) {
    size_t count = 0;
    while (count < buffer.size() && !awaited_.empty()) {
      const Reply reply = awaited_.front().connection->next_reply();
      if (!reply) break;
      buffer[count++] = decision_of(*reply, awaited_.front().tag);
      awaited_.pop_front();
    }
    return buffer.first(count);
  }

  // Only while a decision is awaited.
  std::span<Decision> wait(std::span<Decision> buffer, std::chrono::milliseconds timeout) {
    std::span<Decision> decisions = poll(buffer);
    while (decisions.empty() && awaited_.front().connection->await_readable(timeout)) {
      decisions = poll(buffer);
    }
    return decisions;
  }

 private:
  struct Awaited {
    Connection* connection;
    uint32_t tag;
  };

  [[nodiscard]] int64_t now_ms() const { return virtual_now_ns_.value_or(shm::monotonic_ns()) / 1'000'000; }

  // tool_loop.lua describes both the commands and the replies.
  void add_command(Connection& connection, const Input& input, int64_t sent_ms) {
    const bool opens = input.kind == AGENTGPU_OPEN;
    connection.add("FCALL");
    connection.add(opens ? "open" : input.kind == AGENTGPU_CLOSE ? "close" : text(input.name));
    connection.add(1);
    connection.add({reinterpret_cast<const char*>(&input.session), sizeof(input.session)});
    connection.add(sent_ms);
    if (!opens) connection.add(static_cast<int64_t>(input.run));
    if (input.kind == AGENTGPU_EVENT) {
      connection.add(input.call);
      connection.add(input.index);
    }
    for (const Value& value : std::span(input.values, input.value_count)) {
      if (opens) connection.add(text(value.name));
      connection.add(value.value);
    }
    connection.end_command();
  }

  Decision decision_of(const redisReply& reply, uint32_t tag) {
    const std::span parts(reply.element, reply.elements);
    if (parts.size() < 3 || parts.size() > 5 + limits::kArgs)
      throw std::runtime_error("Redis gave a reply that is no decision");
    Decision decision{};
    decision.tag = tag;
    decision.status = static_cast<uint8_t>(parts[0]->integer);
    decision.run = parts[1]->integer;
    decision.state = name(text_of(*parts[2]));
    if (parts.size() >= 5) {
      decision.call = static_cast<uint32_t>(parts[3]->integer);
      decision.count = static_cast<uint16_t>(parts[4]->integer);
      decision.flags = decision.count != 0 ? AGENTGPU_CALL : AGENTGPU_FINAL | AGENTGPU_RESULT;
      for (const redisReply* value : parts.subspan(5))
        decision.values[decision.value_count++] = value->integer;
    }
    return decision;
  }

  std::span<Connection> connections_;
  std::optional<int64_t> virtual_now_ns_;
  size_t turn_ = 0;
  std::vector<std::string> names_{""};
  std::deque<Awaited> awaited_;  // On each connection, replies come in the order of the commands.
};

}  // namespace agentgpu::perf
