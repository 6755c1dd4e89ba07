// CUDA graphs whose nodes run one after another.
#pragma once

#include <memory>
#include <type_traits>

#include "perf/gpu_probes/gpu.hpp"
#include "perf/mechanisms/kernels.hpp"

namespace agentgpu::mechanisms {

using probes::check;

template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};

template <typename Pointer, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroyer<Destroy>>;

// Appends to a graph that it does not own.
class Nodes {
 public:
  explicit Nodes(cudaGraph_t graph) : graph_(graph) {}

  void add_body(Body body, const Arguments& arguments) {
    add(body == kModel ? Kernel::kRunModel : Kernel::kRunTool, arguments,
        arguments.setting.sessions / kLanes);
  }

  // The node gets a copy of the arguments.
  void add(Kernel kernel, Arguments arguments, uint32_t blocks = 1, uint32_t lanes = kLanes) {
    void* parameter = &arguments;
    cudaKernelNodeParams node{};
    node.func = address_of(kernel);
    node.gridDim = {blocks, 1, 1};
    node.blockDim = {lanes, 1, 1};
    node.kernelParams = &parameter;
    cudaGraphNode_t before = last_;
    check(cudaGraphAddKernelNode(&last_, graph_, before != nullptr ? &before : nullptr, before != nullptr,
                                 &node),
          "cannot add a kernel to a graph");
  }

  // A kernel that decides, and an if-else node with the two bodies. A condition serves only one node.
  void add_choice(Arguments arguments) {
    check(cudaGraphConditionalHandleCreate(&arguments.condition, graph_, 0, 0), "cannot create a condition");
    add(Kernel::kSetCondition, arguments);

    cudaGraphNodeParams node{};
    node.type = cudaGraphNodeTypeConditional;
    node.conditional.handle = arguments.condition;
    node.conditional.type = cudaGraphCondTypeIf;
    node.conditional.size = 2;
    cudaGraphNode_t before = last_;
#if CUDART_VERSION >= 13000
    const cudaError_t error = cudaGraphAddNode(&last_, graph_, &before, nullptr, 1, &node);
#else
    const cudaError_t error = cudaGraphAddNode(&last_, graph_, &before, 1, &node);
#endif
    check(error, "cannot add an if-else node, which needs a driver for CUDA 12.8");
    // The first graph runs if the condition is not zero.
    static_assert(kModel == 0);
    Nodes(node.conditional.phGraph_out[0]).add_body(kTool, arguments);
    Nodes(node.conditional.phGraph_out[1]).add_body(kModel, arguments);
  }

 private:
  cudaGraph_t graph_;
  cudaGraphNode_t last_ = nullptr;
};

class Graph {
 public:
  enum class Launcher { kHost, kDevice };

  // `build(Nodes&)` must add a node.
  template <typename Build>
  Graph(Launcher launcher, const probes::Stream& stream, Build build) {
    cudaGraph_t graph = nullptr;
    check(cudaGraphCreate(&graph, 0), "cannot create a graph");
    graph_.reset(graph);
    Nodes nodes(graph);
    build(nodes);

    const bool is_for_device = launcher == Launcher::kDevice;
    cudaGraphExec_t executable = nullptr;
    const uint64_t flags = is_for_device ? uint64_t{cudaGraphInstantiateFlagDeviceLaunch} : 0;
    check(cudaGraphInstantiateWithFlags(&executable, graph, flags), "cannot instantiate a graph");
    executable_.reset(executable);
    // A kernel can launch only what is uploaded. That comes first, since every run uses this stream.
    if (is_for_device) check(cudaGraphUpload(executable, stream.get()), "cannot upload a graph");
  }

  [[nodiscard]] cudaGraphExec_t get() const { return executable_.get(); }

 private:
  Owned<cudaGraph_t, cudaGraphDestroy> graph_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

}  // namespace agentgpu::mechanisms
