# Runs each Arm set under qemu, on the plainest CPU that has it.

# NEON is the machine code that users get. The rest is built for a short compile.
file(GLOB_RECURSE neon ${PROJECT_SOURCE_DIR}/src/neon*.cpp)
set_property(SOURCE ${neon} TARGET_DIRECTORY splitcore_kernels APPEND PROPERTY COMPILE_OPTIONS -O3)
file(GLOB_RECURSE portable ${PROJECT_SOURCE_DIR}/src/portable.cpp)
set_property(SOURCE ${portable}
             TARGET_DIRECTORY splitcore_kernels PROPERTY COMPILE_DEFINITIONS SPLITCORE_COMPACT)

function(expect_sets cpu sets)
  set(name "emulated ${cpu} offers ${sets}")
  add_test(NAME ${name} COMMAND list_sets)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT QEMU_CPU=${cpu}
                                          PASS_REGULAR_EXPRESSION ": ${sets}\n")
endfunction()

function(run_set cpu set filter)
  set(name "emulated ${cpu} runs ${set}")
  add_test(NAME ${name} COMMAND splitcore_tests --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "QEMU_CPU=${cpu};OMP_NUM_THREADS=1"
                                          FAIL_REGULAR_EXPRESSION "SKIPPED;Running 0 tests")
endfunction()

expect_sets(cortex-a53 "neon portable")
expect_sets(neoverse-n1 "neon-dot neon portable")
expect_sets(max "neon-bf16 neon-dot neon portable")

run_set(cortex-a53 neon */neon:Attention.*:Split.*)
run_set(cortex-a53 portable */portable)
# An extension changes only the packed products.
run_set(neoverse-n1 neon-dot Native*/neon_dot:*Prefill*/neon_dot:*Int8*/neon_dot)
run_set(max neon-bf16 Native*/neon_bf16:*BFloat16*/neon_bf16)
