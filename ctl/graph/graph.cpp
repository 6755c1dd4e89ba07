#include "ctl/graph/graph.hpp"

#include <fmt/core.h>

#include "client/admin.hpp"
#include "ctl/graph/diagram.hpp"
#include "ctl/graph/formats.hpp"
#include "ctl/output/json.hpp"
#include "ctl/programs/source.hpp"
#include "program/compile.hpp"

namespace agentgpu::ctl {

int run_graph(const Options& options, const GraphOptions& graph) {
  if (!graph.loaded && graph.file.empty()) throw UsageError("FILE or --loaded is required");
  const std::string text = graph.loaded ? client::source_of(options.socket, *graph.loaded, graph.version)
                                        : read_program(graph.file);
  const std::string name =
      program::compile(text, graph.loaded.value_or(graph.file)).name;  // Only a sound program is drawn.
  const graph::Diagram diagram = graph::diagram_of(program::source::read(text));
  const std::string drawing = graph.format == "dot" ? graph::as_dot(diagram) : graph::as_mermaid(diagram);
  if (options.json) {
    Json::object().set("program", name).set("format", graph.format).set("graph", drawing).print();
  } else {
    fmt::print("{}", drawing);
  }
  return kDone;
}

}  // namespace agentgpu::ctl
