add_library(agentgpu_trace STATIC
  collection.cpp conventions.cpp conversations.cpp csv.cpp input.cpp langfuse.cpp litellm.cpp tau2.cpp merge.cpp
  names.cpp notes.cpp output.cpp parser.cpp print.cpp rows.cpp scalars.cpp spans.cpp trace.cpp)
target_link_libraries(agentgpu_trace
  PUBLIC agentgpu_output PRIVATE agentgpu_channel agentgpu_program csv::csv yajl::yajl z::z)
