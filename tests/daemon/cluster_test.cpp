// Daemons in a cluster on a private PostgreSQL, so that the sanitizers see every thread of a machine at work.
#include <doctest/doctest.h>
#include <fmt/core.h>
#include <sys/socket.h>

#include <list>
#include <random>
#include <thread>

#include "cluster/database/journal_table.hpp"
#include "cluster/database/membership.hpp"
#include "cluster/database/page_table.hpp"
#include "cluster/database/schema.hpp"
#include "cluster/peers/address.hpp"
#include "tests/daemon/support/agents.hpp"
#include "tests/daemon/support/payloads.hpp"
#include "tests/daemon/support/postgres.hpp"

namespace agentgpu::test {
namespace {

struct Machine {
  Machine(const std::string& url, std::vector<std::string> flags, int lease_ms = 3000)
      : daemon(dir, {.flags = with_usual(std::move(flags), url, lease_ms)}) {
    REQUIRE_MESSAGE(eventually([&] { return shown(dir.status()->cluster.has_leader) != 0; }), daemon.log());
  }

  static std::vector<std::string> with_usual(std::vector<std::string> flags, const std::string& url,
                                             int lease_ms) {
    flags.insert(flags.end(), {"--cluster=" + url, fmt::format("--lease-ms={}", lease_ms),
                               "--advertise=127.0.0.1:0", "--max-sessions=1000", "--journal-slack-kb=64"});
    return flags;
  }

  [[nodiscard]] bool leads() const { return shown(dir.status()->cluster.is_leader) != 0; }

  DaemonDir dir;
  Daemon daemon;
};

cluster::Connection connection_to(const std::string& url) { return {cluster::Url(url), {}}; }

// Its receipts are forgotten at once, so a write that is carried out twice counts twice.
class Charges {
 public:
  explicit Charges(const DaemonDir& dir) : client_(dir.socket()), store_(dir.socket(), client_.get()) {}

  void submit() {
    const std::string key = std::to_string(++count_);
    store_.submit(std::array{store_request(AGENTGPU_ADD, key, "", std::string(count_ % 7 * 500, 'x')),
                             store_request(AGENTGPU_CHARGE, "receipts", key, "budget", 1),
                             store_request(AGENTGPU_FORGET, "receipts")});
  }

  void check() {
    const auto answers = store_.wait(kPatience).value();
    REQUIRE(answers.size() == 1);
    REQUIRE(answers[0].number == count_);
  }

 private:
  Client client_;
  Store store_;
  int64_t count_ = 0;
};

// Stands between the machines and their leader. While `is_cutting`, it closes each connection after a random
// number of bytes: in a handshake, in a frame, or between a request and its reply.
class Cutter {
 public:
  struct Shared {
    std::atomic<bool> is_cutting;
    std::atomic<int> cuts;
  };

  explicit Cutter(const cluster::Address& leader)
      : listener_(cluster::listen_at(address)), child_([&](const Child::Pause& pause) {
          pause();
          for (;;) take_turn(leader);
        }) {
    child_.release();
  }

  cluster::Address address{"127.0.0.1"};
  shm::Mapped<Shared> shared{shm::create_memfd("cutter", sizeof(Shared)), shm::Access::kReadWrite};

 private:
  struct Link {
    std::array<shm::Descriptor, 2> ends;
    int64_t bytes_left;
  };

  void take_turn(const cluster::Address& leader) {
    std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}};
    for (const Link& link : links_) {
      for (const shm::Descriptor& end : link.ends) watched.push_back({end.get(), POLLIN, 0});
    }
    ::poll(watched.data(), watched.size(), -1);
    links_.remove_if([this](Link& link) { return !pass(link, 0) || !pass(link, 1); });
    if (shm::Descriptor machine = cluster::accept_peer(listener_.get()); machine.get() >= 0) {
      links_.push_back({{std::move(machine), cluster::connect_to(leader, -1, 60'000'000'000)},
                        static_cast<int64_t>(random_() % (1024U << random_() % 10))});
    }
  }

  // Returns whether the link goes on.
  bool pass(Link& link, size_t from) {
    std::array<char, 4096> buffer;
    const ssize_t got = ::recv(link.ends.at(from).get(), buffer.data(), buffer.size(), 0);
    if (got <= 0) return got < 0 && errno == EAGAIN;
    const bool is_cut = shared->is_cutting && (link.bytes_left -= got) < 0;
    const ssize_t count = is_cut ? got + link.bytes_left : got;
    shared->cuts += is_cut ? 1 : 0;
    return ::send(link.ends.at(1 - from).get(), buffer.data(), count, MSG_NOSIGNAL) == count && !is_cut;
  }

  shm::Descriptor listener_;
  std::mt19937 random_{std::random_device{}()};
  std::list<Link> links_;
  Child child_;
};

const std::vector<std::string> kWaitingShards{"--shards=3", "--policy=cohort", "--min-batch=3",
                                              "--max-batch=4", "--deadline=2ms"};

TEST_SUITE_BEGIN("cluster");

TEST_CASE("clients and workers lose and repeat nothing through handovers and kills of the leader") {
  const std::string url = new_cluster_url();
  Machine first(url, kWaitingShards);
  Machine second(url, {"--shards=3"});
  BusyClients busy(second.dir);
  CheckedClient checked(first.dir, "checked");
  Charges charges(first.dir);
  for (int round = 0; round < scaled(4, 4); ++round) {
    CAPTURE(round);
    busy.await_progress();
    checked.top_up();
    charges.submit();
    REQUIRE(eventually([&] { return first.leads() != second.leads(); }));
    (first.leads() ? first : second).daemon.restart(round % 4 == 1 ? SIGKILL : SIGTERM);
    checked.settle();
    charges.check();
  }
  busy.await_progress();
  busy.finish();
  busy.audit();
  CheckedClient::audit(checked.client, "checked", checked.decided);
}

TEST_CASE("a connection that breaks at any byte is no departure, and loses and repeats nothing") {
  const std::string url = new_cluster_url();
  const Machine leader(url, kWaitingShards, 60'000);
  cluster::Connection database = connection_to(url);
  const Cutter cutter(cluster::Address::parse(cluster::read_lease(database).address));
  database.run("UPDATE @.lease SET address = $1", cutter.address.text());
  const Machine machine(url, {"--never-lead"});
  BusyClients busy(machine.dir);
  Charges charges(machine.dir);
  cutter.shared->is_cutting = true;
  while (cutter.shared->cuts < scaled(150, 50)) {
    charges.submit();
    charges.check();
  }
  cutter.shared->is_cutting = false;
  busy.await_progress();
  busy.finish();
  busy.audit();
  CHECK(cluster::read_lease(database).term == 1);
}

TEST_CASE("the client of a frozen machine is evicted, and then reads no decision and writes no payload") {
  const std::string url = new_cluster_url();
  const Machine leader(url, {}, 1000);
  const Machine machine(url, {"--never-lead"});
  Client observer(leader.dir.socket());
  Store observed(leader.dir.socket(), observer.get());
  Counter counter(machine.dir, "a");
  Store store(machine.dir.socket(), counter.client.get());
  REQUIRE(put(store, "reply", "first"));
  counter.client.submit(counter.add_one());
  REQUIRE(eventually([&] { return !counter.client.arm(); }));

  ::kill(machine.daemon.pid(), SIGSTOP);
  CHECK(eventually([&] { return !is_owned(observer, "a"); }));
  std::array<Decision, 1> unread;
  CHECK(counter.client.poll(unread).empty());
  CHECK(put(observed, "reply", "second"));
  ::kill(machine.daemon.pid(), SIGCONT);

  CHECK(try_to_put(store, "reply", "stale") == AGENTGPU_ERROR_CLOSED);
  CHECK(get(observed, "reply") == "second");
  CHECK(total_of(observer, "a") == 1);
  Counter(machine.dir, "b").step();
}

TEST_CASE("a client that sends its request slowly, with descriptors, takes none and delays no stop") {
  Machine machine(new_cluster_url(), {});
  const size_t descriptors = machine.daemon.descriptors();
  const client::Connection slow(machine.dir.socket());
  const shm::MessageHeader header{
      .version = shm::kRequestsVersion, .kind = shm::MessageKind::kLoad, .body_bytes = 50'000};
  REQUIRE(::send(slow.fd(), &header, sizeof header, MSG_NOSIGNAL) == sizeof header);
  const auto send_a_little = [&] { shm::send_message(slow.fd(), header, {}, std::array{0, 1, 2}); };
  for (int i = 0; i < 50; ++i) send_a_little();
  CHECK(machine.dir.answers());
  CHECK(eventually([&] { return machine.daemon.descriptors() < descriptors + 50; }));

  ::kill(machine.daemon.pid(), SIGTERM);
  CHECK(eventually([&] {
    send_a_little();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return has_ended(machine.daemon.pid());
  }));
}

TEST_CASE("each leader finds the pages that the last one committed, and that one can write no more") {
  const std::string url = new_cluster_url();
  cluster::Connection database = connection_to(url);
  cluster::open_cluster(database);
  const cluster::Machine machine{1, "name", "version", "address"};
  const auto is_fenced = doctest::Contains("another machine has taken the lease");
  std::mt19937 random;
  std::vector<store::Page> committed;
  REQUIRE(cluster::take_lease(database, machine, {.token = 1, .after = 0, .lease_ms = 1000}));
  for (int64_t token = 1; token <= 6; ++token) {
    cluster::PageTable pages(connection_to(url), token);
    const auto disk = cluster::open_journal_table(connection_to(url), token);
    REQUIRE(pages.page_count() == committed.size());
    for (uint32_t number = 0; number < committed.size(); ++number)
      REQUIRE((pages.read(number) == committed[number]));
    for (int commit = 0; commit < 12; ++commit) {
      for (auto count = random() % 200; count > 0; --count) {
        const auto number =
            static_cast<uint32_t>(std::min<size_t>(random() % (2 * committed.size() + 1), committed.size()));
        committed.resize(std::max<size_t>(committed.size(), number + 1));
        committed[number][random() % store::kPageBytes] = static_cast<unsigned char>(random());
        pages.write(number, committed[number]);
      }
      if (random() % 6 == 0) committed.resize(committed.size() / 2);
      pages.truncate(static_cast<uint32_t>(committed.size()));
      pages.commit();
    }
    REQUIRE(cluster::take_lease(database, machine, {.token = token + 1, .after = token, .lease_ms = 1000}));
    pages.write(0, {1});
    CHECK_THROWS_WITH(token % 2 == 0 ? pages.commit() : pages.checkpoint(), is_fenced);
    CHECK_THROWS_WITH(disk->create("file"), is_fenced);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace agentgpu::test
