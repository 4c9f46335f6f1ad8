# The kernels' own source, compiled for the CPU against the model's ptx.h and cuda_runtime.h. It is
# a shared library so that its symbols do not clash with a real CUDA build's, and so that Python can
# load it.
find_package(Boost CONFIG REQUIRED COMPONENTS context)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-O1")
# The tests spend most of their time in these two files, which check addresses themselves. So they
# are optimised further, and built without sanitizers.
set_source_files_properties(model/instructions.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
set_source_files_properties(model/threads.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
add_library(cuda_model SHARED ${kernels} model/instructions.cpp model/machine.cpp model/threads.cpp)
target_include_directories(cuda_model PRIVATE model ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_options(cuda_model PRIVATE -ffp-contract=off -fno-strict-aliasing)
target_link_libraries(cuda_model PRIVATE Boost::context)
set_target_properties(cuda_model PROPERTIES CXX_VISIBILITY_PRESET hidden)
