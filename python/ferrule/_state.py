"""State that all members keep identical. See docs/state.md."""

from collections.abc import Collection, Mapping

from ferrule import _native
from ferrule._errors import InvalidArgument
from ferrule._memory import Array, Lent, lend


class SharedState:
    """Names arrays for `Communicator.sync`, which reads and overwrites them where they lie.

    Those in `may_differ` are never compared, and a joiner receives one member's copy.
    """

    def __init__(
        self, arrays: Mapping[str, Array], revision: int = 0, *, may_differ: Collection[str] = ()
    ) -> None:
        self._arrays = dict(arrays)
        self._may_differ = {may_differ} if isinstance(may_differ, str) else set(may_differ)
        if unknown := self._may_differ - self._arrays.keys():
            raise InvalidArgument(
                f"`may_differ` names {unknown.pop()!r}, which is not in the state"
            )
        self._point_at(self._lend(), revision)

    def _lend(self) -> list[Lent]:
        return [lend(array, f'array "{name}"', True) for name, array in self._arrays.items()]

    def _point_at(self, lent: list[Lent], revision: int) -> None:
        tensors = [
            (name, memory, name in self._may_differ)
            for name, memory in zip(self._arrays, lent, strict=True)
        ]
        try:
            self._native = _native.State.create(tensors, revision)
        except TypeError:
            raise InvalidArgument("the names must be strings, and the revision from 0 up") from None
        self._lent = lent

    def _follow(self) -> list[Lent]:
        """A tensor may have been given other memory since the last sync, as by `Module.to`."""
        lent = self._lend()
        if any(new[:4] != old[:4] for new, old in zip(lent, self._lent, strict=True)):
            if not self.valid:
                raise InvalidArgument("an array has moved while the state was not valid")
            self._point_at(lent, self.revision)
        return lent

    @property
    def revision(self) -> int:
        """Raise it whenever the state advances. `sync` sets it to the winner's."""
        return self._native.revision

    @revision.setter
    def revision(self, revision: int) -> None:
        try:
            self._native.revision = revision
        except TypeError:
            raise InvalidArgument(f"the revision is {revision!r}, and not from 0 up") from None

    @property
    def valid(self) -> bool:
        """False after a download that could not finish, until a `sync` repairs it."""
        return self._native.valid
