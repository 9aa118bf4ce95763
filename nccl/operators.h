// NCCL's types and operators as Ferrule's, with the operators that a program makes.
#pragma once

#include <ferrule/buffer.h>

#include <map>
#include <memory>

#include "nccl/abi.h"

namespace ferrule::nccl {

DataType type_of(ncclDataType_t type);

/// A copy stays valid after the program has destroyed the operator.
struct Operator {
  Op op = Op::sum;
  Borrow factor{};
  std::shared_ptr<const void>
      host_factor{};  ///< What `factor` points to, if it is not on a device.
};

/// Those of one communicator.
class Operators {
 public:
  /// A scalar on the host is read now, and one on a device by each call.
  ncclRedOp_t add_premul_sum(const void* scalar, DataType type, MemoryKind memory);
  void remove(ncclRedOp_t op);

  [[nodiscard]] Operator find(ncclRedOp_t op, DataType type) const;

 private:
  std::map<int, Operator> made_;
};

}  // namespace ferrule::nccl
