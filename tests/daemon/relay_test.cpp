// The relay, with a socket pair for each client.
#include "daemon/socket/relay.hpp"

#include <doctest/doctest.h>
#include <sys/socket.h>

#include <array>

#include "shm/limits.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::daemon {
namespace {

using shm::Notice;

std::string notice_frame(Notice notice, std::string_view key = {}, std::string_view data = {}) {
  const shm::NoticeHead head{notice, static_cast<uint8_t>(key.size()), static_cast<uint16_t>(data.size())};
  return std::string(shm::as_body(head)).append(key).append(data);
}

class RelayClient {
 public:
  RelayClient(Relay& relay, const Relay::Member& member) : relay_(relay) {
    std::array<int, 2> pair{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair.data()) == 0);
    socket_ = shm::Descriptor(pair[0]);
    relay.adopt(shm::Descriptor(pair[1]), member);
  }

  void say(std::string_view bytes) {
    REQUIRE(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
    relay_.advance();
  }

  // All that the relay has for it.
  std::string heard() {
    std::string all;
    std::array<char, 1 << 16> buffer;
    for (;;) {
      relay_.advance();
      const ssize_t got = ::recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
      if (got <= 0) return all;
      all.append(buffer.data(), got);
    }
  }

  void leave() {
    socket_ = {};
    relay_.advance();
  }

 private:
  Relay& relay_;
  shm::Descriptor socket_;
};

TEST_CASE("the relay keeps namespaces apart") {
  Relay relay;
  RelayClient watcher(relay, {"a"});
  RelayClient guest(relay, {"b", 4, true});
  watcher.say(notice_frame(Notice::kWatch, "k"));
  RelayClient announcer(relay, {"a", 1, true});
  CHECK(watcher.heard() == notice_frame(Notice::kWatch, "k"));
  CHECK(announcer.heard() == notice_frame(Notice::kWatch, "k") + notice_frame(Notice::kListed));
  CHECK(guest.heard() == notice_frame(Notice::kListed));

  guest.say(notice_frame(Notice::kDelta, "k", "theirs"));
  guest.leave();
  const std::string ours = notice_frame(Notice::kDelta, "k", "ours");
  announcer.say(notice_frame(Notice::kChanged, "other") + ours.substr(0, 3));
  announcer.say(ours.substr(3));
  CHECK(watcher.heard() == ours);
  watcher.leave();
  CHECK(announcer.heard() == notice_frame(Notice::kUnwatch, "k"));
}

TEST_CASE("the relay has watchers look again if an announcer may have missed something") {
  Relay relay;
  RelayClient watcher(relay, {"a"});
  RelayClient announcer(relay, {"a", 1, true});
  std::string expected = notice_frame(Notice::kChanged);
  SUBCASE("not after a goodbye") {
    announcer.say(notice_frame(Notice::kGoodbye));
    announcer.leave();
    expected.clear();
  }
  SUBCASE("it dies") { announcer.leave(); }
  SUBCASE("it sends nonsense") {
    announcer.say(notice_frame(Notice::kListed, "k"));
    CHECK(relay.connections_of("a") == 1);
  }
  SUBCASE("its socket was full") {
    for (int i = 0; i < 5000; ++i) {
      watcher.say(notice_frame(Notice::kWatch, std::string(limits::kKeyBytes, 'k')));
      watcher.heard();
    }
    announcer.heard();
  }
  CHECK(watcher.heard() == expected);
}

TEST_CASE("the relay drops the deltas of a watcher that doesn't read, and at last the watcher") {
  Relay relay;
  RelayClient watcher(relay, {"a", 4});
  RelayClient announcer(relay, {"a", 4, true});
  const std::string data(60'000, 'x');
  const std::string changed = notice_frame(Notice::kChanged, "k");
  watcher.say(notice_frame(Notice::kWatch, "k"));
  for (int i = 0; i < 100; ++i) announcer.say(notice_frame(Notice::kDelta, "k", data));
  announcer.say(changed);
  const std::string heard = watcher.heard();
  CHECK(heard.ends_with(changed));
  CHECK(heard.size() < size_t{2} * limits::kRelayDeltaBytes);

  for (int i = 0; i < 100; ++i) announcer.say(notice_frame(Notice::kChanged, "k", data));
  CHECK(relay.connections_of("a") == 1);
}

}  // namespace
}  // namespace agentgpu::daemon
