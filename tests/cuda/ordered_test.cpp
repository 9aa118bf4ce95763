// Calls that are ordered on a stream.
