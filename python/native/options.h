// Options from dictionaries, in which the Python side has made durations and choices into integers.
#pragma once

#include <ferrule/ferrule.h>

#include "python/native/interpreter.h"

namespace ferrule::python {

/// From a `ferrule._memory.Lent`, or from None.
BorrowMut to_borrow(nb::handle lent);

// These raise for a key that they do not know, and for a value that does not fit.
MasterOptions to_master_options(const nb::dict& given);
JoinOptions to_join_options(const nb::dict& given);
TopicOptions to_topic_options(const nb::dict& given);
PublishOptions to_publish_options(const nb::dict& given);
UpdateOptions to_update_options(const nb::dict& given);
CallOptions to_call_options(const nb::dict& given);
SyncOptions to_sync_options(const nb::dict& given);

}  // namespace ferrule::python
