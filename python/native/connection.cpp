// Single inputs, polling, and the connection's end.
#include "python/native/connection.hpp"

#include <array>
#include <chrono>
#include <optional>
#include <span>
#include <thread>
#include <utility>

namespace agentgpu::python {
namespace {

constexpr size_t kFewPolled = 64;
constexpr size_t kPolledMax = 4096;  // So that a poll ends, and its decisions stay in the cache.
constexpr std::chrono::microseconds kMoment{100};
const Range kCapacity{"a worker's capacity", 0, 65535};

class Values {
 public:
  Values(Link& link, nb::handle mapping, const ValueKind& kind) {
    for_each_item(mapping, [&](nb::handle name, nb::handle value) {
      if (count_ == kind.count_max) refuse(kind.too_many);
      values_[count_++] = {link.number_of(name, kind.what), to_integer(value, Range::wide(kind.what, name))};
    });
  }

  [[nodiscard]] std::span<const Value> span() const { return {values_.data(), count_}; }

 private:
  std::array<Value, kVars.count_max> values_;
  uint32_t count_ = 0;
};

uint32_t to_narrow(nb::handle value, const Range& range) {
  return static_cast<uint32_t>(to_integer(value, range));
}

uint32_t first_open_index(const Record& record) {
  std::optional<uint32_t> first;
  record.for_each_open_index([&](uint32_t index) { first = first.value_or(index); });
  return first.value_or(0);
}

}  // namespace

Connection::~Connection() {
  const nb::error_scope pending;
  try {
    disconnect();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("agentgpu.Client");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    PyErr_WriteUnraisable(nullptr);
  }
}

// The parent still sends what waits, and hears the answers.
void Connection::forget_parent() {
  if (forks_ == fork_count()) return;
  outbox_ = {};
  keys_ = {};
  forks_ = fork_count();
}

agentgpu_client* Connection::enter() {
  forget_parent();
  return link_->enter();
}

void Connection::send(const Input& input, nb::handle key) {
  outbox_.send(enter(), input, key);
  keys_.note_input(input, key);
}

void Connection::send(Parcel& parcel) {
  const Parcel& sent = outbox_.send(enter(), parcel);
  keys_.note_inputs(sent.inputs, sent.keys);
}

void Connection::open(Arg key, Arg program, Arg vars, bool keep, Arg tag, bool child, bool tell_close) {
  const Key known = to_key(key);
  const Name name = link_->number_of(program, "program");
  const Values values(*link_, vars, kVars);
  Input input = agentgpu::open(utf8_of(known.text, "a key"), name, values.span());
  input.flags =
      (keep ? AGENTGPU_KEEP : 0) | (child ? AGENTGPU_CHILD : 0) | (tell_close ? AGENTGPU_TELL_CLOSE : 0);
  input.tag = to_narrow(tag, kTag);
  send(input, known.text);
}

void Connection::event(Arg key, Arg event, Arg fields, Arg run, Arg call, Arg index, Arg tag, Arg seq) {
  const Key known = to_key(key);
  const Name name = link_->number_of(event, "event");
  const Values values(*link_, fields, kFields);
  Input input = agentgpu::event(known.session, name, values.span());
  input.run = to_integer(run, kRun);
  input.call = to_narrow(call, kCall);
  input.index = to_narrow(index, kIndex);
  input.tag = to_narrow(tag, kTag);
  if (!seq.is_none()) {
    input.seq = to_integer(seq, Range::wide("a seq"));
    input.flags = AGENTGPU_HAS_SEQ;
  }
  send(input, known.text);
}

void Connection::answer(const Single& decision, Arg event, Arg fields, Arg index, Arg tag) {
  const Name name = link_->number_of(event, "event");
  const Values values(*link_, fields, kFields);
  const uint32_t copy = index.is_none() ? first_open_index(decision) : to_narrow(index, kIndex);
  Input input = agentgpu::answer(decision.raw, name, values.span(), copy);
  if (!tag.is_none()) input.tag = to_narrow(tag, kTag);
  send(input, decision.key);
}

void Connection::send_plain(uint8_t kind, Arg key, uint64_t run, Arg tag, uint8_t flags) {
  const Key known = to_key(key);
  Input input = detail::input(kind, known.session);
  input.flags = flags;
  input.run = run;
  input.tag = to_narrow(tag, kTag);
  send(input, known.text);
}

void Connection::send_about_call(uint8_t kind, Arg key, Arg run, Arg call, Arg tag) {
  const Key known = to_key(key);
  Input input = detail::input(kind, known.session);
  input.run = to_integer(run, kRun);
  input.call = to_narrow(call, kCall);
  input.tag = to_narrow(tag, kTag);
  send(input, known.text);
}

void Connection::serve(Arg queue, Arg capacity, Arg tag) {
  Input input = agentgpu::serve(link_->number_of(queue, "queue"), to_narrow(capacity, kCapacity));
  input.tag = to_narrow(tag, kTag);
  send(input, nb::str(""));
}

// What stops a flush also stops a poll, but only after the decisions that came before it.
std::vector<Record> Connection::read(size_t most) {
  agentgpu_client* const client = enter();
  std::vector<Record> records;
  std::array<Decision, 64> buffer;
  while (records.size() < most) {
    outbox_.flush(client);
    const int count = agentgpu_poll(client, buffer.data(), buffer.size());
    if (records.empty()) detail::checked(count);
    if (count <= 0) break;
    if (records.empty()) records.reserve(std::cmp_less(count, buffer.size()) ? count : most);
    const auto decisions = std::span(buffer).first(count);
    keys_.prefetch(decisions);
    for (const Decision& decision : decisions) {
      records.emplace_back(decision, keys_.note_decision(decision), *link_);
    }
  }
  return records;
}

Batch Connection::poll() {
  Batch batch{link_, {}, {}};
  std::vector<Record> records = read(kPolledMax);
  if (records.empty()) return batch;
  if (records.size() < records.capacity() / 4) records.shrink_to_fit();  // The caller may keep many.
  batch.polled = std::make_shared<const std::vector<Record>>(std::move(records));
  batch.records.reserve(batch.polled->size());
  for (const Record& record : *batch.polled) batch.records.push_back(&record);
  return batch;
}

nb::list Connection::list_of(size_t most) {
  nb::list decisions;
  for (Record& record : read(most)) decisions.append(Single(std::move(record), link_));
  return decisions;
}

nb::list Connection::poll_list() { return list_of(kPolledMax); }
nb::list Connection::poll_few() { return list_of(kFewPolled); }

bool Connection::arm() {
  agentgpu_client* const client = enter();
  if (outbox_.flush(client) != 0) return false;
  if (outbox_.size() == 0 || keys_.unanswered() > outbox_.size()) {
    return detail::checked(agentgpu_arm(client)) == 0;
  }
  // A ring stays full for a moment after its last decision, and nothing would wake us for the room.
  const nb::gil_scoped_release released;
  std::this_thread::sleep_for(kMoment);
  return false;
}

size_t Connection::unanswered() {
  forget_parent();
  return keys_.unanswered();
}

size_t Connection::backlog() {
  forget_parent();
  return outbox_.size();
}

void Connection::disconnect() {
  forget_parent();
  std::optional<Client> client = link_->take();
  if (!client) return;
  keys_ = {};
  std::exchange(outbox_, {}).drain(*client);
  const nb::gil_scoped_release released;
  client.reset();
}

}  // namespace agentgpu::python
