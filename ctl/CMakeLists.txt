add_library(agentgpu_output STATIC output/json.cpp output/printable.cpp output/text.cpp)
target_link_libraries(agentgpu_output PUBLIC fmt::fmt nlohmann_json::nlohmann_json PRIVATE Boost::headers)

add_library(agentgpu_source STATIC programs/source.cpp)
target_link_libraries(agentgpu_source PRIVATE agentgpu_output agentgpu_program)

foreach(folder trace plan harness replay calibrate runs)
  add_subdirectory(${folder})
endforeach()

add_executable(agentgpuctl
  bench/bench.cpp programs/check.cpp admin/drain.cpp programs/load.cpp main.cpp jsonl/send.cpp jsonl/simulate.cpp admin/state.cpp monitor/status.cpp
  admin/contents.cpp cluster/namespaces.cpp cluster/old_payloads.cpp cluster/status.cpp cluster/transfer.cpp
  cluster/url_argument.cpp doctor/cluster.cpp
  output/decision.cpp output/identity.cpp monitor/status_page.cpp folder/user.cpp
  calibrate/calibrate.cpp replay/replay.cpp harness/daemon.cpp harness/live.cpp harness/process.cpp
  demo/demo.cpp demo/recorded.cpp demo/client.cpp demo/script.cpp demo/seeded.cpp
  folder/folder.cpp folder/folder_daemon.cpp folder/snapshot.cpp folder/target.cpp
  sessions/history.cpp sessions/phrases.cpp sessions/session.cpp sessions/sessions.cpp sessions/tail.cpp
  doctor/runs.cpp sessions/budgets.cpp sessions/orphans.cpp
  doctor/daemon.cpp doctor/disk.cpp doctor/doctor.cpp doctor/driver.cpp doctor/gpu.cpp doctor/host.cpp
  doctor/daemon_facts.cpp doctor/socket.cpp graph/diagram.cpp graph/formats.cpp graph/graph.cpp
  jsonl/driver.cpp jsonl/reader.cpp jsonl/request.cpp
  monitor/facts.cpp monitor/listings.cpp output/styled_table.cpp monitor/terminal.cpp monitor/top.cpp
  monitor/view.cpp output/units.cpp
  plan/findings.cpp plan/plan.cpp plan/report.cpp plan/step_cost.cpp plan/wording.cpp)
target_link_libraries(agentgpuctl PRIVATE
  agentgpu_calibrate agentgpu_cluster agentgpu_plan agentgpu_replay agentgpu_run_commands
  agentgpu_static agentgpu_connection agentgpu_core agentgpu_local agentgpu_output agentgpu_source
  agentgpu_store agentgpu_trace Boost::headers CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json
  ncursesw::ncursesw tinfo::tinfo)
target_compile_definitions(agentgpuctl PRIVATE AGENTGPU_VERSION="${PROJECT_VERSION}")
# `doctor` loads the driver's libraries, and compares their version with the one that the daemon needs.
set(cuda_major 0)
if(AGENTGPU_HAS_CUDA)
  string(REGEX MATCH "^[0-9]+" cuda_major ${CMAKE_CUDA_COMPILER_VERSION})
endif()
target_compile_definitions(agentgpuctl PRIVATE AGENTGPU_CUDA_MAJOR=${cuda_major})
target_link_libraries(agentgpuctl PRIVATE ${CMAKE_DL_LIBS})
# `demo`, `replay`, `calibrate` and `--folder` start it.
add_dependencies(agentgpuctl agentgpud)
