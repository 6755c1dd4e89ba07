// Where each exporter puts a span's ids, times and status. conventions.cpp says what its attributes mean.
#include "ctl/trace/conventions.hpp"
#include "ctl/trace/formats.hpp"
#include "ctl/trace/limits.hpp"
#include "ctl/trace/parser.hpp"
#include "ctl/trace/scalars.hpp"

namespace agentgpu::ctl::trace {
namespace {

// A span's members, found in one pass.
struct Span {
  explicit Span(Value record) {
    for (const Value member : record) {
      if (member) take(member);
    }
  }

  void take(Value member) {
    switch (member.key()) {
      case key_of("context"):
      case key_of("span_context"):
        trace_id = trace_id.otherwise(member["trace_id"]);
        id = member["span_id"].otherwise(id);
        break;
      case key_of("trace_id"):
      case key_of("context.trace_id"): trace_id = member; break;
      case key_of("span_id"):
      case key_of("context.span_id"): id = member; break;
      case key_of("id"): id = id.otherwise(member); break;
      case key_of("parent_span_id"):
      case key_of("parent_id"): parent = member; break;
      case key_of("parent"):
      case key_of("parent_span_context"): parent = member["span_id"].otherwise(parent); break;
      case key_of("references"):
        for (const Value reference : member) {
          if (reference["ref_type"].is({"child_of"})) parent = reference["span_id"];
        }
        break;
      case key_of("operation_name"): is_jaeger = true; [[fallthrough]];
      case key_of("name"): name = member; break;
      case key_of("start_time_unix_nano"): unit = Unit::kNanosecond; [[fallthrough]];
      case key_of("start_time"): start = member; break;
      case key_of("timestamp"): start = start.otherwise(member); break;
      case key_of("end_time_unix_nano"): unit = Unit::kNanosecond; [[fallthrough]];
      case key_of("end_time"): end = member; break;
      case key_of("duration"): duration = member; break;
      case key_of("attributes"): attributes = member; break;
      case key_of("tags"): attributes = attributes.otherwise(member); break;
      case key_of("events"):
      case key_of("logs"): events = member; break;
      case key_of("status"): status = member.any({"code", "status_code"}).otherwise(member); break;
      case key_of("status_code"): status = member; break;
      case key_of("span_kind"): kind = member; break;
      case key_of("observed_timestamp"):
      case key_of("severity_number"): is_log = true; break;
      default: has_columns |= member.name().starts_with(kColumn);
    }
  }

  // A table, such as Phoenix's, has a column for each attribute.
  static constexpr std::string_view kColumn = "attributes.";

  Value trace_id, id, parent, name, start, end, duration, attributes, events, status, kind;
  Unit unit = Unit::kByMagnitude;
  bool is_jaeger = false;
  bool is_log = false;
  bool has_columns = false;
};

struct Interval {
  std::optional<int64_t> start_ns;
  std::optional<int64_t> end_ns;
};

Interval interval_of(const Span& span) {
  const bool has_length = span.duration && !span.end;
  const Unit unit = has_length && span.is_jaeger ? Unit::kMicrosecond : span.unit;
  Interval interval{nanoseconds_of(span.start, unit), nanoseconds_of(span.end, unit)};
  if (has_length && interval.start_ns) {
    const auto length_unit = unit == Unit::kByMagnitude ? unit_of_date(span.start) : unit;
    if (!length_unit)
      throw BadRecord("the span that ends here has a duration in no known unit; give its end_time");
    const int64_t length_ns = *nanoseconds_of(span.duration, *length_unit);
    if (length_ns <= kSecondsMax * 1'000'000'000 - *interval.start_ns)
      interval.end_ns = *interval.start_ns + length_ns;
  }
  // Protobuf writes a start that was never set as 0, and no span lasts for decades.
  if (interval.start_ns == 0 && interval.end_ns > 1'000'000'000'000'000'000) interval.start_ns.reset();
  return interval;
}

Attributes attributes_of(Value record, const Span& span) {
  Attributes attributes;
  attributes.read(span.attributes);
  for (const Value member : span.has_columns ? record : Value()) {
    if (member.name().starts_with(Span::kColumn))
      attributes.read(member.name().substr(Span::kColumn.size()), member);
  }
  attributes.assume_kind(span.kind);
  for (const Value event : span.events)
    attributes.read_event(event["name"], event.any({"attributes", "fields"}));
  if (span.status.is({"2", "error", "status_code_error", "StatusCode.ERROR"})) attributes.fail();
  return attributes;
}

}  // namespace

bool read_span(const Record& record, Collection& collection) {
  Span span(record.value);
  if (span.is_log) return false;
  const Value trace_id = span.trace_id ? span.trace_id : record.envelope["trace_id"];
  const bool is_timed = span.start || span.end;
  if (!(trace_id && span.id && (is_timed || span.name)) && !(is_timed && span.attributes)) return false;

  std::optional<Embedded> embedded;  // As a database keeps them.
  if (span.attributes.kind() == Kind::kString)
    span.attributes = embedded.emplace(span.attributes.text()).value();
  const Attributes attributes = attributes_of(record.value, span);
  SpanRecord found{.role = attributes.role(span.name.text()),
                   .trace_id = trace_id,
                   .conversation = attributes.conversation()};
  if (!trace_id.text().empty() || !found.conversation.empty()) {
    const auto [start_ns, end_ns] = interval_of(span);
    found.call = {
        .id = span_id_of(span.id), .parent = span_id_of(span.parent), .start_ns = start_ns, .end_ns = end_ns};
  }
  if (found.role == Role::kModelCall) {
    const Tokens tokens = attributes.tokens();
    found.call.response_id = attributes.response_id().text();
    found.call.input_tokens = tokens.input;
    found.call.output_tokens = tokens.output;
    found.call.output = attributes.output();
  }
  collection.add_span(found);
  return true;
}

bool read_log_record(Value record, Collection& collection) {
  if (!record.any({"time_unix_nano", "observed_time_unix_nano", "observed_timestamp", "event_name",
                   "severity_number"}))
    return false;
  Attributes attributes;
  const Value trace_id = record["trace_id"];
  if (!trace_id.text().empty() &&
      attributes.read_event(record["event_name"], record["attributes"], record["body"])) {
    const Tokens tokens = attributes.tokens();
    collection.add_log(collection.sessions().number(trace_id), span_id_of(record["span_id"]),
                       attributes.output(), tokens.input, tokens.output);
  } else {
    collection.notes().count(Note::kOtherLog);
  }
  return true;
}

}  // namespace agentgpu::ctl::trace
