add_executable(one_agent one_agent.c)
target_link_libraries(one_agent PRIVATE agentgpu)

add_executable(many_agents many_agents.cpp)
target_link_libraries(many_agents PRIVATE agentgpu)

add_executable(worker worker.cpp)
target_link_libraries(worker PRIVATE agentgpu)
