"""When a peer is a follower, and when a sponsor: the first until it is in, and then the second."""

from torch import Tensor

from ferrule.torch._feeds import LEAST_BACKGROUND_BYTES
from ferrule.torch._follower import Follower
from ferrule.torch._membership import SiteMembership
from ferrule.torch._roles import Mark
from ferrule.torch._sponsor import Sponsor
from ferrule.torch._tensors import local
from ferrule.torch._training_state import TrainingState


def _is_large(tensors: dict[str, Tensor]) -> bool:
    return sum(local(each).nbytes for each in tensors.values()) >= LEAST_BACKGROUND_BYTES


class Background:
    """With a small state it is neither, and starts no thread."""

    def __init__(
        self, training: TrainingState, membership: SiteMembership, may_follow: bool
    ) -> None:
        self._training, self._membership = training, membership
        self.sponsor = Sponsor(training, membership.feeds)
        self.follower = Follower(training, membership.feeds, membership.patience_s)
        fetched = training.frozen() if training.outer is None else training.shared_weights()
        votes = membership.site.vote(_is_large(training.shared_weights()), _is_large(fetched))
        self.may_sponsor = any(vote[0] for vote in votes)  # It is alike on all members.
        self._may_follow = may_follow and any(vote[1] for vote in votes)

    def join(self) -> None:
        self._membership.abort()
        self.sponsor.stop()
        self.sponsor = Sponsor(self._training, self._membership.feeds)
        if self._may_follow:
            self.follower.start()
            self._membership.join_after(self.follower)
        else:
            self._membership.join()

    def after_sync(self) -> None:
        if self.may_sponsor:
            self.sponsor.find_frozen()

    def after_entry(self) -> None:
        self.follower.close()
        if self.may_sponsor:
            self.sponsor.start(self._membership.communicator._member)

    def mark(self) -> Mark:
        return max(self.sponsor.mark(), self.follower.mark())  # At most one of them has a log.

    def close(self) -> None:
        self.sponsor.stop()
        self.follower.close()
