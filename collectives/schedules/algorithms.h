// The pieces that `make_schedule` puts collectives together from.
#pragma once

#include <vector>

#include "collectives/schedules/trees.h"

namespace ferrule {

/// Returns how many blocks a rank may hold at once. It writes each block of the output once, with
/// its final value.
std::size_t all_reduce(Builder& builder, Algorithm algorithm);
void all_reduce_by_doubling(Builder& builder, Part part);
/// `trees` span this rank's domain.
void all_reduce_by_exchange(Builder& builder, Trees& trees, int lane, Part part);
void all_reduce_by_gathering(Builder& builder, Trees& trees, Part part);
void barrier_by_dissemination(Builder& builder);
void scan_by_doubling(Builder& builder);
void scan_by_chain(Builder& builder);

/// `parts` are those of the root's buffer.
void gather(Builder& builder, Algorithm algorithm, std::span<const Part> parts);
void scatter(Builder& builder, Algorithm algorithm, std::span<const Part> parts);
void all_to_all_directly(Builder& builder, std::span<const Part> sent,
                         std::span<const Part> received);
void all_to_all_by_doubling(Builder& builder, std::span<const Part> parts);

}  // namespace ferrule
