// Whatever some connections say to a real daemon, it answers them in its protocol and goes on serving an
// honest client. The daemon runs in this process, on a socket in a temporary folder.
#include <linux/sockios.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>
#include <thread>

#include "agentgpu/agentgpu_store.hpp"
#include "daemon/daemon.hpp"
#include "shm/protocol.hpp"
#include "shm/store_protocol.hpp"
#include "tests/fuzz/programs.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::fuzz {
namespace {

using shm::MessageKind;

// A step is a byte for one of these, a byte for the connection, and then what the comment says.
enum Move : uint8_t {
  kBytes,       // A text.
  kMessage,     // Its kind, where to split it, and its body as a text.
  kReturn,      // The connection whose client id an attach is to name.
  kDescriptor,  // A kind of message, which carries one.
  kShutDown,    // Which direction.
  kHangUp,
  kRestart,
  kMoves
};

constexpr int kStepsMax = 40;
constexpr auto kNap = std::chrono::microseconds(20);

template <typename Condition>
void await(const char* promise, Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  for (; !condition(); std::this_thread::sleep_for(kNap))
    require(std::chrono::steady_clock::now() < deadline, promise);
}

// Invalid while nobody listens.
shm::Descriptor connect_to(const std::string& path) {
  shm::Descriptor socket(shm::checked(::socket(AF_UNIX, SOCK_STREAM, 0), "cannot make a socket"));
  const sockaddr_un address = shm::socket_address(path);
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) return {};
  return socket;
}

class Daemon {
 public:
  explicit Daemon(bool is_durable) : folder_(std::filesystem::temp_directory_path() / "agentgpu-XXXXXX") {
    require(::mkdtemp(folder_.data()) != nullptr, "there is a temporary folder");
    options_.socket = folder_ + "/socket";
    options_.engine = daemon::RequestedEngine::kCpu;
    options_.settings = {.sessions_max = 16, .park_after_ns = 0};
    if (is_durable) options_.state_dir = folder_ + "/state";
    start();
  }
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon() {
    stop();
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  [[nodiscard]] const std::string& socket() const { return options_.socket; }

  void restart() {
    stop();
    start();
  }

  // Its loop is one thread, so a reply to this comes after those to all that it has read.
  void catch_up() const {
    shm::Descriptor probe;
    await("the daemon listens", [&] { return (probe = connect_to(socket())).get() >= 0; });
    char byte = '?';
    ::send(probe.get(), &byte, 1, MSG_NOSIGNAL);
    await("the daemon refuses rubbish", [&] { return ::recv(probe.get(), &byte, 1, MSG_DONTWAIT) == 1; });
  }

 private:
  void start() {
    stop_fd_ = shm::Descriptor(shm::checked(::eventfd(0, 0), "cannot make an eventfd"));
    thread_ = std::thread([this] { daemon::run_daemon(options_, {}, stop_fd_.get()); });
    catch_up();
  }
  void stop() {
    ::eventfd_write(stop_fd_.get(), 1);
    thread_.join();
  }

  std::string folder_;
  daemon::Options options_;
  shm::Descriptor stop_fd_;
  std::thread thread_;
};

// A connection, which is made anew when it is needed after a hang-up.
class Peer {
 public:
  void say(const Daemon& daemon, std::string_view bytes) {
    if (::send(socket(daemon), bytes.data(), bytes.size(), MSG_NOSIGNAL) < 0) return hang_up();
    settle(daemon);
  }

  void pass_descriptor(const Daemon& daemon, MessageKind kind) {
    const shm::Descriptor passed(::eventfd(0, 0));
    if (!shm::send_message(socket(daemon), {.kind = kind}, {}, std::array{passed.get()})) return hang_up();
    settle(daemon);
  }

  void shut_down(int direction) const { ::shutdown(socket_.get(), direction); }

  // It keeps its id and its lock file.
  void hang_up() {
    socket_ = {};
    heard_.clear();
    is_store_ = false;
  }

  [[nodiscard]] uint64_t id() const { return id_; }

 private:
  int socket(const Daemon& daemon) {
    if (socket_.get() < 0) socket_ = connect_to(daemon.socket());
    return socket_.get();
  }

  // So that the daemon gets each write apart from the next.
  void settle(const Daemon& daemon) {
    await("the daemon reads", [&] {
      int unread = 0;
      ::ioctl(socket_.get(), SIOCOUTQ, &unread);
      return unread == 0;
    });
    daemon.catch_up();
    while (receive()) check_replies();
  }

  bool receive() {
    std::array<char, 4096> bytes;
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control;  // The rest are closed for us.
    iovec part{bytes.data(), bytes.size()};
    msghdr message{nullptr, 0, &part, 1, control.data(), CMSG_LEN(sizeof(int)), 0};
    const ssize_t got = ::recvmsg(socket_.get(), &message, MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno != EAGAIN)) hang_up();
    if (got <= 0) return false;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&message)) {
      received_ = shm::Descriptor(
          Script({reinterpret_cast<const char*>(CMSG_DATA(rights)), sizeof(int)}).take<int>());
    }
    heard_.append(bytes.data(), got);
    return true;
  }

  void check_replies() {
    while (!is_store_ &&
           heard_.erase(0, heard_.find_first_not_of(shm::kBell)).size() >= sizeof(shm::MessageHeader)) {
      Script reply(heard_);
      const auto header = reply.take<shm::MessageHeader>();
      require(header.magic == shm::MessageHeader::kMagic, "a reply is a message");
      if (heard_.size() < sizeof header + header.body_bytes) return;
      if (header.kind == MessageKind::kRefused) {
        require(header.refusal != shm::Refusal::kNone && header.body_bytes > 0, "a refusal has a cause");
        require(header.refusal != shm::Refusal::kSystem, "no request makes the daemon fail");
      } else if (header.kind == MessageKind::kAttached) {
        id_ = reply.take<shm::AttachBody>().client_id;
        std::swap(lock_, received_);
      }
      is_store_ = header.kind == MessageKind::kDone && header.body_bytes == sizeof(shm::StoreInfo);
      heard_.erase(0, sizeof header + header.body_bytes);
    }
    if (is_store_) heard_.clear();  // The store's own target checks its replies.
  }

  shm::Descriptor socket_;
  shm::Descriptor received_;
  shm::Descriptor lock_;
  std::string heard_;
  uint64_t id_ = 0;
  bool is_store_ = false;
};

std::string message(MessageKind kind, std::string_view body) {
  return bytes_of(shm::MessageHeader{.version = shm::version_of(kind),
                                     .kind = kind,
                                     .body_bytes = static_cast<uint32_t>(body.size())})
      .append(body);
}

class ScriptRunner {
 public:
  ScriptRunner(std::string_view script, bool is_durable)
      : script_(script), may_restart_(is_durable), daemon_(is_durable) {}

  void run() {
    load("counter", test::kCounter, daemon_.socket());
    Client honest(daemon_.socket());
    const auto ask = [&](const Input& input) {
      honest.submit(input);
      const std::optional<Decision> decision = honest.wait(std::chrono::seconds(30));
      require(decision && decision->status == AGENTGPU_APPLIED, "the honest client's input is applied");
      return decision->values[0];
    };
    ask(open("a", honest.name("counter")));
    for (int i = 0; i < kStepsMax && !script_.is_over(); ++i) {
      const auto move = static_cast<Move>(byte() % kMoves);
      step(move, peer());
    }
    load("ticker", test::kTicker, daemon_.socket());  // Loads take turns, so the script's are over after it.
    const std::array seven{Value{honest.name("a"), 7}};
    require(ask(event(session_of("a"), honest.name("add"), seven)) == 7, "the honest total is right");
    Store store(daemon_.socket(), honest.get());
    const auto answers = store.carry_out(
        std::array{store_request(AGENTGPU_PUT, "honest", "", "data"), store_request(AGENTGPU_GET, "honest")});
    require(answers.size() == 1 && data_of(answers[0]) == "data", "the honest payload is stored");
  }

 private:
  uint8_t byte() { return script_.take<uint8_t>(); }
  Peer& peer() { return peers_[byte() % peers_.size()]; }

  void step(Move move, Peer& from) {
    switch (move) {
      case kBytes: return from.say(daemon_, script_.take_text());
      case kMessage: return say_in_two(from);
      case kReturn: return from.say(daemon_, message(MessageKind::kAttach, bytes_of(peer().id())));
      case kDescriptor: return from.pass_descriptor(daemon_, static_cast<MessageKind>(byte()));
      case kShutDown: return from.shut_down(byte() % 2 == 0 ? SHUT_RD : SHUT_WR);
      case kHangUp: return from.hang_up();
      default:
        if (std::exchange(may_restart_, false)) daemon_.restart();
    }
  }

  void say_in_two(Peer& from) {
    const auto kind = static_cast<MessageKind>(byte());
    const size_t split = byte();
    const std::string whole = message(kind, script_.take_text());
    Script parts(whole);
    if (split > 0) from.say(daemon_, parts.take_bytes(split));
    if (!parts.is_over()) from.say(daemon_, parts.take_bytes(whole.size()));
  }

  Script script_;
  bool may_restart_;
  Daemon daemon_;
  std::array<Peer, 4> peers_;
};

std::string step(Move move, char peer) { return {static_cast<char>(move), peer}; }
std::string say(char peer, std::string_view bytes) { return step(kBytes, peer) + Script::text(bytes); }
std::string ask(char peer, MessageKind kind, std::string_view body = {}, char split = 0) {
  return step(kMessage, peer) + static_cast<char>(kind) + split + Script::text(body);
}

// With one operation on the key "k".
std::string frame(shm::Operation kind, uint64_t number, std::string_view data = {}) {
  const std::string operation =
      bytes_of(shm::OperationHead{kind, 0, 1, 0, static_cast<uint32_t>(data.size()), 0})
          .append("k")
          .append(data);
  return bytes_of(shm::FrameHead{static_cast<uint32_t>(operation.size()), 0, number}) + operation;
}

}  // namespace

// The first byte says whether there is a state folder: seldom, since a real disk is slow.
void run(std::string_view input) {
  if (!input.empty()) ScriptRunner(input.substr(1), input[0] % 4 == 1).run();
}

std::vector<std::string> seeds() {
  const std::string newcomer = bytes_of(shm::AttachBody{});
  const std::string attached =
      ask(0, MessageKind::kAttach, newcomer, 5) + ask(0, MessageKind::kMapped) + say(0, "!!");
  const std::string loaded = ask(1, MessageKind::kLoad, std::string("file", 5).append(kSurvey), 20);
  const std::string writer = bytes_of(shm::StoreBody{0, 7});
  const std::string stored = ask(0, MessageKind::kStore, writer, 9) +
                             say(0, frame(shm::Operation::kPut, 0, "data")) +
                             ask(1, MessageKind::kStore, writer) + say(1, frame(shm::Operation::kGetAll, 1));
  return {'\0' + attached + loaded + say(2, message(MessageKind::kAttach, newcomer)) + step(kDescriptor, 2) +
              '\3' + step(kShutDown, 2) + '\1' + say(0, "?"),
          '\1' + attached + ask(2, MessageKind::kBackup) + step(kRestart, 0) + step(kReturn, 3) + '\0' +
              ask(3, MessageKind::kMapped) + step(kHangUp, 3),
          '\0' + loaded + ask(0, MessageKind::kSource, "survey") + ask(2, MessageKind::kUnload, "survey") +
              ask(3, MessageKind::kView) + ask(1, MessageKind::kRecount),
          '\0' + stored + ask(2, MessageKind::kLoadIfAbsent, std::string("file", 5).append(kSurvey)) +
              say(1, "rubbish, and more of it"),
          '\1' + stored + ask(2, MessageKind::kBackup) + ask(3, MessageKind::kBackup) +
              say(1, frame(shm::Operation::kForget, 2)) + step(kHangUp, 2) + ask(3, MessageKind::kBackup) +
              step(kRestart, 0)};
}

}  // namespace agentgpu::fuzz
