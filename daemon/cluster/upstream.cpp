#include "daemon/cluster/upstream.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include "daemon/cluster/messages.hpp"
#include "daemon/log.hpp"

namespace agentgpu::daemon {
namespace {

using cluster::Broken;
using cluster::FrameKind;

constexpr int64_t kFirstRetryNs = 5'000'000;
constexpr int64_t kRetryNsMax = 100'000'000;
// A leader that has missed so many is doubted.
constexpr int64_t kFreshPeriods = 4;

// It starts anew if the socket was another cluster's.
shm::Descriptor open_seen(const std::string& socket, int64_t cluster_id) {
  const std::string path = socket + ".seen";
  const std::string what = "cannot write " + path;
  shm::Descriptor file(
      shm::checked(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600), what));
  struct {
    cluster::Seen seen;
    int64_t cluster_id;
  } stored{};
  shm::checked(::pread(file.get(), &stored, sizeof stored, 0), what);
  if (stored.cluster_id != cluster_id) stored = {{}, cluster_id};
  shm::checked(::pwrite(file.get(), &stored, sizeof stored, 0), what);
  return file;
}

}  // namespace

Upstream::Upstream(const ClusterContext& context, const std::string& socket, LocalClients& clients,
                   MachineStatus& status, std::function<void()> on_trouble)
    : context_(context),
      clients_(clients),
      status_(status),
      on_trouble_(std::move(on_trouble)),
      seen_(open_seen(socket, context.identity.id), shm::Access::kReadWrite) {
  thread_ = std::thread([this] { keep_in_touch(); });
}

Upstream::~Upstream() {
  {
    const std::scoped_lock lock(mutex_);
    is_ending_ = true;
    interrupt_.raise();
  }
  thread_.join();
}

void Upstream::follow(std::shared_ptr<Leader> leader) {
  const std::scoped_lock lock(mutex_);
  if (leader_) leader_->is_gone.raise();
  leader_ = std::move(leader);
  is_welcome_ = false;
  interrupt_.raise();
}

void Upstream::stop() {
  const std::scoped_lock lock(mutex_);
  is_stopping_ = true;
  if (leader_) leader_->is_gone.raise();
  changed_.notify_all();
}

int64_t Upstream::token_in_touch() {
  const std::scoped_lock lock(mutex_);
  if (!is_welcome_) return 0;
  return shm::monotonic_ns() - heard_ns_ < kFreshPeriods * leader_->timing().vouch_period_ns()
             ? leader_->token
             : 0;
}

std::shared_ptr<Leader> Upstream::await_leader(int64_t until_ns) {
  std::unique_lock lock(mutex_);
  const std::chrono::steady_clock::time_point until{std::chrono::nanoseconds(until_ns)};
  changed_.wait_until(lock, until, [this] { return is_welcome_ || is_stopping_; });
  return is_welcome_ && !is_stopping_ && shm::monotonic_ns() < until_ns ? leader_ : nullptr;
}

cluster::Peer Upstream::connect(const std::shared_ptr<Leader>& leader, cluster::Hello hello) {
  cluster::Peer peer = open(leader, hello, leader->is_gone.fd());
  peer.on_receive = [this, leader](const cluster::FrameHead& head) { note_position(*leader, head.position); };
  return peer;
}

cluster::Peer Upstream::open(const std::shared_ptr<Leader>& leader, cluster::Hello hello, int stop_fd) {
  const int64_t silence_ns =
      leader->lease_ns != 0 ? leader->timing().silence_ns() : context_.options.cluster.lease_ms * 1'000'000;
  cluster::Peer peer({context_.tls, leader->connect(stop_fd), cluster::TlsStream::Side::kConnecting}, stop_fd,
                     silence_ns);
  peer.on_send = [](cluster::FrameHead& head) { head.stamp_ns = shm::boot_ns(); };
  hello.token = leader->token;
  peer.send(FrameKind::kHello, shm::as_body(hello));
  return peer;
}

// No client sees anything of a leader after the next one has been told how far it had come.
void Upstream::note_position(const Leader& leader, const cluster::Position& position) {
  const std::scoped_lock lock(mutex_);
  if (&leader != leader_.get()) throw Broken("another term has begun");
  cluster::Position& seen = seen_->position;
  seen = {std::max(seen.blocks, position.blocks), std::max(seen.store_commits, position.store_commits)};
}

void Upstream::keep_in_touch() {
  for (int64_t retry_ns = kFirstRetryNs;; retry_ns = std::min(2 * retry_ns, kRetryNsMax)) {
    if (interrupt_.wait(retry_ns)) retry_ns = kFirstRetryNs;
    std::unique_lock lock(mutex_);
    if (is_ending_) return;
    interrupt_.clear();
    const std::shared_ptr<Leader> leader = leader_;
    lock.unlock();
    if (!leader) continue;
    try {
      attend(leader);
    } catch (const std::exception& error) {
      lock.lock();
      const bool was_welcome = std::exchange(is_welcome_, false);
      const bool is_news = leader == leader_ && !is_stopping_ && (was_welcome || retry_ns == kRetryNsMax);
      lock.unlock();
      if (is_news) {
        status_.show_problem(MachineStatus::kLeader, fmt::format("out of touch with the leader at {}: {}",
                                                                 leader->address, error.what()));
      }
      if (was_welcome) on_trouble_();
    }
  }
}

void Upstream::attend(const std::shared_ptr<Leader>& leader) {
  std::unique_lock lock(mutex_);
  const cluster::Hello hello{.seen = *seen_};
  lock.unlock();
  cluster::Peer peer = open(leader, hello, interrupt_.fd());
  const cluster::Frame answer = peer.await();
  if (answer.head.kind == FrameKind::kReply) throw Broken(Message::unpack(answer.body).body);
  if (answer.head.kind != FrameKind::kWelcome) reject(answer);
  take_welcome(*leader, shm::body_of<cluster::Welcome>(answer.body));
  peer.set_silence(leader->timing().silence_ns());
  // Any slower, and the copy of the engine's heartbeat would look stuck.
  const int64_t period_ns = std::min(leader->timing().vouch_period_ns(), shm::kHeartbeatPeriodNs);
  for (bool is_last = false; !is_last;) {
    status_.copy(peer.await(FrameKind::kStatus));
    if (context_.options.cluster.may_lead) status_.compare(context_.options.settings);
    lock.lock();
    heard_ns_ = shm::monotonic_ns();
    lock.unlock();
    std::array<pollfd, 2> watched{{{peer.fd(), POLLRDHUP, 0}, {interrupt_.fd(), POLLIN, 0}}};
    ::poll(watched.data(), watched.size(), static_cast<int>(period_ns / 1'000'000));
    lock.lock();
    if (leader != leader_) return;
    is_last = is_ending_;
    lock.unlock();
    peer.send(FrameKind::kVouch, clients_.vouch());
  }
  peer.close();
}

void Upstream::take_welcome(Leader& leader, const cluster::Welcome& welcome) {
  if (welcome.has_lost_commits != 0) {
    log(Level::kError,
        "the database has lost commits that this machine had seen, so its clients must connect anew");
    clients_.end_all();
    has_lost_commits_ = true;
    on_trouble_();
  }
  leader.lease_ns = std::max<int64_t>(welcome.lease_ns, kRetryNsMax);
  status_.begin_copy(shm::monotonic_ns() - welcome.clock_ns);
  {
    const std::scoped_lock lock(mutex_);
    if (&leader != leader_.get()) throw Broken("another term has begun");
    if (seen_->token != leader.token) *seen_ = {welcome.term, leader.token, {}};
    is_welcome_ = true;
    heard_ns_ = shm::monotonic_ns();
    changed_.notify_all();
  }
  status_.show_problem(MachineStatus::kLeader, "");
  log(Level::kInfo, "in touch with the leader at " + leader.address);
}

}  // namespace agentgpu::daemon
