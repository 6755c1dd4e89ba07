# Part of agentgpuctl. As a unit of its own, it compiles beside the rest.
add_library(agentgpu_run_commands OBJECT
  answers.cpp approvals.cpp call_index.cpp daemon_link.cpp filter.cpp flow_log.cpp list.cpp listed_run.cpp
  messages.cpp private_file.cpp records.cpp report.cpp run_view.cpp schema.cpp show.cpp signal.cpp spans.cpp
  time_axis.cpp transcript.cpp wording.cpp)
target_link_libraries(agentgpu_run_commands PRIVATE agentgpu_output agentgpu_static agentgpu_store Boost::headers)
