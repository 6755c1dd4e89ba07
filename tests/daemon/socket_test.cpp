// The socket's protocol, spoken by hand.
#include <doctest/doctest.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <cstring>
#include <thread>

#include "client/connection.hpp"
#include "shm/catalog.hpp"
#include "shm/segment.hpp"
#include "tests/daemon/fixture.hpp"

namespace agentgpu::test {
namespace {

using shm::MessageHeader;
using shm::MessageKind;

std::string bytes_of(const MessageHeader& header) {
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

TEST_CASE("rubbish on the socket is refused with its cause, and others go on") {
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
      {bytes_of({.kind = MessageKind::kAttach}) + "more", "bytes follow"},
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
  const Place place;
  const Daemon daemon(place);
  Counter bystander(place, "a");
  Counter counter(place, "b");
  ::send(counter.client.fd(), "rubbish", 7, 0);
  CHECK_THROWS_WITH(counter.next(), doctest::Contains("rubbish on its socket"));
  bystander.step();
}

TEST_CASE("a client of another layout version gets an error that names both") {
  const Place place;
  const Daemon daemon(place);
  const std::string cause =
      refusal_of(place, bytes_of({.layout_version = 900, .kind = MessageKind::kAttach}));
  CHECK(cause.starts_with(
      fmt::format("the client was built for layout version 900 and the daemon for layout version {}",
                  shm::kLayoutVersion)));
}

TEST_CASE("a daemon of another layout version gives an error that names both") {
  const Place place;
  const shm::Descriptor listener(shm::checked(::socket(AF_UNIX, SOCK_STREAM, 0), "socket"));
  const sockaddr_un address = shm::socket_address(place.socket());
  REQUIRE(::bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  REQUIRE(::listen(listener.get(), 1) == 0);
  const std::jthread other_daemon([&] {
    const shm::Descriptor peer(::accept(listener.get(), nullptr, nullptr));
    shm::send_message(peer.get(), {.layout_version = 900, .kind = MessageKind::kRefused});
  });
  agentgpu_client* client = nullptr;
  CHECK(agentgpu_connect(place.socket().c_str(), &client) == AGENTGPU_ERROR_VERSION);
  CHECK(std::string(agentgpu_last_error())
            .starts_with(fmt::format(
                "the client was built for layout version {} and the daemon for layout version 900",
                shm::kLayoutVersion)));
}

TEST_CASE("a client can't resize or punch its rings, nor write the catalog; scribbling harms only itself") {
  const Place place;
  const Daemon daemon(place);
  Counter bystander(place, "a");
  client::Connection connection(place.socket());
  const auto memory = connection.ask(MessageKind::kAttach, MessageKind::kMemory).descriptors;
  const shm::Mapped<shm::Segment> segment(memory.at(0), shm::Access::kReadWrite);
  CHECK(::ftruncate(memory[0].get(), 0) < 0);
  CHECK_THROWS(shm::Mapped<shm::Catalog>(memory.at(1), shm::Access::kReadWrite));
  connection.ask(MessageKind::kMapped, MessageKind::kAttached);
  CHECK(::fallocate(memory[0].get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) < 0);

  std::memset(static_cast<void*>(&segment->inputs), 0xEE, sizeof segment->inputs);
  bystander.step();
  CHECK(eventually([&] {
    bystander.step();
    return segment->closure == static_cast<uint32_t>(shm::Closure::kBadInputTail);
  }));
}

TEST_CASE("a client that forbids the seal is refused") {
  const Place place;
  const Daemon daemon(place);
  client::Connection connection(place.socket());
  const auto memory = connection.ask(MessageKind::kAttach, MessageKind::kMemory).descriptors;
  REQUIRE(::fcntl(memory.at(0).get(), F_ADD_SEALS, F_SEAL_SEAL) == 0);
  CHECK_THROWS_WITH(connection.ask(MessageKind::kMapped, MessageKind::kAttached),
                    doctest::Contains("cannot seal"));
}

}  // namespace
}  // namespace agentgpu::test
