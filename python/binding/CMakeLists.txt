find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
# The binding uses the library's internal headers too.
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(_native PRIVATE SPLITCORE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE splitcore::splitcore)
set_target_properties(_native PROPERTIES UNITY_BUILD ${SPLITCORE_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _native LIBRARY DESTINATION splitcore)
