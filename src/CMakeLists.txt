# One source file for each instruction set. Only these get its flags.
add_library(splitcore_kernels OBJECT kernels/sets/portable.cpp)
function(add_instruction_set name)
  target_sources(splitcore_kernels PRIVATE kernels/sets/${name}.cpp)
  set_source_files_properties(kernels/sets/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
  add_instruction_set(amx ${avx512} -mamx-tile -mamx-bf16 -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # g++ 12's early scheduling makes the register tiles spill.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_instruction_set(neon ${neon})
  add_instruction_set(neon_dot ${neon} -march=armv8.2-a+dotprod)
  add_instruction_set(neon_bf16 ${neon} -march=armv8.2-a+bf16)
endif()
target_include_directories(splitcore_kernels PRIVATE .)
target_compile_options(splitcore_kernels PRIVATE -ffp-contract=fast)

file(GLOB sources CONFIGURE_DEPENDS
     api/*.cpp core/*.cpp cpu/*.cpp cuda/*.cpp geometry/*.cpp plan/*.cpp runtime/*.cpp)
add_library(splitcore STATIC ${sources} kernels/dispatch.cpp $<TARGET_OBJECTS:splitcore_kernels>)
add_library(splitcore::splitcore ALIAS splitcore)
target_compile_features(splitcore PUBLIC cxx_std_20)
target_compile_definitions(splitcore PRIVATE SPLITCORE_VERSION="${PROJECT_VERSION}")
target_include_directories(
  splitcore
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE .)
target_link_libraries(splitcore PRIVATE OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(splitcore splitcore_kernels PROPERTIES CXX_VISIBILITY_PRESET hidden)

if(cuda_built)
  add_subdirectory(cuda/kernels)
  target_sources(splitcore PRIVATE $<TARGET_OBJECTS:splitcore_cuda>)
  target_link_libraries(splitcore PRIVATE CUDA::cudart_static)
else()
  target_sources(splitcore PRIVATE cuda/kernels/absent.cpp)
endif()
