# Each preset becomes a raw string literal. Adding or editing one configures again.
file(GLOB preset_files CONFIGURE_DEPENDS presets/*.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${preset_files})
set(presets "")
foreach(path IN LISTS preset_files)
  cmake_path(GET path STEM name)
  file(READ ${path} text)
  string(APPEND presets "Preset{\"${name}\", R\"toml(${text})toml\"},\n")
endforeach()
file(CONFIGURE OUTPUT presets.inc CONTENT "@presets@" @ONLY)

add_library(agentgpu_compiler STATIC
  assembler.cpp block.cpp compile.cpp expression.cpp parser.cpp program.cpp source.cpp suggest.cpp toml_limits.cpp
  verify.cpp)
target_link_libraries(agentgpu_compiler PRIVATE fmt::fmt tomlplusplus::tomlplusplus xxhash::xxhash)

add_executable(compile_routes native/cpp_writer.cpp native/main.cpp)
target_link_libraries(compile_routes PRIVATE agentgpu_compiler fmt::fmt)
set_target_properties(compile_routes PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

set(programs ${preset_files})
foreach(path IN LISTS AGENTGPU_PROGRAMS)
  cmake_path(ABSOLUTE_PATH path BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  list(APPEND programs ${path})
endforeach()
set(folder ${PROJECT_BINARY_DIR}/generated)
add_custom_command(OUTPUT ${folder}/compiled_routes.hpp ${folder}/compiled_programs.inc
  COMMAND compile_routes ${folder} ${programs}
  DEPENDS compile_routes ${programs}
  COMMENT "Compiling routes to C++" VERBATIM)
add_custom_target(generate_routes DEPENDS ${folder}/compiled_routes.hpp ${folder}/compiled_programs.inc)

# Whatever includes the scheduler links this.
add_library(compiled_routes INTERFACE)
target_include_directories(compiled_routes INTERFACE ${PROJECT_BINARY_DIR})
add_dependencies(compiled_routes generate_routes)

add_library(agentgpu_program STATIC library.cpp linker.cpp names.cpp native/compiled_programs.cpp presets.cpp)
target_include_directories(agentgpu_program PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(agentgpu_program PUBLIC agentgpu_compiler PRIVATE compiled_routes fmt::fmt xxhash::xxhash)
