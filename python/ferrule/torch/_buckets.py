"""The calls that average large gradients."""

import itertools

import ferrule
from ferrule.torch._flat_gradients import FlatGradients

_LEAST_BUCKET_BYTES = 1 << 20
_MOST_BUCKETS = 16


class Buckets:
    """Equal parts of the flat gradients. They are the same with and without overlap, and so are
    the bits of the mean."""

    def __init__(self, flat: FlatGradients, encoding: ferrule.CallOptions) -> None:
        self._flat = flat
        self._options: ferrule.CallOptions = {**encoding, "on_peer_loss": "resume"}
        size = flat.values.numel()
        count = min(max(flat.values.nbytes // _LEAST_BUCKET_BYTES, 1), _MOST_BUCKETS)
        self.bounds = list(itertools.pairwise(size * each // count for each in range(count + 1)))
        # The numbers of the parameters that each has a part of.
        self.members = [flat.parameters_within(*each) for each in self.bounds]

    def start(self, group: ferrule.Communicator, bucket: int) -> ferrule.Pending:
        start, stop = self.bounds[bucket]
        return group.start.all_reduce(self._flat.values[start:stop], "avg", **self._options)
