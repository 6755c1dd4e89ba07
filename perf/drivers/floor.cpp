// The floor: the least that any service over shared-memory rings must do for an event. A record goes
// to another process, which updates 128 bytes of one session and sends a record back. There is no
// key to look up, nothing to validate and no rule to run. A close and an open are records like any other.
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <memory>

#include "perf/drivers/driver.hpp"
#include "shm/mapping.hpp"
#include "shm/segment.hpp"

namespace agentgpu::perf {
namespace {

using bench::kBatch;
using bench::kInFlightMax;
using shm::checked;

// Of sessions, so that their cache misses overlap; and of ring slots, which the other core holds.
constexpr uint32_t kSessionsAhead = 24;
constexpr uint32_t kSlotsAhead = 32;

struct alignas(64) Record {
  uint64_t session;
  std::array<uint64_t, 7> words;
};

struct alignas(128) Session {
  std::array<uint64_t, 16> words;
};

// Fewer records are in flight than a ring holds, so neither side needs to read a ring's head.
using Ring = shm::Ring<Record, limits::kInputSlots>;
static_assert(kInFlightMax <= limits::kInputSlots && sizeof(Record) == 64 && sizeof(Session) == 128);

struct Shared {
  Ring events;
  Ring decisions;
  alignas(shm::kApart) uint32_t running;  // While it is 0 the server sleeps, and leaves its core to others.
};

class Server {
 public:
  // The table is mapped as the engine's are, and so has their page size.
  Server(Shared& shared, uint32_t sessions)
      : shared_(shared),
        memory_(shm::map_private(sessions * sizeof(Session))),
        table_(static_cast<Session*>(memory_.get()), sessions) {
    std::ranges::fill(table_, Session{});
  }

  void serve() {
    for (;;) {
      // Pairs with the release in `Client::send`.
      const uint32_t tail = shm::load(shared_.events.tail, std::memory_order_acquire);
      if (tail != head_) {
        step_until(head_ + std::min(tail - head_, kBatch), tail);
      } else if (shm::load(shared_.running, std::memory_order_relaxed) == 0) {  // It guards no data.
        return;
      } else {
        __builtin_prefetch(&shared_.events.at(head_));  // So that the record travels along with the tail.
      }
    }
  }

 private:
  void step_until(uint32_t end, uint32_t tail) {
    for (; head_ != end; ++head_) {
      for (; prefetched_ != tail && prefetched_ - head_ < kSessionsAhead; ++prefetched_) prefetch(tail);
      step(shared_.events.at(head_), shared_.decisions.at(head_));
    }
    // Pairs with the acquire in `Client::receive`.
    shm::store(shared_.decisions.tail, head_, std::memory_order_release);
  }

  // GCC sees no effect in a function that only prefetches, and drops any call that it has not inlined yet.
  [[gnu::always_inline]] void prefetch(uint32_t tail) {
    if (tail - prefetched_ > kSlotsAhead) __builtin_prefetch(&shared_.events.at(prefetched_ + kSlotsAhead));
    const Session& session = table_[shared_.events.at(prefetched_).session];
    __builtin_prefetch(session.words.data(), 1);
    __builtin_prefetch(&session.words[8], 1);
    __builtin_prefetch(&shared_.decisions.at(prefetched_), 1);
  }

  void step(const Record& event, Record& decision) {
    Session& session = table_[event.session];
    const uint64_t amount = event.words[0];
    for (uint64_t& word : session.words) word += amount;
    decision = {.session = event.session, .words = {session.words.front(), session.words.back()}};
  }

  Shared& shared_;
  std::shared_ptr<void> memory_;
  std::span<Session> table_;
  uint32_t head_ = 0;
  uint32_t prefetched_ = 0;
};

// Runs in the child. It says once that it is ready, and then serves a trial for each byte it hears.
void run_server(Shared& shared, uint32_t sessions, uint32_t cpu, int socket) {
  checked(prctl(PR_SET_PDEATHSIG, SIGKILL), "prctl");
  cpu_set_t cpus{};
  CPU_SET(cpu, &cpus);
  checked(sched_setaffinity(0, sizeof(cpus), &cpus), "cannot pin the server");

  Server server(shared, sessions);
  char byte = 0;
  checked(write(socket, &byte, 1), "write");
  while (read(socket, &byte, 1) == 1) server.serve();
}

class Client {
 public:
  Client(Shared& shared, uint32_t sessions, int socket)
      : shared_(shared), socket_(socket), order_(visits_to(sessions)) {}

  bench::Rate measure_rate(double seconds) {
    start_trial();
    const uint64_t received_before = received_;
    const int64_t start_ns = shm::monotonic_ns();
    int64_t waited_ns = 0;
    do {
      send(kBatch);
      while (sent_ - received_ > kInFlightMax - kBatch) {
        waited_ns += await_decision();
        receive();
      }
    } while (shm::monotonic_ns() < start_ns + bench::to_ns(seconds));
    drain();
    const bench::Rate rate{.events = received_ - received_before,
                           .elapsed_ns = shm::monotonic_ns() - start_ns,
                           .waited_ns = waited_ns};
    end_trial();
    return rate;
  }

  bench::RoundTrip measure_round_trip(double seconds) {
    start_trial();
    const auto exchange = [&] {
      send(1);
      drain();
    };
    const bench::RoundTrip round_trip = bench::time_round_trips(
        seconds, [] {}, exchange);
    end_trial();
    return round_trip;
  }

  bench::RoundTrip measure_arrivals(std::vector<int64_t> times_ns) {
    start_trial();
    const uint64_t first = sent_;
    const auto send_due = [&](uint32_t count) {
      if (count > 0) send(count);
      return count;
    };
    const auto collect = [&](std::vector<size_t>& answered) {
      const uint64_t received_before = received_;
      receive();
      for (uint64_t event = received_before; event != received_; ++event) answered.push_back(event - first);
    };
    const bench::RoundTrip latency = bench::time_arrivals(std::move(times_ns), send_due, collect);
    end_trial();
    return latency;
  }

 private:
  // As under the benchmark's load, about every 31st event ends a life, and a close and an open follow it.
  static constexpr uint32_t kEventsInLife = 31;
  static constexpr uint32_t kAddsNothing = 1U << 31;  // Marks those two, so that a lap still adds 1.

  static std::vector<uint32_t> visits_to(uint32_t sessions) {
    std::vector<uint32_t> visits;
    for (const uint32_t session : bench::shuffled(sessions)) {
      visits.push_back(session);
      if (session % kEventsInLife == 0) visits.insert(visits.end(), 2, session | kAddsNothing);
    }
    return visits;
  }

  // A walk over the sessions, again and again.
  struct Walk {
    size_t place = 0;
    uint64_t lap = 1;
  };

  uint32_t advance(Walk& walk) const {
    const uint32_t visit = order_[walk.place];
    if (++walk.place == order_.size()) walk = {.place = 0, .lap = walk.lap + 1};
    return visit;
  }

  void start_trial() {
    shm::store(shared_.running, 1, std::memory_order_relaxed);  // The system call orders it.
    checked(write(socket_, "", 1), "cannot wake the server");
  }

  void end_trial() {
    shm::store(shared_.running, 0, std::memory_order_relaxed);  // It guards no data.
    if (wrong_ != 0) throw std::runtime_error("a record came back wrong");
  }

  void send(uint32_t count) {
    Walk walk = sending_;
    const auto first = static_cast<uint32_t>(sent_);
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t visit = advance(walk);
      shared_.events.at(first + i) = {.session = visit % kAddsNothing, .words = {1 - visit / kAddsNothing}};
    }
    sending_ = walk;
    sent_ += count;
    // Pairs with the acquire in `Server::serve`.
    shm::store(shared_.events.tail, first + count, std::memory_order_release);
  }

  // Each lap adds 1 to every word of a session, so they all hold its number.
  void receive() {
    const auto head = static_cast<uint32_t>(received_);
    __builtin_prefetch(&shared_.decisions.at(head));  // So that the record travels along with the tail.
    // Pairs with the release in `Server::step_until`.
    const uint32_t tail = shm::load(shared_.decisions.tail, std::memory_order_acquire);
    Walk walk = receiving_;
    uint64_t wrong = 0;
    for (uint32_t i = head; i != tail; ++i) {
      const Record& decision = shared_.decisions.at(i);
      wrong |= (decision.words[0] ^ walk.lap) | (decision.words[1] ^ walk.lap);
      wrong |= decision.session ^ advance(walk) % kAddsNothing;
    }
    receiving_ = walk;
    received_ += tail - head;
    wrong_ |= wrong;
  }

  // Returns how long it waited.
  int64_t await_decision() {
    const auto is_empty = [&] {  // `receive` does the acquiring.
      return shm::load(shared_.decisions.tail, std::memory_order_relaxed) == static_cast<uint32_t>(received_);
    };
    if (!is_empty()) return 0;
    const int64_t start_ns = shm::monotonic_ns();
    while (is_empty()) {
    }
    return shm::monotonic_ns() - start_ns;
  }

  void drain() {
    while (received_ != sent_) receive();
  }

  Shared& shared_;
  int socket_;
  std::vector<uint32_t> order_;
  Walk sending_;
  Walk receiving_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  uint64_t wrong_ = 0;
};

void run(Arguments arguments) {
  const uint32_t sessions = parse_sessions(arguments[0]);
  const auto server_cpu = parse_number<uint32_t>(arguments[1], 0, CPU_SETSIZE - 1);
  const shm::Mapped<Shared> shared(shm::create_memfd("floor", sizeof(Shared)), shm::Access::kReadWrite);
  std::array<int, 2> sockets{};
  checked(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), "socketpair");

  const pid_t server = checked(fork(), "fork");
  close(sockets[server == 0 ? 0 : 1]);
  if (server == 0) {
    run_server(*shared, sessions, server_cpu, sockets[1]);
    return;
  }

  Client client(*shared, sessions, sockets[0]);
  if (char ready = 0; read(sockets[0], &ready, 1) != 1) throw std::runtime_error("the server did not start");
  report(fmt::format(R"("server_pid":{})", server));
  serve_commands(measurements_of(client));
  close(sockets[0]);
  waitpid(server, nullptr, 0);
}

}  // namespace
}  // namespace agentgpu::perf

int main(int argc, char** argv) {
  return agentgpu::perf::run_driver({argv, argv + argc}, {"SESSIONS", "SERVER_CPU"}, agentgpu::perf::run);
}
