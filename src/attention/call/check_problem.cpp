#include "attention/call/check_problem.h"

#include "attention/call/check_blocks.h"
#include "core/check.h"
#include "core/check_lengths.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

template <class Exception = Error, class Value>
void check_as_planned(std::string_view what, Value given, Value planned) {
  if (given != planned) fail<Exception>(what, " is ", given, "; the plan expected ", planned);
}

}  // namespace

void check_heads(int64_t q_heads, int64_t kv_heads) {
  check_between("the number of KV heads", kv_heads, 1, kMaxHeads);
  check_between("the number of query heads", q_heads, 1, kMaxHeads);
  if (q_heads % kv_heads != 0) {
    fail("q has ", q_heads, " heads; expected a multiple of the ", kv_heads, " KV heads");
  }
}

void check_band(const Mask& mask, int64_t batch) {
  const auto check_count = [batch](std::string_view name, const PerSequence& field) {
    const auto* values = std::get_if<std::vector<int64_t>>(&field);
    if (values != nullptr && std::ssize(*values) != batch) {
      fail(name, " has ", values->size(), " entries; expected one value, or one for each of ",
           batch, " sequences");
    }
  };
  check_count("mask.left", mask.left);
  check_count("mask.right", mask.right);
  check_count("mask.offset", mask.offset);
  check_count("mask.prefix", mask.prefix);
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    const int64_t prefix = value_for(mask.prefix, sequence);
    if (prefix < 0) fail("mask.prefix is ", prefix, "; expected 0 or more");
  }
}

void check_problem(const Problem& problem) {
  const int64_t batch = std::ssize(problem.q_lens);
  check_between("the batch size", batch, 0, kMaxBatch);
  check_lengths("q_lens", problem.q_lens, batch, kMaxTokens);
  check_between("shared_prefix_len", problem.shared_prefix_len, 0, kMaxTokens);
  check_lengths("kv_lens", problem.kv_lens, batch, kMaxTokens - problem.shared_prefix_len);
  check_heads(problem.q_heads, problem.kv_heads);
  const int64_t v_dim = problem.v_dim.value_or(problem.head_dim);
  check_between("head_dim", problem.head_dim, 1, kMaxWidth);
  check_between("v_dim", v_dim, 1, kMaxWidth);
  check_dtype("the plan", problem.dtype, kComputeDTypes);
  check_band(problem.mask, batch);
  if (problem.mask.tree) check_tensor("mask.tree", *problem.mask.tree, {DType::kBool});
  if (problem.mask.keep) check_tensor("mask.keep", *problem.mask.keep, {DType::kBool});
  check_blocks(problem);
}

void check_fits_problem(const Problem& problem, Device device, const AttentionCall& call,
                        const Sequences& sequences) {
  if (call.device != device) fail("q is on ", call.device, "; the plan expected ", device);
  const RowArray& q = call.q.data;
  const RowArray& v = call.own.v.data;
  const int64_t batch = std::ssize(problem.q_lens);
  if (!call.varlen) check_as_planned("the batch size", q.batch, batch);
  check_as_planned("the number of query heads", q.heads, problem.q_heads);
  check_as_planned("the number of KV heads", v.heads, problem.kv_heads);
  // The planned head_dim may be q's width without `qk_extra`, if `qk_extra` is no wider than q.
  if (q.width != problem.head_dim || call.qk_width() > 2 * q.width) {
    check_as_planned("the width of the dot product", call.qk_width(), problem.head_dim);
  }
  check_as_planned("the width of v", v.width, problem.v_dim.value_or(problem.head_dim));
  check_as_planned("the length of the shared prefix", call.shared_keys, problem.shared_prefix_len);
  if (call.dtype) check_as_planned<TypeError>("the dtype", *call.dtype, problem.dtype);
  if (call.kv_format != problem.kv_format) {
    fail("the cache's format is ", name_of(call.kv_format), "; the plan expected kv_format ",
         name_of(problem.kv_format));
  }

  if (sequences.q_lens && !std::ranges::equal(*sequences.q_lens, problem.q_lens)) {
    fail("q_lens differs from the plan's; expected the planned lengths");
  }
  if (!sequences.kv_lens) return;
  check_lengths("kv_lens", *sequences.kv_lens, batch, kMaxTokens);
  for (int64_t index = 0; index < batch; ++index) {
    if ((*sequences.kv_lens)[index] > problem.kv_lens[index]) {
      fail("kv_lens[", index, "] is ", (*sequences.kv_lens)[index], "; the plan expected at most ",
           problem.kv_lens[index]);
    }
  }
}

}  // namespace splitcore
