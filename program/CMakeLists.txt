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
  assembler.cpp block.cpp compile.cpp expression.cpp parser.cpp program.cpp roles.cpp source.cpp suggest.cpp
  toml_limits.cpp verify.cpp)
target_link_libraries(agentgpu_compiler PRIVATE fmt::fmt tomlplusplus::tomlplusplus xxhash::xxhash)

add_executable(compile_routes native/cpp_writer.cpp native/main.cpp)
target_link_libraries(compile_routes PRIVATE agentgpu_compiler fmt::fmt)
set_target_properties(compile_routes PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

set(programs ${preset_files})
foreach(path IN LISTS AGENTGPU_PROGRAMS)
  cmake_path(ABSOLUTE_PATH path BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  if(NOT EXISTS ${path} OR IS_DIRECTORY ${path})
    message(FATAL_ERROR "AGENTGPU_PROGRAMS: there is no file ${path}")
  endif()
  list(APPEND programs ${path})
endforeach()
set_target_properties(compile_routes PROPERTIES PROGRAMS "${programs}")

# add_routes(NAME FOLDER [PROGRAM...]) makes a library of the headers in FOLDER/generated. They have the routes of
# the presets, of AGENTGPU_PROGRAMS and then of these programs.
function(add_routes name folder)
  get_target_property(programs compile_routes PROGRAMS)
  set(headers ${folder}/generated/compiled_routes.hpp ${folder}/generated/compiled_programs.inc)
  add_custom_command(OUTPUT ${headers}
    COMMAND compile_routes ${folder}/generated ${programs} ${ARGN}
    DEPENDS compile_routes ${programs} ${ARGN}
    COMMENT "Compiling routes to C++" VERBATIM)
  add_custom_target(generate_${name} DEPENDS ${headers})
  add_library(${name} INTERFACE)
  target_include_directories(${name} INTERFACE ${folder})
  add_dependencies(${name} generate_${name})
endfunction()

# Whatever includes the scheduler links this.
add_routes(compiled_routes ${PROJECT_BINARY_DIR})

add_library(agentgpu_program STATIC library.cpp linker.cpp names.cpp native/compiled_programs.cpp presets.cpp)
target_include_directories(agentgpu_program PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(agentgpu_program PUBLIC agentgpu_compiler PRIVATE compiled_routes fmt::fmt xxhash::xxhash)
