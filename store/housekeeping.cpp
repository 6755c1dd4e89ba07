#include "store/housekeeping.hpp"

#include <algorithm>
#include <utility>

namespace agentgpu::store {
namespace {

constexpr int64_t kExpiryPeriodMs = 60'000;
constexpr int64_t kPurgeDelayMs = 1000;  // So that keys which are forgotten in a row share a purge.
constexpr int64_t kJournalLookMs = 10;

// If the date has gone back, the wait is over.
int64_t left_of(int64_t period_ms, int64_t since_ms, int64_t now_ms) {
  return now_ms < since_ms ? 0 : std::max<int64_t>(since_ms + period_ms - now_ms, 0);
}

}  // namespace

int64_t Housekeeping::advance(int64_t now_ms) {
  const bool is_due = left_of(kExpiryPeriodMs, expired_at_ms_, now_ms) == 0 || store_.has_idle_to_forget();
  if (is_due && !store_.expire(now_ms)) expired_at_ms_ = now_ms;
  const bool has_garbage = store_.collect_garbage();
  const int64_t until_purge_ms = advance_purge(now_ms);
  return has_garbage || store_.has_idle_to_forget()
             ? 0
             : std::min(until_purge_ms, left_of(kExpiryPeriodMs, expired_at_ms_, now_ms));
}

bool Housekeeping::purge_now(int64_t now_ms) {
  deleted_since_ms_ = purged_at_ms_ = 0;
  return advance(now_ms) > 0 && (is_purged() || store_.is_held());
}

bool Housekeeping::awaits_journal() const {
  return store_.pairing().purges_done != store_.pairing().purges_wanted;
}

bool Housekeeping::is_purged() const { return !store_.has_deleted_data() && store_.purges_owed() == 0; }

int64_t Housekeeping::advance_purge(int64_t now_ms) {
  if (awaits_journal()) return kJournalLookMs;
  store_.set_purges_owed(store_.purges_owed() - std::exchange(purges_asked_for_, 0));
  if (is_purged()) return kExpiryPeriodMs;
  if (store_.is_held()) return kPurgeDelayMs;

  deleted_since_ms_ = deleted_since_ms_.value_or(now_ms);
  const int64_t wait_ms = std::max(left_of(kPurgeDelayMs, *deleted_since_ms_, now_ms),
                                   left_of(kPurgePeriodMs, purged_at_ms_, now_ms));
  if (wait_ms > 0) return wait_ms;
  if (store_.shrink()) return 0;

  store_.empty_log();
  purged_at_ms_ = now_ms;
  deleted_since_ms_.reset();
  purges_asked_for_ = store_.purges_owed();
  if (purges_asked_for_ > 0) {
    ++store_.pairing().purges_wanted;
    wake_journal_();
  }
  return kJournalLookMs;
}

}  // namespace agentgpu::store
