#include "program/names.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <utility>

#include "shm/atomics.hpp"

namespace agentgpu::program {

void check_room(size_t needed, size_t limit, std::string_view what) {
  if (needed > limit) {
    throw LibraryFull(
        fmt::format("loading this program would pass the daemon's limit of {} {}", limit, what));
  }
}

void Names::add_space(shm::Catalog& catalog) {
  spaces_.push_back({&catalog});
  catalog.name_count = 1;
  tables_.names.resize(spaces_.size() * limits::kNames);
}

void Names::drop_last_space() {
  spaces_.pop_back();
  tables_.names.resize(spaces_.size() * limits::kNames);
}

std::optional<shm::Name> Names::find(device::Space space, const std::string& text) const {
  const auto& numbers = spaces_.at(space).numbers;
  const auto found = numbers.find(text);
  return found != numbers.end() ? std::optional(found->second) : std::nullopt;
}

shm::Name Names::intern(device::Space space, const std::string& text) {
  Namespace& own = spaces_.at(space);
  std::optional<shm::Name> name = find(space, text);
  if (!name) {
    check_room(own.numbers.size() + 1, limits::kNames, "names");
    if (own.free.empty()) {
      own.free.push_back(static_cast<shm::Name>(own.records.size()));
      own.records.push_back({space, own.free.back()});
    }
    name = own.added.emplace_back(own.free.back());
    own.free.pop_back();
    own.numbers.emplace(text, *name);
    change(space, *name).text = text;
  }
  own.is_interned.set(*name);
  return *name;
}

device::Queue Names::intern_queue(device::Space space, const std::string& text) {
  const shm::Name name = intern(space, text);
  if (name != 0 && of(space)[name].queue == 0) {
    const size_t free = std::ranges::find(queues_, 0, &Place::name) - queues_.begin();
    check_room(free + 1, limits::kQueues, "queues");
    set_queue(change(space, name), static_cast<device::Queue>(free + 1));
  }
  const device::Queue queue = of(space)[name].queue;
  if (queue != 0) queues_[queue - 1].is_interned = true;
  return queue;
}

void Names::set_unloaded(device::Space space, shm::Name name, uint32_t number) {
  change(space, name).unloaded = number;
}

// A record takes its number, text and queue from any earlier one, since a salvage may lack those in between.
bool Names::restore(const NameRecord& record) {
  if (record.number == 0 || record.number >= limits::kNames || record.text.size() > limits::kNameBytes ||
      record.text.find('\0') != std::string::npos || record.queue > limits::kQueues)
    return false;
  Namespace& own = spaces_.at(record.space);
  while (own.records.size() <= record.number)
    own.records.push_back({record.space, static_cast<shm::Name>(own.records.size())});
  erase(own.records[record.number]);
  if (record.text.empty()) return true;
  if (const auto earlier = find(record.space, record.text)) erase(own.records[*earlier]);
  if (const NameRecord* earlier = queue(record.queue))
    set_queue(spaces_[earlier->space].records[earlier->number], 0);
  NameRecord& restored = own.records[record.number];
  restored.text = record.text;
  restored.unloaded = record.unloaded;
  own.numbers.emplace(record.text, record.number);
  set_queue(restored, record.queue);
  return true;
}

void Names::end_restoring() {
  for (Namespace& space : spaces_) {
    space.free.clear();
    for (size_t name = space.records.size(); name-- > 1;) {
      if (space.records[name].text.empty()) space.free.push_back(static_cast<shm::Name>(name));
    }
  }
}

// A client that was given a name which is freed can't return, so names stay for as long as there is much
// room.
std::vector<NameRecord> Names::free_unused() {
  std::vector<NameRecord> changed;
  for (Namespace& space : spaces_) {
    const bool is_crowded = space.numbers.size() > limits::kNames / 2;
    space.catalog->published_count = 0;
    for (NameRecord& record : std::span(space.records).subspan(1)) {
      if (is_crowded && !record.text.empty() && !space.is_interned[record.number]) {
        erase(record);
        changed.push_back(record);
      } else if (record.queue != 0 && !queues_[record.queue - 1].is_interned) {
        set_queue(record, 0);
        changed.push_back(record);
      }
      if (!record.text.empty()) publish(space, record.number);
    }
  }
  end_restoring();
  return changed;
}

void Names::erase(NameRecord& record) {
  if (record.text.empty()) return;
  set_queue(record, 0);
  spaces_[record.space].numbers.erase(record.text);
  record = {record.space, record.number};
}

NameRecord& Names::change(device::Space space, shm::Name name) {
  NameRecord& record = spaces_[space].records[name];
  undo_.push_back(record);
  return record;
}

void Names::set_queue(NameRecord& record, device::Queue queue) {
  if (record.queue != 0) queues_[record.queue - 1] = {};
  if (queue > queues_.size()) queues_.resize(queue);
  if (queue != 0) queues_[queue - 1] = {record.space, record.number, false};
  while (!queues_.empty() && queues_.back().name == 0) queues_.pop_back();
  tables_.queue_count = static_cast<uint32_t>(queues_.size());
  tables_.names[device::name_index(record.space, record.number)].queue = record.queue = queue;
}

std::vector<NameRecord> Names::draft() const {
  std::vector<NameRecord> records;
  records.reserve(undo_.size());
  for (const NameRecord& before : undo_) records.push_back(of(before.space)[before.number]);
  return records;
}

void Names::discard_draft() {
  for (; !undo_.empty(); undo_.pop_back()) {
    const NameRecord& before = undo_.back();
    NameRecord& record = spaces_[before.space].records[before.number];
    set_queue(record, before.queue);
    record.unloaded = before.unloaded;
  }
  for (Namespace& space : spaces_) {
    for (; !space.added.empty(); space.added.pop_back()) {
      erase(space.records[space.added.back()]);
      space.free.push_back(space.added.back());
    }
  }
}

void Names::publish_draft() {
  undo_.clear();
  for (Namespace& space : spaces_) {
    for (const shm::Name name : std::exchange(space.added, {})) publish(space, name);
  }
}

void Names::publish(Namespace& space, shm::Name name) {
  shm::Catalog& catalog = *space.catalog;
  std::ranges::copy(space.records[name].text, catalog.names[name].begin());
  catalog.published[catalog.published_count] = name;
  // These pair with the acquires in `Channel::name_text` and `Channel::find_name`.
  shm::store(catalog.name_count, std::max<uint32_t>(catalog.name_count, name + 1), std::memory_order_release);
  shm::store(catalog.published_count, catalog.published_count + 1, std::memory_order_release);
}

const NameRecord* Names::queue(device::Queue number) const {
  if (number == 0 || number > queues_.size() || queues_[number - 1].name == 0) return nullptr;
  return &of(queues_[number - 1].space)[queues_[number - 1].name];
}

size_t Names::queue_count(device::Space space) const {
  return std::ranges::count_if(queues_,
                               [space](Place place) { return place.name != 0 && place.space == space; });
}

}  // namespace agentgpu::program
