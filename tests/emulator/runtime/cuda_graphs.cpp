// The runtime's functions for graphs, as far as the mechanism study uses them.
#include <algorithm>
#include <iterator>

#include "tests/emulator/runtime/calls.hpp"

using namespace agentgpu::emulator;

namespace {

Graph& graph_of(auto* handle) { return *reinterpret_cast<Graph*>(handle); }

cudaError_t add_choice(cudaGraphNode_t* node, cudaGraph_t graph, cudaGraphNodeParams& given) {
  return call([&](Context&) {
    cudaConditionalNodeParams& wanted = given.conditional;
    if (given.type != cudaGraphNodeTypeConditional || wanted.type != cudaGraphCondTypeIf || wanted.size != 2)
      throw Fault("only if-else nodes are emulated");
    struct Choices {
      std::array<Graph, 2> graphs;
      std::array<cudaGraph_t, 2> handles{reinterpret_cast<cudaGraph_t>(&graphs[0]),
                                         reinterpret_cast<cudaGraph_t>(&graphs[1])};
    };
    const auto choices = std::make_shared<Choices>();
    wanted.phGraph_out = choices->handles.data();
    graph_of(graph).push_back({.condition = wanted.handle, .choices = {choices, &choices->graphs}});
    *node = reinterpret_cast<cudaGraphNode_t>(graph);
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned /*flags*/) {
  *graph = reinterpret_cast<cudaGraph_t>(new Graph);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete &graph_of(graph);
  return cudaSuccess;
}

// Nodes need no handles of their own, since they run in order.
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph,
                                   const cudaGraphNode_t* /*before*/, size_t /*count*/,
                                   const cudaKernelNodeParams* given) {
  return call([&](Context& context) {
    graph_of(graph).push_back({make_launch(context, given->func, given->gridDim, given->blockDim,
                                           given->kernelParams, given->sharedMemBytes)});
    *node = reinterpret_cast<cudaGraphNode_t>(graph);
  });
}

#if CUDART_VERSION >= 13000
cudaError_t cudaGraphAddNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* /*before*/,
                             const cudaGraphEdgeData* /*edges*/, size_t /*count*/,
                             cudaGraphNodeParams* given) {
  return add_choice(node, graph, *given);
}
#else
cudaError_t cudaGraphAddNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* /*before*/,
                             size_t /*count*/, cudaGraphNodeParams* given) {
  return add_choice(node, graph, *given);
}
#endif

cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle* handle, cudaGraph_t /*graph*/,
                                             unsigned /*first_value*/, unsigned /*flags*/) {
  return call([&](Context& context) { *handle = context.device.add_condition(); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(graph_of(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete &graph_of(executable);
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*executable*/, cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call([&](Context&) {
    std::ranges::copy(graph_of(executable), std::back_inserter(stream_of(stream).queue));
  });
}

// NOLINTEND(readability-identifier-naming)
