// Reads the results of tau2-bench.
#include "ctl/trace/formats.hpp"
#include "ctl/trace/scalars.hpp"

namespace agentgpu::ctl::trace {

bool read_tau2_simulation(Value record, Collection& collection) {
  const Value messages = record["messages"];
  if (messages.kind() != Kind::kArray || !record.any({"start_time", "termination_reason"})) return false;
  const auto start_ns = nanoseconds_of(record["start_time"], Unit::kByMagnitude);
  if (!start_ns || record["id"].text().empty())
    throw BadRecord("the simulation that ends here needs 'id' and 'start_time'");
  const uint32_t session = collection.sessions().number(record["id"].text());
  collection.note_start(session, *start_ns);

  uint64_t place = 0;
  for (const Value message : messages) {
    ++place;
    const Value role = message["role"];
    const Value usage = message["usage"];
    if (role.is({"user"})) collection.notes().count(Note::kSimulatedUser);
    if (!role.is({"assistant"})) continue;
    if (!usage) {
      collection.notes().count(Note::kScripted);
      continue;
    }
    CallRecord call{.session = session,
                    .id = place,
                    .end_ns = nanoseconds_of(message["timestamp"], Unit::kByMagnitude),
                    .input_tokens = count_of(usage["prompt_tokens"]),
                    .output_tokens = count_of(usage["completion_tokens"])};
    call.output.read(message);
    collection.add_call(call);
  }
  return true;
}

}  // namespace agentgpu::ctl::trace
