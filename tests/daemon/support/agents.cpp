#include "tests/daemon/support/agents.hpp"

#include <doctest/doctest.h>
#include <fmt/core.h>
#include <sys/epoll.h>

#include <cstring>
#include <thread>

#include "tests/device/programs.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;

enum Member : size_t { kWaiter, kPoller, kLooper, kOwner, kFirstWorker };

constexpr uint32_t kJobSessions = 8;
constexpr uint32_t kJobCopies = 8;
constexpr uint32_t kJobSum = kJobCopies * (kJobCopies + 1) / 2;  // Copy i is worth i + 1.

int64_t amount_of(uint32_t tag) { return 1 + tag % 1009; }
std::string numbered(std::string_view name, size_t number) { return fmt::format("{} {}", name, number); }

shm::Descriptor watch(int fd) {
  shm::Descriptor loop(shm::checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1"));
  epoll_event readable{EPOLLIN, {}};
  shm::checked(::epoll_ctl(loop.get(), EPOLL_CTL_ADD, fd, &readable), "epoll_ctl");
  return loop;
}

}  // namespace

Client connect_with(const DaemonDir& dir, std::string_view program) {
  load("test.toml", program, dir.socket());
  return Client(dir.socket());
}

Decision next_decision(Client& client) {
  const std::optional<Decision> decision = client.wait(kPatience);
  REQUIRE_MESSAGE(decision.has_value(), "no decision came");
  return decision.value();
}

Decision ask(Client& client, const Input& input) {
  client.submit(input);
  return next_decision(client);
}

bool is_owned(Client& observer, std::string_view key) {
  const Decision decision = ask(observer, inspect(session_of(key)));
  REQUIRE(decision.status == AGENTGPU_APPLIED);
  return decision.inspection->owned != 0;
}

int64_t total_of(Client& observer, std::string_view key) {
  const Decision decision = ask(observer, inspect(session_of(key)));
  REQUIRE(decision.status == AGENTGPU_APPLIED);
  return decision.inspection->vars[0].value;
}

Counter::Counter(const DaemonDir& dir, const std::string& key, int64_t ring_ms)
    : client(connect_with(dir, kCounter)),
      session(session_of(key)),
      add_(client.name("add")),
      one_{{client.name("a"), 1}} {
  const std::array vars{Value{client.name("ring_ms"), ring_ms}};
  REQUIRE(ask(client, open(key, client.name("counter"), vars)).status == AGENTGPU_APPLIED);
}

void Counter::step() { REQUIRE(ask(client, add_one()).values[0] == ++total); }

CheckedClient::CheckedClient(const DaemonDir& dir, const std::string& name)
    : client(connect_with(dir, kCounter)),
      add_(client.name("add")),
      fields_{{{client.name("a"), 0},
               {client.name("b"), int64_t{1} << 50},
               {client.name("c"), -(int64_t{1} << 50)},
               {client.name("d"), 0}}} {
  for (uint32_t i = 0; i < kSessions; ++i) {
    const std::string key = numbered(name, i);
    accounts_.push_back({session_of(key), i, 0});
    client.submit(open(key, client.name("counter")));
  }
  for (uint32_t i = 0; i < kSessions; ++i) REQUIRE(next_decision(client).status == AGENTGPU_APPLIED);
}

void CheckedClient::top_up(uint32_t in_flight) {
  for (; sent_ - decided < in_flight; ++sent_) {
    fields_[0].value = amount_of(sent_);
    // Every third takes two slots, and its fields beyond the first add up to 0.
    const size_t count = sent_ % 3 == 0 ? fields_.size() : 1;
    Input input = event(accounts_[sent_ % kSessions].session, add_, std::span(fields_).first(count));
    input.tag = sent_;
    client.submit(input);
  }
}

void CheckedClient::check(std::span<const Decision> decisions) {
  for (const Decision& decision : decisions) {
    Account& account = accounts_[decision.tag % kSessions];
    account.total += amount_of(account.next_tag);
    const bool is_right = decision.status == AGENTGPU_APPLIED && decision.flags == AGENTGPU_CALL &&
                          decision.session.low == account.session.low && decision.tag == account.next_tag &&
                          decision.tag < sent_ && decision.values[0] == account.total;
    if (!is_right) {
      FAIL(fmt::format("input {} should bring the total {}, but came: tag {}, status {}, flags {}, total {}",
                       account.next_tag, account.total, decision.tag, decision.status, decision.flags,
                       decision.values[0]));
    }
    account.next_tag += kSessions;
    ++decided;
  }
}

void CheckedClient::settle() {
  std::array<Decision, 64> buffer;
  while (decided < sent_) {
    const std::span<Decision> decisions = client.wait(buffer, kPatience);
    REQUIRE_MESSAGE(!decisions.empty(), "no decision came for ", sent_ - decided, " inputs");
    check(decisions);
  }
}

void CheckedClient::exchange(uint32_t count) {
  top_up(count);
  settle();
}

void CheckedClient::audit(Client& observer, const std::string& name, uint32_t count) {
  for (uint32_t i = 0; i < kSessions; ++i) {
    int64_t total = 0;
    for (uint32_t tag = i; tag < count; tag += kSessions) total += amount_of(tag);
    REQUIRE(total_of(observer, numbered(name, i)) == total);
  }
}

BusyClients::BusyClients(const DaemonDir& dir)
    : dir_(dir), shared_(shm::create_memfd("busy-clients", sizeof(Shared)), shm::Access::kReadWrite) {
  for (size_t member = 0; member < kMembers; ++member) {
    members_.emplace_back([&](const Child::Pause& pause) {
      if (member < kOwner) run_checked_client(member, pause);
      if (member == kOwner) post_jobs(pause);
      if (member > kOwner) do_jobs(member, pause);
    });
  }
  for (Child& member : members_) member.release();
}

void BusyClients::run_checked_client(size_t member, const Child::Pause& pause) {
  const std::string name = numbered("member", member);
  CheckedClient checked(dir_, name);
  const shm::Descriptor loop = member == kLooper ? watch(checked.client.fd()) : shm::Descriptor();
  pause();
  std::array<Decision, 50> buffer;
  while (!shared_->stops) {
    checked.top_up();
    if (member == kLooper && checked.client.arm()) {
      epoll_event ready{};
      REQUIRE(TEMP_FAILURE_RETRY(::epoll_wait(loop.get(), &ready, 1, kPatience / 1ms)) == 1);
    }
    const auto decisions =
        member == kWaiter ? checked.client.wait(buffer, kPatience) : checked.client.poll(buffer);
    if (member == kPoller && decisions.empty()) std::this_thread::sleep_for(500us);
    checked.check(decisions);
    shared_->progress.at(member) = checked.decided;
  }
  checked.settle();
  CheckedClient::audit(checked.client, name, checked.decided);  // A decision too many would come first here.
  shared_->progress.at(member) = checked.decided;
}

void BusyClients::post_jobs(const Child::Pause& pause) {
  Client client = connect_with(dir_, kJobs);
  const std::array vars{Value{client.name("copies"), kJobCopies}};
  for (uint32_t i = 0; i < kJobSessions; ++i) {
    const std::string key = numbered("job", i);
    Input input = open(key, client.name("jobs"), vars);
    input.tag = i;
    client.submit(input);
  }
  pause();
  std::array<int64_t, kJobSessions> sums{};
  for (uint32_t working = kJobSessions; working > 0;) {
    const Decision decision = next_decision(client);
    REQUIRE(decision.status == AGENTGPU_APPLIED);
    if (client.text(decision.state) != "resting") continue;
    REQUIRE(decision.values[0] == (sums.at(decision.tag) += kJobSum));
    shared_->progress[kOwner] += kJobCopies;
    if (shared_->stops) {
      --working;
    } else {
      client.submit(answer(decision, client.name("again")));
    }
  }
}

// No worker leaves, so none may get a copy that another had, nor an answer that is not applied.
void BusyClients::do_jobs(size_t member, const Child::Pause& pause) {
  Client client(dir_.socket());
  REQUIRE(ask(client, serve(client.name("pool"), 20)).status == AGENTGPU_APPLIED);
  pause();
  for (int unanswered = 0; unanswered > 0 || !shared_->workers_stop;) {
    const std::optional<Decision> decision = client.wait(20ms);
    if (!decision) continue;
    REQUIRE(decision->status == AGENTGPU_APPLIED);
    if ((decision->flags & AGENTGPU_WORK) == 0) {
      REQUIRE(--unanswered >= 0);
      ++shared_->progress.at(member);
      continue;
    }
    REQUIRE((decision->flags & AGENTGPU_REDELIVERED) == 0);
    REQUIRE(session_of(key_of(*decision)).low == decision->session.low);
    const std::array fields{Value{client.name("value"), decision->index + 1}};
    client.submit(answer(*decision, client.name("done"), fields));
    ++unanswered;
  }
}

void BusyClients::await_progress(size_t members) {
  std::array<uint32_t, kMembers> goals{};
  for (size_t i = 0; i < kMembers; ++i) {
    goals.at(i) =
        shared_->progress.at(i) + (i < kOwner ? CheckedClient::kInFlight : kJobSessions * kJobCopies);
  }
  std::string stuck;
  const bool has_moved = eventually([&] {
    stuck.clear();
    for (size_t i = 0; i < kMembers; ++i) {
      REQUIRE_MESSAGE(!members_[i].has_ended(), "member ", i, " has failed");
      if (shared_->progress.at(i) <= goals.at(i)) stuck += std::to_string(i);
    }
    return kMembers - stuck.size() >= members;
  });
  REQUIRE_MESSAGE(has_moved, "these members are stuck: ", stuck);
}

void BusyClients::finish() {
  shared_->stops = true;
  for (size_t member = 0; member < kMembers; ++member) {
    shared_->workers_stop = member >= kFirstWorker;
    members_[member].finish();
  }
  CHECK(shared_->progress[kFirstWorker] + shared_->progress[kFirstWorker + 1] == shared_->progress[kOwner]);
}

void BusyClients::audit() const {
  Client observer(dir_.socket());
  for (size_t member = 0; member < kOwner; ++member) {
    CheckedClient::audit(observer, numbered("member", member), shared_->progress.at(member));
  }
  int64_t sum = 0;
  for (uint32_t i = 0; i < kJobSessions; ++i)
    sum += ask(observer, resume(session_of(numbered("job", i)))).values[0];
  CHECK(sum == shared_->progress[kOwner] / kJobCopies * kJobSum);
}

uint64_t BusyClients::decisions() const {
  uint64_t count = 0;
  for (size_t member = 0; member < kMembers; ++member)
    count += member == kOwner ? 0 : shared_->progress.at(member).load();
  return count;
}

RawClient::RawClient(const DaemonDir& dir, uint64_t returning_id) : connection(dir.socket()) {
  const shm::AttachBody body{returning_id};
  client::Connection::Reply reply =
      connection.ask(shm::MessageKind::kAttach, shm::MessageKind::kMemory, shm::as_body(body));
  memory = std::move(reply.descriptors);
  const auto [shards, offset] = shm::body_of<shm::MemoryBody>(reply.body);
  segments = {memory.at(0), shards, offset};
  catalog = {memory.at(1), shm::Access::kReadOnly};
}

void RawClient::attach() {
  client::Connection::Reply reply = connection.ask(shm::MessageKind::kMapped, shm::MessageKind::kAttached);
  REQUIRE(reply.body.size() == sizeof(shm::AttachBody));
  std::memcpy(&id, reply.body.data(), sizeof id);
  if (!reply.descriptors.empty()) lock = std::move(reply.descriptors[0]);
}

}  // namespace agentgpu::test
