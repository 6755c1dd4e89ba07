#include "store/frame_handler.hpp"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "shm/protocol.hpp"
#include "store/run_table.hpp"
#include "store/schema.hpp"

namespace agentgpu::store {
namespace {

using shm::Finding;
using Kind = shm::Operation;

// Limits one frame's `Store::work` plus the size of its reply. Then other writers have their turn.
constexpr int64_t kShareBytes = shm::kFrameBytesMax;
// With its data, more than any one operation adds.
constexpr int64_t kRowsBytes = kRunRowBytes + 2 * (kKeyRowBytes + kPayloadRowBytes + limits::kKeyBytes);

void require(bool holds, const char* otherwise) {
  if (!holds) throw BadFrame(otherwise);
}

int64_t saturating_sum(int64_t a, int64_t b) { return a > INT64_MAX - b ? INT64_MAX : a + b; }

}  // namespace

FrameHandler::FrameHandler(Store& store, const Writer& writer)
    : store_(store), writer_(writer), space_(store.space(writer.space)) {
  Rows row = store.reading().query(
      "SELECT next, findings, pieces, piece_bytes FROM writers WHERE id = ? AND space = ? AND client = ?",
      writer.id, space_, writer.client_id);
  if (!row.next()) return;
  next_ = static_cast<uint64_t>(row.integer(0));
  for (shm::Unpacker stored(row.bytes(1)); !stored.is_empty();) outcomes_.push_back(stored.take<Outcome>());
  pieces_ = row.integer(2);
  piece_bytes_ = row.integer(3);
}

std::string FrameHandler::carry_out(std::string_view frame, int64_t now_ms) {
  const auto head = shm::body_of<shm::FrameHead>(frame);
  const std::vector<Operation> operations = parse(frame.substr(sizeof head));
  require(head.first < INT64_MAX, "an operation's number is too high");
  // The frame's first operation may depend on the one before it.
  std::erase_if(outcomes_, [&head](const Outcome& one) { return one.operation + 1 < head.first; });
  require(outcomes_.size() <= shm::kFrameOperationsMax + 1, "a frame's numbers go back");

  const uint64_t next_before = next_;
  reply_.assign(sizeof(shm::ReplyHead), '\0');
  work_before_ = store_.work();
  std::unordered_set<std::string_view> keys_read;
  bool has_queried = false;
  for (done_ = 0; done_ < operations.size() && !is_frame_full(); ++done_) {
    const Operation& operation = operations[done_];
    if (operation.head.operation == Kind::kGet || operation.head.operation == Kind::kGetAll) {
      if (!read(operation, done_ == 0 && head.resumes != 0)) break;
      keys_read.insert(operation.key);
    } else if (shm::is_query(operation.head.operation)) {
      if (!query(operation, done_ == 0 && head.resumes != 0)) break;
      has_queried = true;
    } else {
      // If the reply were lost, the read would be done again, and find what comes after it.
      if (has_queried || keys_read.contains(operation.key)) break;
      if (!write_once(operation, head.first + done_, now_ms)) break;
    }
  }
  if (next_ != next_before) save();
  const shm::ReplyHead reply{static_cast<uint32_t>(reply_.size() - sizeof reply), done_};
  std::memcpy(reply_.data(), &reply, sizeof reply);
  return std::move(reply_);
}

std::vector<FrameHandler::Operation> FrameHandler::parse(std::string_view operations) {
  std::vector<Operation> parsed;
  for (shm::Unpacker rest(operations); !rest.is_empty();) {
    const auto head = rest.take<shm::OperationHead>();
    parsed.push_back(
        {head, rest.take(head.key_bytes), rest.take(head.name_bytes), rest.take(head.data_bytes)});
    require(!rest.is_short(), "an operation runs past its frame");
    require(parsed.size() <= shm::kFrameOperationsMax, "a frame has too many operations");
    check(parsed.back());
  }
  return parsed;
}

void FrameHandler::check(const Operation& operation) {
  const auto& [head, key, name, data] = operation;
  const Kind kind = head.operation;
  require(kind >= Kind::kPut && kind <= Kind::kPiece, "an operation is of no known kind");
  require(shm::allows_key(kind, key.size()), "a key has a wrong size");
  require(name.size() <= limits::kKeyBytes && data.size() <= shm::kPieceBytes, "an operation is too large");
  require(head.number >= 0, "a number is below 0");
  if (kind == Kind::kPiece) require(head.number <= limits::kPayloadBytes, "a payload is too large");
  if (kind == Kind::kCharge)
    require(!data.empty() && data.size() <= limits::kKeyBytes, "an account is no key");
  if (const char* problem = shm::problem_with_run_data(kind, name, data, head.number))
    throw BadFrame(problem);
}

// Returns whether it is over. The rows are listed at one moment, so the reader gets the key as it then was.
bool FrameHandler::read(const Operation& operation, bool resumes) {
  if (!resumes || unread_.empty()) {
    if (resumes) answer(Finding::kStartOver);
    begin_read(operation);
  }
  while (!unread_.empty()) {
    if (is_frame_full()) return false;
    const Unread row = unread_.back();
    unread_.pop_back();
    Id pieces = 0;
    const bool is_there = store_.read(row.id, [&](const Store::Payload& payload) {
      answer(row.is_piece ? Finding::kPiece : Finding::kPayload, payload);
      pieces = payload.pieces;
    });
    if (!is_there) {
      answer(Finding::kStartOver);
      begin_read(operation);
    } else if (pieces != 0) {
      read_next(store_.list(pieces), true);
    }
  }
  return true;
}

void FrameHandler::begin_read(const Operation& operation) {
  unread_.clear();
  const Id key = store_.find_key(space_, operation.key);
  if (key == 0) return;
  if (operation.head.operation == Kind::kGetAll) {
    read_next(store_.list(key), false);
  } else if (const Id id = store_.find(key, operation.name)) {
    unread_.push_back({id, false});
  }
}

void FrameHandler::read_next(const std::vector<Id>& rows, bool are_pieces) {
  for (size_t i = rows.size(); i-- > 0;) unread_.push_back({rows[i], are_pieces});
}

// Returns whether it is over.
bool FrameHandler::query(const Operation& operation, bool resumes) {
  const auto& [head, key, name, data] = operation;
  if (!resumes || !query_) {
    if (resumes) answer(Finding::kStartOver);
    query_.emplace(space_, head.operation, key, name, data, head.number);
  }
  const auto take = [this](Finding finding, const Store::Payload& found) { answer(finding, found); };
  if (query_->advance(
          store_, [this] { return is_frame_full(); }, take)) {
    query_.reset();
    return true;
  }
  answer(Finding::kUnfinished);
  return false;
}

// Returns whether it is over. The rows of a long chat take several frames, and its payloads go in the first.
bool FrameHandler::forget(const Operation& operation, int64_t now_ms) {
  const auto& [head, key_text, name, data] = operation;
  RunTable runs(store_);
  if (const Id key = store_.find_key(space_, key_text)) store_.forget(space_, key);
  if (head.number > 0) runs.keep_until(space_, key_text, saturating_sum(now_ms, head.number));
  while (head.number == 0 && runs.remove_some(space_, key_text)) {
    if (is_frame_full()) return false;
  }
  if ((head.flags & shm::operation_flag::kPurge) != 0) store_.set_purges_owed(store_.purges_owed() + 1);
  return true;
}

// Returns whether it is over.
bool FrameHandler::write_once(const Operation& operation, uint64_t number, int64_t now_ms) {
  if (number >= next_) {
    const bool is_skipped = (operation.head.flags & shm::operation_flag::kIfStored) != 0 &&
                            operation.head.operation == Kind::kBeginRun && !outcomes_.empty() &&
                            outcomes_.back().operation + 1 == number;
    if (operation.head.operation == Kind::kForget && !forget(operation, now_ms)) return false;
    next_ = number + 1;
    if (const std::optional<Finding> finding = is_skipped ? std::nullopt : write(operation, now_ms)) {
      const int64_t sum = finding == Finding::kSum ? store_.sum(store_.find_key(space_, operation.data)) : 0;
      outcomes_.push_back({number, static_cast<uint64_t>(*finding), sum});
    }
  }
  const auto outcome = std::ranges::lower_bound(outcomes_, number, {}, &Outcome::operation);
  if (outcome != outcomes_.end() && outcome->operation == number)
    answer(static_cast<Finding>(outcome->finding), {}, outcome->sum);
  return true;
}

std::optional<Finding> FrameHandler::write(const Operation& operation, int64_t now_ms) {
  const auto& [head, key_text, name, data] = operation;
  const auto after_ms = head.number > 0 ? std::optional(saturating_sum(now_ms, head.number)) : std::nullopt;
  const int64_t at_ms = head.number > 0 ? head.number : now_ms;
  switch (head.operation) {
    case Kind::kPut:
    case Kind::kAdd: return store_payload(operation);
    case Kind::kCharge: return charge(operation);
    case Kind::kPiece: store_piece(operation); break;
    case Kind::kExpire:
      if (const Id key = store_.find_key(space_, key_text)) store_.set_expiry(key, after_ms);
      break;
    case Kind::kBeginRun: return begin_run(operation, at_ms);
    case Kind::kEndRun: end_run(operation, at_ms); break;
    case Kind::kForgetIdle: store_.forget_idle(space_, now_ms - head.number); break;
    case Kind::kTouch: RunTable(store_).touch(space_, key_text, now_ms); break;
    default: break;
  }
  return std::nullopt;
}

std::optional<Finding> FrameHandler::begin_run(const Operation& operation, int64_t at_ms) {
  auto [head, key, agent, data] = operation;
  RunRow row{.space = space_,
             .key = std::string(key),
             .agent = std::string(shm::take_text(agent)),
             .began_ms = at_ms,
             .turn = shm::Unpacker(data).take<shm::RunStart>().turn,
             .labels = std::string(shm::texts_after<shm::RunStart>(data))};
  if (!make_room(row.bytes() - kRunRowBytes)) return Finding::kOverQuota;
  key_of(key);
  RunTable(store_).begin(std::move(row));
  return std::nullopt;
}

void FrameHandler::end_run(const Operation& operation, int64_t at_ms) {
  auto [head, key, ending, data] = operation;
  std::string_view texts = shm::texts_after<shm::RunEnd>(data);
  const std::string_view reason = make_room(std::ssize(texts)) ? shm::take_text(texts) : "";
  RunTable(store_).end(space_, key, shm::take_text(ending), shm::body_of<shm::RunEnd>(data), reason, at_ms);
}

std::optional<Finding> FrameHandler::store_payload(const Operation& operation) {
  const auto& [head, key, name, data] = operation;
  const bool is_in_pieces = (head.flags & shm::operation_flag::kInPieces) != 0;
  std::optional<Finding> finding;
  if (!make_room(std::ssize(data)) || (is_in_pieces && (pieces_ == 0 || piece_bytes_ != head.number))) {
    finding = head.operation == Kind::kAdd && is_stored(key, name) ? Finding::kExists : Finding::kOverQuota;
  } else if (head.operation == Kind::kPut) {
    store_.put(space_, key_of(key), {name, data, is_in_pieces ? pieces_ : 0});
  } else if (!store_.add(space_, key_of(key), {name, data, is_in_pieces ? pieces_ : 0})) {
    finding = Finding::kExists;
  }
  if (is_in_pieces && !finding) pieces_ = 0;
  drop_pieces();
  return finding;
}

// The payload is the receipt, by which a charge that is sent again is known.
Finding FrameHandler::charge(const Operation& operation) {
  const auto& [head, key, name, account_key] = operation;
  if (head.number == 0) return Finding::kSum;
  if (!make_room(0)) return is_stored(key, name) ? Finding::kSum : Finding::kOverQuota;
  if (store_.add(space_, key_of(key), {name, account_key})) {
    const Id account = key_of(account_key);
    store_.set_sum(account, saturating_sum(store_.sum(account), head.number));
  }
  return Finding::kSum;
}

// Once one is refused, so are the rest, and the payload that they are for.
void FrameHandler::store_piece(const Operation& operation) {
  const auto& [head, key, name, data] = operation;
  if ((head.flags & shm::operation_flag::kFirstPiece) != 0) {
    drop_pieces();
    pieces_ = store_.new_id();
  }
  if (pieces_ == 0) return;
  const int64_t missing_bytes = head.number - piece_bytes_;
  // Small ones would give a payload more rows than a frame has time to list.
  const bool is_full = std::ssize(data) == std::min<int64_t>(missing_bytes, shm::kPieceBytes);
  if (data.empty() || !is_full || !make_room(missing_bytes)) return drop_pieces();
  store_.add(space_, pieces_, {std::to_string(piece_bytes_), data});
  piece_bytes_ += std::ssize(data);
}

void FrameHandler::drop_pieces() {
  if (pieces_ != 0) store_.discard(space_, pieces_);
  pieces_ = piece_bytes_ = 0;
}

// A writer without a client can't come back, and has a row only so that a crash leaves no pieces behind.
void FrameHandler::save() {
  const Blob findings{{reinterpret_cast<const char*>(outcomes_.data()), outcomes_.size() * sizeof(Outcome)}};
  store_.writing().run("REPLACE INTO writers VALUES (?, ?, ?, ?, ?, ?, ?)", writer_.id, space_,
                       writer_.client_id, next_, findings, pieces_, piece_bytes_);
}

void FrameHandler::end() {
  if (next_ == 0) return;
  drop_pieces();
  store_.writing().run("DELETE FROM writers WHERE id = ? AND space = ? AND client = ?", writer_.id, space_,
                       writer_.client_id);
}

void FrameHandler::end_stored(Store& store, const std::function<bool(uint64_t client_id)>& has_left) {
  std::vector<Writer> gone;
  for (Rows rows = store.reading().query(
           "SELECT name, client, writers.id FROM writers JOIN spaces ON spaces.id = space");
       rows.next();) {
    const auto client_id = static_cast<uint64_t>(rows.integer(1));
    if (has_left(client_id))
      gone.push_back({std::string(rows.bytes(0)), 0, client_id, static_cast<uint64_t>(rows.integer(2))});
  }
  for (const Writer& writer : gone) FrameHandler(store, writer).end();
}

// Rows that have outlived their keys give way, or a client that forgets every key would still fill its quota.
bool FrameHandler::make_room(int64_t bytes) {
  while (store_.bytes_of(space_) + kRowsBytes + bytes > writer_.quota_bytes) {
    if (kRowsBytes + bytes > writer_.quota_bytes || !RunTable(store_).evict(space_)) return false;
  }
  return true;
}

bool FrameHandler::is_frame_full() const {
  return store_.work() - work_before_ + std::ssize(reply_) >= kShareBytes;
}

bool FrameHandler::is_stored(std::string_view key, std::string_view name) {
  return store_.find(store_.find_key(space_, key), name) != 0;
}

Id FrameHandler::key_of(std::string_view text) {
  const Id key = store_.find_key(space_, text);
  return key != 0 ? key : store_.make_key(space_, text);
}

void FrameHandler::answer(Finding finding, const Store::Payload& payload, int64_t number) {
  const shm::AnswerHead head{static_cast<uint16_t>(done_), finding, static_cast<uint8_t>(payload.name.size()),
                             static_cast<uint32_t>(payload.data.size()), number};
  reply_.append(shm::as_body(head)).append(payload.name).append(payload.data);
}

}  // namespace agentgpu::store
