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
std::string refusal_of(const Place& place, std::string_view bytes) {
  const client::Connection connection(place.socket());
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
  const Place place;
  const Daemon daemon(place);
  Counter counter(place, "a");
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
    const doctest::String given = refusal_of(place, bytes).c_str();
    const doctest::Contains expected(cause);
    CHECK(given == expected);
    counter.step();
  }
}

TEST_CASE("rubbish in place of a doorbell drops that client, and tells it why") {
  in_both_modes([](const Place& place) {
    const Daemon daemon(place);
    Counter bystander(place, "a");
    RawClient raw(place);
    raw.attach();
    ::send(raw.connection.fd(), "rubbish", 7, 0);
    CHECK(eventually(
        [&] { return shown(raw.segments[0].closure) == static_cast<uint32_t>(shm::Closure::kBadDoorbell); }));
    bystander.step();
  });
}

TEST_CASE("the rings and the requests each have their version, and an error names both sides'") {
  in_both_modes([](const Place& place) {
    const Daemon daemon(place);
    CHECK(
        mentions(refusal_of(place, bytes_of({.version = 900, .kind = MessageKind::kAttach})),
                 fmt::format("version 900 of the rings and the daemon for version {}", shm::kRingsVersion)));
    CHECK(mentions(refusal_of(place, bytes_of({.version = 900, .kind = MessageKind::kLoad})),
                   fmt::format("version 900 of the socket's requests and the daemon for version {}",
                               shm::kRequestsVersion)));
  });
}

// Listens in a daemon's place, and refuses one connection for its version.
std::jthread start_other_version(const Place& place) {
  ::unlink(place.socket().c_str());
  shm::Descriptor listener(shm::checked(::socket(AF_UNIX, SOCK_STREAM, 0), "socket"));
  const sockaddr_un address = shm::socket_address(place.socket());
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
  const Place place;
  const std::jthread other_daemon = start_other_version(place);
  agentgpu_client* client = nullptr;
  CHECK(agentgpu_connect(place.socket().c_str(), &client) == AGENTGPU_ERROR_VERSION);
  CHECK(mentions(agentgpu_last_error(), "why"));
}

TEST_CASE("a client whose daemon comes back with another version hears its refusal") {
  const Place place(Mode::kDurable);
  Daemon daemon(place);
  Counter counter(place, "a");
  daemon.kill();
  const std::jthread other_daemon = start_other_version(place);
  Decision decision;
  CHECK(agentgpu_wait(counter.client.get(), &decision, 1, 60'000) == AGENTGPU_ERROR_VERSION);
  CHECK(mentions(agentgpu_last_error(), "why"));
}

TEST_CASE("a client can't resize or punch its rings, nor write the catalog or its pass") {
  in_both_modes([](const Place& place) {
    const Daemon daemon(place);
    Counter bystander(place, "a");
    RawClient raw(place);
    CHECK(::ftruncate(raw.memory[0].get(), 0) < 0);
    CHECK_THROWS(shm::Mapped<shm::Catalog>(raw.memory.at(1), shm::Access::kReadWrite));
    raw.attach();
    CHECK(::fallocate(raw.memory[0].get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) < 0);
    if (place.is_durable()) CHECK(::write(raw.pass.get(), "to fill the disk", 16) < 0);

    std::memset(static_cast<void*>(&raw.segments[0].inputs), 0xEE, sizeof raw.segments[0].inputs);
    bystander.step();
    CHECK(eventually([&] {
      bystander.step();
      return shown(raw.segments[0].closure) == static_cast<uint32_t>(shm::Closure::kBadInputTail);
    }));
  });
}

TEST_CASE("a client id that is unknown, or in use, is refused") {
  in_both_modes([](const Place& place) {
    const Daemon daemon(place);
    CHECK_THROWS_AS(RawClient(place, 12345).attach(), Error);
    RawClient first(place);
    first.attach();
    CHECK((first.id != 0) == place.is_durable());
    if (place.is_durable()) CHECK_THROWS_AS(RawClient(place, first.id).attach(), Error);
    CHECK(eventually([&] { return place.clients() == 1; }));
  });
}

TEST_CASE("a client that breaks off its return stays away, and one that hangs up after it is gone") {
  const Place place(Mode::kDurable);
  Daemon daemon(place);
  RawClient first(place);
  first.attach();
  daemon.restart();
  std::ignore = RawClient(place, first.id);
  Counter(place, "a").step();  // By now the daemon has heard that hang-up.
  RawClient(place, first.id).attach();
  CHECK(eventually([&] { return place.passes() == 0; }));
  daemon.restart();
  CHECK_THROWS_AS(RawClient(place, first.id).attach(), Error);
}

TEST_CASE("a client that forbids the seal is refused") {
  in_both_modes([](const Place& place) {
    const Daemon daemon(place);
    RawClient raw(place);
    REQUIRE(::fcntl(raw.memory.at(0).get(), F_ADD_SEALS, F_SEAL_SEAL) == 0);
    CHECK_THROWS_WITH(raw.attach(), doctest::Contains("cannot seal"));
  });
}

}  // namespace
}  // namespace agentgpu::test
