#include "python/native/decision.hpp"

#include <algorithm>
#include <utility>

namespace agentgpu::python {
namespace {

// Python's `Inspection`.
struct Inspection {
  std::shared_ptr<const Inspected> inspected;
  std::shared_ptr<const Link> link;

  const agentgpu_inspection* operator->() const { return &inspected->raw; }
};

nb::object integer_if(bool is_there, int64_t value) {
  return is_there ? nb::object(nb::int_(value)) : nb::none();
}

nb::object status_of(const Single& self) {
  // Never released, since the interpreter may be gone by then.
  static const auto kTexts = [] {
    std::array<PyObject*, AGENTGPU_REFUSED + 1> texts{};
    for (int status = 0; status <= AGENTGPU_REFUSED; ++status) {
      texts[status] = PyUnicode_InternFromString(agentgpu_status_text(status));
    }
    return texts;
  }();
  return nb::borrow(kTexts.at(self.raw.status));
}

nb::object reason_of(const Single& self) {
  if (self.raw.reason == AGENTGPU_REASON_NONE) return nb::none();
  nb::str reason(agentgpu_reason_text(self.raw.reason));
  if (self.raw.subject == 0) return reason;
  return nb::str("{} '{}'").format(reason, self.link->text_of(self.raw.subject));
}

nb::dict values_of(const Single& self) {
  nb::dict values;
  for (uint32_t i = 0; i < self.raw.value_count; ++i) {
    values[self.link->text_of(self.raw.value_names[i])] = self.raw.values[i];
  }
  return values;
}

nb::list open_indexes_of(const Single& self) {
  nb::list indexes;
  self.for_each_open_index([&](uint32_t index) { indexes.append(index); });
  return indexes;
}

nb::object inspection_of(const Single& self) {
  return self.inspected ? nb::cast(Inspection{self.inspected, self.link}) : nb::none();
}

nb::dict vars_of(const Inspection& self) {
  nb::dict vars;
  for (const auto [name, value] : self.inspected->vars) vars[self.link->text_of(name)] = value;
  return vars;
}

// Shows the attributes that are set.
nb::str repr_of(nb::handle self, std::initializer_list<const char*> attributes) {
  nb::list parts;
  for (const char* name : attributes) {
    const nb::object value = self.attr(name);
    if (nb::bool_(value)) parts.append(nb::str("{}={!r}").format(name, value));
  }
  return nb::str("{}({})").format(self.type().attr("__name__"), nb::str(", ").attr("join")(parts));
}

template <unsigned kFlag>
bool has(const Single& self) {
  return self.has(kFlag);
}

template <auto kMember>
auto member(const Single& self) {
  return self.raw.*kMember;
}

template <Name Decision::*kMember>
nb::object name(const Single& self) {
  return self.link->text_of(self.raw.*kMember);
}

nb::object key_of(const Single& self) { return self.key; }

// Python calls it directly, where a property goes through nanobind's dispatch. `kRead` must not throw.
template <auto kRead>
PyGetSetDef getter(const char* attribute) {
  const auto get = [](PyObject* self, void* /*closure*/) -> PyObject* {
    if (nb::inst_ready(self)) return nb::cast(kRead(*nb::inst_ptr<Single>(self))).release().ptr();
    PyErr_SetString(PyExc_TypeError, "only a client makes decisions");
    return nullptr;
  };
  return {attribute, get, nullptr, nullptr, nullptr};
}

void bind_inspection(nb::module_& module) {
  using Self = const Inspection&;
  nb::class_<Inspection>(module, "Inspection", nb::is_final())
      .def_prop_ro("program", [](Self self) { return self.link->text_of(self->program); })
      .def_prop_ro("version", [](Self self) { return self->version; })
      .def_prop_ro("vars", vars_of)
      .def_prop_ro("owned", [](Self self) { return self->owned != 0; })
      .def_prop_ro("idle", [](Self self) { return self->idle != 0; })
      .def_prop_ro("kept", [](Self self) { return self->kept != 0; })
      .def_prop_ro("queue", [](Self self) { return self.link->text_of(self->queue); })
      .def_prop_ro("seq", [](Self self) { return integer_if(self->has_seq != 0, self->seq); })
      .def_prop_ro("age_ms", [](Self self) { return self->age_ms; })
      .def_prop_ro("timeout_in_ms",
                   [](Self self) { return integer_if(self->timeout_in_ms >= 0, self->timeout_in_ms); })
      .def_prop_ro("deadline_in_ms",
                   [](Self self) { return integer_if(self->deadline_in_ms >= 0, self->deadline_in_ms); })
      .def("__repr__", [](nb::handle self) {
        return repr_of(self, {"program", "version", "vars", "owned", "kept", "queue", "seq", "age_ms",
                              "timeout_in_ms", "deadline_in_ms"});
      });
}

bool names_subject(uint8_t reason) {
  return (reason >= AGENTGPU_REASON_UNKNOWN_PROGRAM && reason <= AGENTGPU_REASON_UNKNOWN_VAR) ||
         reason == AGENTGPU_REASON_UNKNOWN_QUEUE;
}

std::shared_ptr<const Inspected> copy_of(const agentgpu_inspection& inspection, Link& link) {
  Inspected copy{inspection, {inspection.vars, inspection.vars + inspection.var_count}};
  for (const Value& var : copy.vars) link.learn(var.name);
  link.learn(inspection.program);
  link.learn(inspection.queue);
  return std::make_shared<const Inspected>(std::move(copy));
}

}  // namespace

Record::Record(const Decision& decision, nb::object key_text, Link& link)
    : raw(decision), key(std::move(key_text)) {
  if (!has(AGENTGPU_CALL)) raw.call = 0;
  if (!names_subject(raw.reason)) raw.subject = 0;
  for (const Name name : {raw.state, raw.effect, raw.subject, raw.program}) link.learn(name);
  for (uint32_t i = 0; i < raw.value_count; ++i) link.learn(raw.value_names[i]);
  if (decision.inspection != nullptr) inspected = copy_of(*decision.inspection, link);
}

uint32_t Record::open_count() const {
  uint32_t count = 0;
  for_each_open_index([&](uint32_t) { ++count; });
  return count;
}

void bind_decision(nb::module_& module) {
  bind_inspection(module);
  // An agent reads these some thirty times in a step.
  static std::array getters{
      getter<key_of>("key"),
      getter<member<&Decision::run>>("run"),
      getter<member<&Decision::tag>>("tag"),
      getter<status_of>("status"),
      getter<name<&Decision::state>>("state"),
      getter<has<AGENTGPU_FINAL>>("final"),
      getter<member<&Decision::call>>("call"),
      getter<has<AGENTGPU_ELSEWHERE>>("elsewhere"),
      getter<has<AGENTGPU_REDELIVERED>>("redelivered"),
      getter<has<AGENTGPU_OVERFLOW>>("overflow"),
      PyGetSetDef{},
  };
  static std::array slots{PyType_Slot{Py_tp_getset, getters.data()}, PyType_Slot{}};
  nb::class_<Single>(module, "Decision", nb::is_final(), nb::pooled(), nb::type_slots(slots.data()))
      .def_prop_ro("reason", reason_of)
      .def_prop_ro("notice", has<AGENTGPU_NOTICE>)
      .def_prop_ro("effect", name<&Decision::effect>)
      .def_prop_ro("count", member<&Decision::count>)
      .def_prop_ro("values", values_of)
      .def_prop_ro("open_indexes", open_indexes_of)
      .def_prop_ro("inspection", inspection_of)
      .def_prop_ro("work", has<AGENTGPU_WORK>)
      .def_prop_ro("index", member<&Decision::index>)
      .def_prop_ro("program", name<&Decision::program>)
      .def_prop_ro("version", member<&Decision::version>)
      .def("__repr__", [](nb::handle self) {
        return repr_of(self, {"key", "run", "tag", "status", "state", "reason", "final", "notice", "call",
                              "effect", "count", "values", "elsewhere", "redelivered", "work", "index"});
      });
}

}  // namespace agentgpu::python
