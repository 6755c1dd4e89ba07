#include "ctl/runs/daemon_link.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <chrono>

namespace agentgpu::ctl::runs {
namespace {

constexpr std::chrono::seconds kDecisionTimeout{30};
constexpr size_t kBatchMax = 256;

std::atomic<int64_t> date_offset_ns = 0;  // A command talks to one daemon.

SessionView view_of(const Decision& decision, const Client& client) {
  const agentgpu_inspection& seen = *decision.inspection;
  SessionView view{.run = decision.run,
                   .program = client.text(seen.program),
                   .state = std::string(client.text(decision.state)),
                   .is_final = (decision.flags & AGENTGPU_FINAL) != 0,
                   .is_owned = seen.owned != 0,
                   .is_idle = seen.idle != 0,
                   .age_ms = seen.age_ms,
                   .timeout_in_ms = seen.timeout_in_ms};
  for (const Value& var : std::span(seen.vars, seen.var_count))
    view.vars.emplace_back(client.text(var.name), var.value);
  return view;
}

// One damaged record must not hide the others of a listing.
std::optional<Record> object_in(std::string_view data) {
  try {
    Record record = parse_record(data);
    return record.is_object() ? std::optional(std::move(record)) : std::nullopt;
  } catch (const Record::exception&) {
    return std::nullopt;
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

}  // namespace

int64_t SessionView::var(std::string_view name) const {
  const auto found = std::ranges::find(vars, name, &std::pair<std::string_view, int64_t>::first);
  return found == vars.end() ? 0 : found->second;
}

std::vector<std::optional<SessionView>> DaemonLink::inspect_all(std::span<const std::string> keys) {
  std::vector<std::optional<SessionView>> views(keys.size());
  for (size_t sent = 0, heard = 0; heard < keys.size(); ++heard) {
    for (; sent < std::min(keys.size(), heard + kBatchMax); ++sent) {
      Input input = agentgpu::inspect(session_of(keys[sent]));
      input.tag = static_cast<uint32_t>(sent);
      if (client_.submit({&input, 1}) == 0) break;
    }
    const Decision decision = next_decision();
    if (decision.inspection != nullptr) views.at(decision.tag) = view_of(decision, client_);
  }
  return views;
}

bool DaemonLink::tell(const std::string& key, const std::string& event_name, Field field, uint64_t run) {
  const Session session = session_of(key);
  const Name name = agentgpu_find_name(client_.get(), event_name.c_str());
  if (name == 0) return false;
  std::vector<Value> fields;
  if (field.value != 0) fields.push_back({client_.name(field.name), field.value});
  Input input = event(session, name, fields);
  input.run = run;
  client_.submit(input);
  return next_decision().status == AGENTGPU_APPLIED;
}

void DaemonLink::read_each(std::span<const Place> places, const std::function<void(size_t, Record)>& visit) {
  read_each_text(places, [&](size_t at, std::string_view data) {
    if (auto record = object_in(data)) visit(at, std::move(*record));
  });
}

void DaemonLink::read_each_text(std::span<const Place> places,
                                const std::function<void(size_t, std::string_view)>& visit) {
  for (size_t first = 0; first < places.size(); first += kBatchMax) {
    std::vector<StoreRequest> requests;
    for (const Place& place : places.subspan(first, std::min(kBatchMax, places.size() - first)))
      requests.push_back(store_request(AGENTGPU_GET, place.key, place.name));
    for (const Answer& answer : store_.carry_out(requests)) visit(first + answer.request, data_of(answer));
  }
}

std::optional<Record> DaemonLink::read(const std::string& key, const std::string& name) {
  std::optional<Record> found;
  const Place place{key, name};
  read_each({&place, 1}, [&](size_t, Record record) { found.emplace(std::move(record)); });
  return found;
}

Payloads DaemonLink::read_all(const std::string& key) {
  Payloads payloads;
  const StoreRequest request = store_request(AGENTGPU_GET_ALL, key);
  for (const Answer& answer : store_.carry_out({&request, 1}))
    payloads.emplace(name_of(answer), data_of(answer));
  return payloads;
}

bool DaemonLink::add(const std::string& key, const std::string& name, const Record& record) {
  const std::string data = record.dump();
  const StoreRequest request = store_request(AGENTGPU_ADD, key, name, data);
  const std::span answers = store_.carry_out({&request, 1});
  if (!answers.empty() && answers.front().kind == AGENTGPU_OVER_QUOTA) {
    throw Error(AGENTGPU_ERROR_FULL,
                "it can't be stored: the namespace is at its quota. Forget runs, or raise the "
                "daemon's --quota-store-mb");
  }
  return answers.empty();
}

void DaemonLink::forget(const std::string& key, int64_t rows_ms) {
  const StoreRequest request = store_request(AGENTGPU_FORGET, key, {}, {}, rows_ms);
  store_.carry_out({&request, 1});
}

Decision DaemonLink::next_decision() {
  if (const std::optional<Decision> decision = client_.wait(kDecisionTimeout)) return *decision;
  throw Error(
      AGENTGPU_ERROR_NO_DAEMON,
      fmt::format("the daemon gave no answer in {} s; see `agentgpuctl status`", kDecisionTimeout.count()));
}

int64_t date_ms() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(now).count() + date_offset_ns / 1'000'000;
}

void adopt_date(const Store& store) {
  if (int64_t offset_ns = 0; agentgpu_store_cluster(store.get(), &offset_ns) != 0) date_offset_ns = offset_ns;
}

}  // namespace agentgpu::ctl::runs
