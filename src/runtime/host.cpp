#include "runtime/host.h"

#include <utility>

namespace splitcore {
namespace {

thread_local Host current;

}  // namespace

HostScope::HostScope(const Host& host) : outer_(std::exchange(current, host)) {}

HostScope::~HostScope() { current = outer_; }

const Host& current_host() { return current; }

}  // namespace splitcore
