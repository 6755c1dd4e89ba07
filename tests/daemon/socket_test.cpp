// The socket's protocol, spoken by hand.
#include <doctest/doctest.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <cstring>
#include <thread>
#include <tuple>

#include "tests/daemon/support/agents.hpp"

namespace agentgpu::test {
namespace {

using shm::MessageHeader;
using shm::MessageKind;

std::string bytes_of(MessageHeader header) {
  if (header.version == 0) header.version = shm::version_of(header.kind);
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

// The cause that the daemon gives for refusing these bytes.
std::string refusal_of(const DaemonDir& dir, std::string_view bytes) {
  const client::Connection connection(dir.socket());
  ::send(connection.fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  MessageHeader header;
  REQUIRE(::recv(connection.fd(), &header, sizeof header, MSG_WAITALL) == sizeof header);
  CHECK(header.kind == MessageKind::kRefused);
  std::string cause(header.body_bytes, '\0');
  ::recv(connection.fd(), cause.data(), cause.size(), MSG_WAITALL);
  return cause;
}

TEST_CASE("rubbish on the socket is refused with its cause, and others go on" *
          doctest::test_suite("rubbish")) {
  const DaemonDir dir;
  const Daemon daemon(dir);
  Counter counter(dir, "a");
  const std::array<std::pair<std::string, const char*>, 8> cases{{
      {"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "not agentgpu's protocol"},
      {"\n", "not agentgpu's protocol"},
      {bytes_of({.kind = MessageKind{77}}), "unexpected request 77"},
      {bytes_of({.kind = MessageKind::kMapped}), "unexpected request"},
      {bytes_of({.kind = MessageKind::kLoad, .body_bytes = 1U << 31}), "too long"},
      {bytes_of({.kind = MessageKind::kLoad, .body_bytes = 3}) + "abc", "file name"},
      {bytes_of({.kind = MessageKind::kAttach, .body_bytes = 8}) + "12345678more", "bytes follow"},
      {"AG", "no whole request within 5 s"},
  }};
  for (const auto& [bytes, cause] : cases) {
    const doctest::String given = refusal_of(dir, bytes).c_str();
    const doctest::Contains expected(cause);
    CHECK(given == expected);
    counter.step();
  }
}

TEST_CASE("rubbish in place of a doorbell drops that client, and tells it why") {
  for (const Launch& launch : {Launch{}, Launch{.flags = {"--no-park"}}}) {
    in_both_modes([&](const DaemonDir& dir) {
      const Daemon daemon(dir, launch);
      Counter bystander(dir, "a");
      RawClient raw(dir);
      raw.attach();
      ::send(raw.connection.fd(), "rubbish", 7, 0);
      CHECK(eventually([&] {
        return shown(raw.segments[0].closure) == static_cast<uint32_t>(shm::Closure::kBadDoorbell);
      }));
      CHECK(eventually([&] { return raw.connection.has_hung_up() && dir.clients() == 1; }));
      bystander.step();
    });
  }
}

TEST_CASE("the rings and the requests each have their version, and an error names both sides'") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    CHECK(
        mentions(refusal_of(dir, bytes_of({.version = 900, .kind = MessageKind::kAttach})),
                 fmt::format("version 900 of the rings and the daemon for version {}", shm::kRingsVersion)));
    CHECK(mentions(refusal_of(dir, bytes_of({.version = 900, .kind = MessageKind::kLoad})),
                   fmt::format("version 900 of the socket's requests and the daemon for version {}",
                               shm::kRequestsVersion)));
  });
}

// Listens in a daemon's place, and refuses one connection for its version.
std::jthread start_other_version(const DaemonDir& dir) {
  ::unlink(dir.socket().c_str());
  shm::Descriptor listener(shm::checked(::socket(AF_UNIX, SOCK_STREAM, 0), "socket"));
  const sockaddr_un address = shm::socket_address(dir.socket());
  REQUIRE(::bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  REQUIRE(::listen(listener.get(), 1) == 0);
  return std::jthread([listener = std::move(listener)] {
    const shm::Descriptor peer(::accept(listener.get(), nullptr, nullptr));
    const std::string refusal = bytes_of(
        {.version = 900, .kind = MessageKind::kRefused, .refusal = shm::Refusal::kVersion, .body_bytes = 3});
    ::send(peer.get(), (refusal + "why").data(), refusal.size() + 3, MSG_NOSIGNAL);
  });
}

TEST_CASE("a daemon of another version is quoted") {
  const DaemonDir dir;
  const std::jthread other_daemon = start_other_version(dir);
  agentgpu_client* client = nullptr;
  CHECK(agentgpu_connect(dir.socket().c_str(), &client) == AGENTGPU_ERROR_VERSION);
  CHECK(mentions(agentgpu_last_error(), "why"));
}

TEST_CASE("a client whose daemon comes back with another version hears its refusal") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Counter counter(dir, "a");
  daemon.kill();
  const std::jthread other_daemon = start_other_version(dir);
  Decision decision;
  CHECK(agentgpu_wait(counter.client.get(), &decision, 1, 60'000) == AGENTGPU_ERROR_VERSION);
  CHECK(mentions(agentgpu_last_error(), "why"));
}

TEST_CASE("a client can't resize or punch its rings, nor write the catalog or its lock file") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    Counter bystander(dir, "a");
    RawClient raw(dir);
    CHECK(::ftruncate(raw.memory[0].get(), 0) < 0);
    CHECK_THROWS(shm::Mapped<shm::Catalog>(raw.memory.at(1), shm::Access::kReadWrite));
    raw.attach();
    CHECK(::fallocate(raw.memory[0].get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) < 0);
    if (dir.is_durable()) CHECK(::write(raw.lock.get(), "to fill the disk", 16) < 0);

    std::memset(static_cast<void*>(&raw.segments[0].inputs), 0xEE, sizeof raw.segments[0].inputs);
    bystander.step();
    CHECK(eventually([&] {
      bystander.step();
      return shown(raw.segments[0].closure) == static_cast<uint32_t>(shm::Closure::kBadInputTail);
    }));
  });
}

TEST_CASE("a client id that is unknown, or in use, is refused") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    CHECK_THROWS_AS(RawClient(dir, 12345).attach(), Error);
    RawClient first(dir);
    first.attach();
    CHECK((first.id != 0) == dir.is_durable());
    if (dir.is_durable()) CHECK_THROWS_AS(RawClient(dir, first.id).attach(), Error);
    CHECK(eventually([&] { return dir.clients() == 1; }));
  });
}

TEST_CASE("a client that breaks off its return stays away, and one that hangs up after it is gone") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  RawClient first(dir);
  first.attach();
  daemon.restart();
  std::ignore = RawClient(dir, first.id);
  Counter(dir, "a").step();  // By now the daemon has heard that hang-up.
  RawClient(dir, first.id).attach();
  CHECK(eventually([&] { return dir.client_locks() == 0; }));
  daemon.restart();
  CHECK_THROWS_AS(RawClient(dir, first.id).attach(), Error);
}

TEST_CASE("a client that forbids the seal is refused") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    RawClient raw(dir);
    REQUIRE(::fcntl(raw.memory.at(0).get(), F_ADD_SEALS, F_SEAL_SEAL) == 0);
    CHECK_THROWS_WITH(raw.attach(), doctest::Contains("cannot seal"));
  });
}

}  // namespace
}  // namespace agentgpu::test
