"""A model's weights, from a trainer to any number of workers. See docs/publishing.md."""

from typing import Self, Unpack

import torch

import ferrule
from ferrule._options import Seconds, TopicOptions
from ferrule.torch._weights import Weights

_NO_REVISION = 2**64 - 1


class Publisher:
    """Serves a model's parameters and persistent buffers. One thread at a time may `publish`."""

    def __init__(self, publisher: ferrule.Publisher, weights: Weights) -> None:
        """Not for users: call `open`."""
        self._publisher = publisher
        self._weights = weights

    @classmethod
    def open(
        cls,
        model: torch.nn.Module,
        master: str | None = None,
        *,
        dtype: torch.dtype | None = None,
        **options: Unpack[TopicOptions],
    ) -> Self:
        """With `dtype`, floating-point tensors are published as that type.

        Under `fully_shard` every rank opens one, and publishes its own shards. Of ranks that each
        have the whole model, as under DDP, only one does.
        """
        weights = Weights(model, dtype)
        if weights.shard is not None:
            if "shard" in options or "shards" in options:
                raise ferrule.InvalidArgument("the model's mesh decides `shard` and `shards`")
            options["shard"], options["shards"] = weights.shard
        return cls(ferrule.Publisher.open(weights.state, master, **options), weights)

    def publish(self, revision: int | None = None) -> None:
        """Copies the weights, and waits for no subscriber. All shards must give the same revision.

        By default it is one more than in the last call, and 1 in the first.
        """
        # A call that fails counts too, or this shard's numbers would fall behind the others'.
        self._weights.state.revision = self.revision + 1 if revision is None else revision
        self._weights.follow(read=True)
        self._publisher.publish()

    @property
    def revision(self) -> int:
        """That of the last call of `publish`, and 0 before the first."""
        return self._weights.state.revision

    @property
    def subscribers(self) -> int:
        """As the master last counted them."""
        return self._publisher.subscribers

    @property
    def bytes_sent(self) -> int:
        return self._publisher.bytes_sent

    def close(self) -> None:
        """If there are subscribers, it first waits until one of them has the last revision."""
        self._publisher.close()

    def abort(self) -> None:
        """Stops at once, from any thread. A revision that no subscriber has yet is lost."""
        self._publisher.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """After an exception it waits for no subscriber."""
        self._publisher.__exit__(kind, *details)


class Subscriber:
    """Keeps a model at a publisher's weights. Nothing else may use the model during `update`."""

    def __init__(self, subscriber: ferrule.Subscriber, weights: Weights) -> None:
        """Not for users: call `open`."""
        self._subscriber = subscriber
        self._weights = weights
        self._revision = 0

    @classmethod
    def open(
        cls,
        model: torch.nn.Module,
        master: str | None = None,
        *,
        dtype: torch.dtype | None = None,
        **options: Unpack[TopicOptions],
    ) -> Self:
        """`dtype` is the publisher's, for a model whose floating-point tensors have other types."""
        weights = Weights(model, dtype)
        if weights.shard is not None:
            raise ferrule.InvalidArgument(
                "a subscriber holds whole tensors, and this model has `DTensor`s"
            )
        return cls(ferrule.Subscriber.open(weights.state, master, **options), weights)

    def update(self, timeout: Seconds = 0) -> bool:
        """Brings the model to the newest whole revision, and returns whether there was a new one.

        It waits that long for one, and for ever with `math.inf`.
        """
        self._weights.follow(read=False)
        self._weights.state.revision = _NO_REVISION
        try:
            updated = self._subscriber.update(timeout)
            self._land()
        except BaseException:
            self._land()  # Ctrl-C can come at any point, and must not leave half a model behind.
            raise
        return updated

    def _land(self) -> None:
        if self._weights.state.revision != _NO_REVISION:
            self._weights.land()
            self._revision = self._weights.state.revision

    @property
    def revision(self) -> int:
        """The one that the model has, and 0 before the first."""
        return self._revision

    @property
    def bytes_received(self) -> int:
        return self._subscriber.bytes_received

    @property
    def bytes_sent(self) -> int:
        """To other subscribers."""
        return self._subscriber.bytes_sent

    def close(self) -> None:
        """Stops at once, from any thread. An `update` that is waiting raises `Closed`."""
        self._subscriber.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
