#include "nccl/operators.h"

#include <cstring>

#include "nccl/failure.h"

namespace ferrule::nccl {

DataType type_of(ncclDataType_t type) {
  using enum DataType;
  constexpr DataType types[ncclNumTypes] = {int8,    uint8,    int32,       uint32,
                                            int64,   uint64,   float16,     float32,
                                            float64, bfloat16, float8_e4m3, float8_e5m2};
  require(type >= 0 && type < ncclNumTypes, "the type {} is unknown", static_cast<int>(type));
  return types[type];
}

ncclRedOp_t Operators::add_premul_sum(const void* scalar, DataType type, MemoryKind memory) {
  Operator made{Op::premul_sum, {scalar, 1, type, memory}};
  if (memory == MemoryKind::host) {
    const auto copy = std::make_shared<std::uint64_t>();
    std::memcpy(copy.get(), scalar, size_of(type));
    made.factor.data = copy.get();
    made.host_factor = copy;
  }
  int number = ncclNumOps;
  while (made_.contains(number)) ++number;
  made_.emplace(number, std::move(made));
  return static_cast<ncclRedOp_t>(number);
}

void Operators::remove(ncclRedOp_t op) {
  require(made_.erase(op) > 0, "the operator {} was not made on this communicator",
          static_cast<int>(op));
}

Operator Operators::find(ncclRedOp_t op, DataType type) const {
  constexpr Op built_in[ncclNumOps] = {Op::sum, Op::prod, Op::max, Op::min, Op::avg};
  if (op >= 0 && op < ncclNumOps) return {built_in[op]};
  const auto found = made_.find(op);
  require(found != made_.end(), "the operator {} is unknown to this communicator",
          static_cast<int>(op));
  const DataType own = found->second.factor.type;
  require(own == type, "the operator was made for {}, and the call has {}", name_of(own),
          name_of(type));
  return found->second;
}

}  // namespace ferrule::nccl
