#include "daemon/cluster/election.hpp"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/socket.h>

#include "cluster/peers/address.hpp"
#include "cluster/random.hpp"
#include "daemon/log.hpp"

namespace agentgpu::daemon {
namespace {

constexpr int64_t kPeriodsInLease = 5;
constexpr int64_t kQuickLookNs = 50'000'000;  // While there is no leader.
constexpr int64_t kReconnectNs = 200'000'000;
// An older machine leaves the lease to a younger one for this long, so that a rolling deploy hands over once.
constexpr int64_t kYoungerFirstMs = 250;
// If its successor can't be reached either, it is the others that are cut off.
constexpr int64_t kResignationsMax = 2;

shm::Descriptor connect_to_own(const std::weak_ptr<Term>& own) {
  std::array<int, 2> ends{};
  shm::checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()),
               "cannot create a socket");
  shm::Descriptor near(ends[0]);
  shm::Descriptor far(ends[1]);
  const std::shared_ptr<Term> term = own.lock();
  if (!term || !term->is_serving())
    throw cluster::Broken("this machine has yet to recover, or leads no more");
  term->accept(std::move(far));
  return near;
}

}  // namespace

Election::Election(ClusterContext& context, cluster::Connection connection, cluster::Machine machine,
                   Upstream& upstream, MachineStatus& status, const Event& wake)
    : context_(context),
      upstream_(upstream),
      status_(status),
      wake_(wake),
      lease_ms_(context.options.cluster.lease_ms),
      period_ns_(lease_ms_ * 1'000'000 / kPeriodsInLease),
      connection_(std::move(connection)),
      machine_(std::move(machine)) {
  thread_ = std::thread([this] { run(); });
}

Election::~Election() {
  is_stopping_ = true;
  wake_.raise();
  thread_.join();
}

std::shared_ptr<Term> Election::term() {
  const std::scoped_lock lock(term_mutex_);
  return term_;
}

void Election::accept(shm::Descriptor socket) {
  // Out of descriptors, the port stays readable; don't spin on it.
  if (socket.get() < 0) return std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const std::scoped_lock lock(term_mutex_);
  if (term_) term_->accept(std::move(socket));
}

void Election::run() {
  ::pthread_setname_np(::pthread_self(), "election");
  while (take_turn()) {
    const bool is_settled = term_ || upstream_.token_in_touch() != 0;
    const int64_t wait_ns = !connection_ ? kReconnectNs
                            : is_settled ? report_ns_ - shm::monotonic_ns()
                                         : kQuickLookNs;
    if (wake_.wait(std::min(wait_ns, period_ns_))) wake_.clear();
  }
}

// Returns whether to go on.
bool Election::take_turn() {
  try {
    if (term_ && (is_stopping_ || !term_->is_held())) term_->stop();
    if (term_ && term_->is_over()) end_term();
    if (is_stopping_ && !term_ && !connection_) return false;
    if (!connection_) connection_.emplace(context_.url, election_patience(context_.options.cluster));
    if (token_to_release_ != 0) cluster::release_lease(*connection_, token_to_release_, is_resigning_);
    token_to_release_ = 0;
    if (is_stopping_ && !term_) {
      cluster::leave(*connection_, machine_.id);
      return false;
    }
    look();
    status_.show_problem(MachineStatus::kDatabase, "");
  } catch (const cluster::DatabaseError& error) {
    connection_.reset();
    status_.show_problem(MachineStatus::kDatabase, error.what());
  } catch (...) {
    if (!failure_) failure_ = std::current_exception();
    has_failed_.raise();
    is_stopping_ = true;
    wake_.raise();
  }
  return true;
}

void Election::look() {
  const bool is_due = shm::monotonic_ns() >= report_ns_;
  if (term_ && is_due) renew();
  const int64_t asked_ns = shm::monotonic_ns();
  lease_ = cluster::read_lease(*connection_);
  if (lease_.cluster != context_.identity.id)
    throw std::runtime_error(context_.url.shown() +
                             " now holds another cluster; start this machine again to join it");
  context_.clock.set(lease_.date_ns, asked_ns);
  status_.show_lease(lease_, term_ && term_->token() == lease_.token, context_.clock.ahead_ns());
  if (lease_.is_held && lease_.token != followed_token_) follow(lease_);
  owes_note_ |= upstream_.take_lost_commits();
  if (owes_note_) cluster::note_lost_commits(*connection_);
  if (std::exchange(owes_note_, false) || is_due || machine_.follows != upstream_.token_in_touch()) report();
  if (is_due) report_ns_ = asked_ns + period_ns_;

  const bool is_free = !lease_.is_held || lease_.machine == machine_.id;
  if (is_free && !term_ && !machine_.address.empty() && shm::monotonic_ns() >= stands_ns_) take_lease();
}

void Election::report() {
  machine_.follows = upstream_.token_in_touch();
  machine_.problem = status_.problem();
  cluster::report(*connection_, machine_, lease_ms_);
  census_ = cluster::take_census(*connection_, machine_.id);
  status_.show_census(census_, !machine_.address.empty());
}

void Election::renew() {
  const int64_t now_ns = shm::monotonic_ns();
  const bool is_ours = term_->is_held() &&
                       cluster::renew_lease(*connection_, term_->token(), lease_ms_, census_.followers > 0);
  term_->hold_until(is_ours ? now_ns + lease_ms_ * 1'000'000 : 0);
  if (!is_ours) return term_->stop();
  if (!term_->is_serving()) {
    reachable_ns_ = now_ns;
    return;
  }
  status_.show_problem(MachineStatus::kOwnTerm, "");
  if (census_.followers > 0 || census_.candidates == 0 || lease_.resignations >= kResignationsMax)
    reachable_ns_ = now_ns;
  // Sooner than it would evict the others' clients.
  if (now_ns - reachable_ns_ < (kPeriodsInLease - 1) * period_ns_ || std::exchange(is_resigning_, true))
    return;
  log(Level::kWarning,
      fmt::format("resigning, since no other machine can reach this one at {}", machine_.address));
  term_->stop();
}

void Election::follow(const cluster::Lease& lease) {
  const bool is_own = lease.machine == machine_.id;
  if (is_own && !term_) return;
  if (lease.address.empty())
    return status_.show_problem(MachineStatus::kLeader, "an import or an export holds the lease");
  const auto connect = [own = std::weak_ptr(term_), is_own, address = lease.address,
                        wait_ns = period_ns_ * 2](int stop_fd) {
    return is_own ? connect_to_own(own)
                  : cluster::connect_to(cluster::Address::parse(address), stop_fd, wait_ns);
  };
  followed_token_ = lease.token;
  upstream_.follow(std::make_shared<Leader>(lease.token, lease.address, connect));
}

void Election::take_lease() {
  const int64_t token = cluster::random_id();
  const int64_t now_ns = shm::monotonic_ns();
  const int64_t wait_ms = census_.younger_candidates > 0 ? kYoungerFirstMs : 0;
  if (!cluster::take_lease(*connection_, machine_, {token, lease_.token, lease_ms_, wait_ms})) return;
  reachable_ns_ = now_ns;
  report_ns_ = std::min(report_ns_, now_ns + period_ns_);
  is_resigning_ = false;
  const std::scoped_lock lock(term_mutex_);
  term_ = std::make_shared<Term>(context_,
                                 Term::Start{token, now_ns + lease_ms_ * 1'000'000, lease_.lease_ms}, wake_);
  wake_.raise();
}

// Only the database's failures pass. Damage, or a format that is too new, ends the process.
void Election::end_term() {
  std::unique_lock lock(term_mutex_);
  const std::shared_ptr<Term> term = std::exchange(term_, nullptr);
  lock.unlock();
  token_to_release_ = term->token();
  stands_ns_ = shm::monotonic_ns() + (is_resigning_ ? 3 * period_ns_ : period_ns_);
  try {
    term->throw_if_failed();
    log(Level::kInfo, is_stopping_ || is_resigning_ ? "handing the lead on" : "the lease has ended");
  } catch (const journal::DiskError& error) {
    status_.show_problem(MachineStatus::kOwnTerm, fmt::format("stopped leading: {}", error.what()));
  }
}

cluster::Connection::Patience election_patience(const ClusterOptions& options) {
  return {.silence_ns = std::max<int64_t>(options.lease_ms / 2, 1000) * 1'000'000};
}

}  // namespace agentgpu::daemon
