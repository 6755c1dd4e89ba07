// Clients that check every decision they get.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <string>
#include <vector>

#include "agentgpu/agentgpu.hpp"
#include "client/connection.hpp"
#include "shm/catalog.hpp"
#include "shm/segment.hpp"
#include "tests/daemon/support/fixture.hpp"

namespace agentgpu::test {

Client connect_with(const DaemonDir& dir, std::string_view program);
Decision next_decision(Client& client);
Decision ask(Client& client, const Input& input);
bool is_owned(Client& observer, std::string_view key);
// Of a session of `counter`, without taking it over.
int64_t total_of(Client& observer, std::string_view key);

// A client with one session of `counter`.
class Counter {
 public:
  Counter(const DaemonDir& dir, const std::string& key, int64_t ring_ms = INT64_MAX);

  [[nodiscard]] Input add_one() const { return event(session, add_, one_); }
  // One round trip, checked.
  void step();
  Decision next() { return next_decision(client); }

  Client client;
  Session session;
  int64_t total = 0;

 private:
  Name add_;
  std::vector<Value> one_;
};

// A client that keeps many numbered inputs in flight, over many sessions of `counter`. Each adds its own
// amount, so one that is lost, doubled or out of order shows in the next total.
class CheckedClient {
 public:
  static constexpr uint32_t kSessions = 32;
  static constexpr uint32_t kInFlight = 256;

  CheckedClient(const DaemonDir& dir, const std::string& name);

  void top_up(uint32_t in_flight = kInFlight);
  void check(std::span<const Decision> decisions);
  // Waits for all that is in flight.
  void settle();
  void exchange(uint32_t count = kInFlight);

  // Checks the sessions of a client of that name against that many inputs.
  static void audit(Client& observer, const std::string& name, uint32_t count);

  Client client;
  uint32_t decided = 0;

 private:
  struct Account {
    Session session;
    uint32_t next_tag;
    int64_t total;
  };

  std::vector<Account> accounts_;
  Name add_;
  std::array<Value, 4> fields_;
  uint32_t sent_ = 0;
};

// Six busy processes: checked clients that wait, only poll, and run an event loop; an owner of sessions that
// call the queue `pool`, and its two workers.
class BusyClients {
 public:
  explicit BusyClients(const DaemonDir& dir);

  // Until that many of them have had more decisions than were in flight.
  void await_progress(size_t members = kMembers);
  // Has them take their last decisions and leave.
  void finish();
  // After `finish`: the sessions are as their clients last saw them.
  void audit() const;
  [[nodiscard]] uint64_t decisions() const;

  static constexpr size_t kMembers = 6;

 private:
  struct Shared {
    std::atomic<bool> stops;
    std::atomic<bool> workers_stop;
    std::array<std::atomic<uint32_t>, kMembers> progress;
  };

  void run_checked_client(size_t member, const Child::Pause& pause);
  void post_jobs(const Child::Pause& pause);
  void do_jobs(size_t member, const Child::Pause& pause);

  const DaemonDir& dir_;
  shm::Mapped<Shared> shared_;
  std::deque<Child> members_;
};

// A client without the library.
struct RawClient {
  // Returns with the memory mapped. With an id, it is that client coming back.
  explicit RawClient(const DaemonDir& dir, uint64_t returning_id = 0);
  void attach();

  client::Connection connection;
  std::vector<shm::Descriptor> memory;  // The segments and the catalog.
  shm::PerShard<shm::Segment> segments;
  shm::Mapped<const shm::Catalog> catalog;
  uint64_t id = 0;
  shm::Descriptor lock;
};

}  // namespace agentgpu::test
