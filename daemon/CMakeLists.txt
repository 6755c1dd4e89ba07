# Debian has no archives of libsystemd and prometheus-cpp.
if(AGENTGPU_STATIC)
  add_library(agentgpu_metrics STATIC monitoring/metrics_server_absent.cpp)
else()
  add_library(agentgpu_metrics STATIC monitoring/metrics_server.cpp monitoring/metrics_collector.cpp)
  target_link_libraries(agentgpu_metrics PRIVATE agentgpu_shm Boost::headers fmt::fmt
    prometheus-cpp-pull::prometheus-cpp-pull prometheus-cpp-core::prometheus-cpp-core civetweb-cpp::civetweb-cpp)
  target_compile_definitions(agentgpu_metrics PRIVATE AGENTGPU_VERSION="${PROJECT_VERSION}")
endif()

add_library(agentgpu_daemon STATIC
  daemon.cpp log.cpp poller.cpp startup.cpp
  engine/doorbells.cpp engine/engine_choice.cpp engine/engine_thread.cpp engine/pinning.cpp engine/self_test.cpp
  monitoring/status_file.cpp monitoring/status_writer.cpp
  programs/programs_folder.cpp programs/reloader.cpp
  service/supervision.cpp
  socket/endpoint.cpp socket/relay.cpp socket/requests.cpp socket/server.cpp socket/socket_link.cpp socket/users.cpp
  storage/client_locks.cpp storage/state_folder.cpp storage/store_server.cpp)
target_link_libraries(agentgpu_daemon
  PUBLIC agentgpu_cluster agentgpu_local agentgpu_metrics agentgpu_store Threads::Threads
  PRIVATE Boost::headers fmt::fmt)
if(AGENTGPU_STATIC)
  target_sources(agentgpu_daemon PRIVATE service/service_manager_absent.cpp)
else()
  target_sources(agentgpu_daemon PRIVATE service/service_manager.cpp)
  target_link_libraries(agentgpu_daemon PRIVATE systemd::systemd)
endif()

add_library(agentgpu_machine STATIC
  cluster/client_rings.cpp cluster/election.cpp cluster/gateway.cpp cluster/local_clients.cpp cluster/machine.cpp cluster/machine_status.cpp
  cluster/messages.cpp cluster/peer_server.cpp cluster/relayed_client.cpp cluster/roster.cpp cluster/term.cpp
  cluster/upstream.cpp)
target_link_libraries(agentgpu_machine PUBLIC agentgpu_daemon PRIVATE fmt::fmt)
target_compile_definitions(agentgpu_machine PRIVATE AGENTGPU_VERSION="${PROJECT_VERSION}")

add_library(agentgpu_command STATIC
  settings/address_space.cpp settings/cluster_flags.cpp settings/command.cpp settings/config.cpp settings/flags.cpp)
target_link_libraries(agentgpu_command
  PUBLIC agentgpu_daemon PRIVATE agentgpu_machine CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
target_compile_definitions(agentgpu_command PRIVATE AGENTGPU_VERSION="${PROJECT_VERSION}")

add_executable(agentgpud main.cpp)
target_link_libraries(agentgpud PRIVATE agentgpu_command agentgpu_gpu)
