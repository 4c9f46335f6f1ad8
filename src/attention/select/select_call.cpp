#include "attention/select/select_call.h"

#include <iomanip>

#include "attention/call/check_call.h"

namespace splitcore {
namespace {

void check_select_options(const SelectOptions& options) {
  if (options.layout == Layout::kThd) {
    fail("layout is 'thd'; expected 'bhsd' or 'bshd', because select_blocks takes no lengths. ",
         "Choose the blocks of each packed sequence in a call of its own");
  }
  const auto [queries, keys] = options.block_size;
  if (queries < 1 || keys < 1) {
    fail("block_size is (", queries, ", ", keys, "); expected 1 or more of each");
  }
  if (!(options.keep_mass > 0 && options.keep_mass <= 1)) {
    // The default precision would print a number just above 1 as 1.
    fail("keep_mass is ", std::setprecision(15), options.keep_mass,
         "; expected a number in (0, 1]");
  }
  if (options.top_k && *options.top_k < 1) {
    fail("top_k is ", *options.top_k, "; expected 1 or more");
  }
}

}  // namespace

SelectCall check_select_call(const Operand& q, const Operand& k, const MutableTensorView* blocks,
                             const SelectOptions& options) {
  check_select_options(options);
  if (q.data.device != Device::kCpu) {
    fail("q is a CUDA tensor; expected one on the CPU, where select_blocks runs");
  }
  // Attention's checks need a v. With k in its place, any error is found in k first.
  const Inputs inputs{q, k, k, options.layout};
  SelectCall call;
  call.attention = check_operands(inputs);
  call.rows = {call.attention.q.data.tokens, options.block_size.queries};
  call.columns = {call.attention.own.k.data.tokens, options.block_size.keys};
  call.keep_mass = options.keep_mass;
  call.top_k = options.top_k.value_or(call.columns.count());

  CallMemory memory("q", q.data);
  if (blocks != nullptr) {
    check_tensor("blocks", *blocks, {DType::kBool});
    check_shape(
        "blocks", blocks->shape,
        {call.attention.q.data.batch, call.q_heads(), call.rows.count(), call.columns.count()});
    memory.add_output("blocks", *blocks);
    call.chosen = as_rows(*blocks, AxisOrder::of(Layout::kBhsd));
  }
  check_input_options(inputs, {{}, options.mask, {.scale = options.scale}}, memory, call.attention);
  if (const Mask& mask = options.mask; mask.blocks && mask.block_size) {
    memory.add_input("mask.blocks", *mask.blocks);
    const RowArray flags = as_rows(*mask.blocks, AxisOrder::trailing(mask.blocks->shape.rank()));
    call.mask_blocks = {flags,
                        call.q_heads() / flags.heads,
                        {call.rows.tokens, mask.block_size->queries},
                        {call.columns.tokens, mask.block_size->keys}};
  }
  return call;
}

}  // namespace splitcore
