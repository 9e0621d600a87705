"""Work out from their connections whether a script's processes train together."""

from collections.abc import Sequence

from gpushard.runner.messages import Connected


class Contacts:
    """The evidence from one start of a gang.

    Attributes:
        have_met: Whether any two members have been connected to each other.
    """

    def __init__(self, ports: Sequence[int]) -> None:
        """`ports` are those that the members were told to use."""
        self.have_met = False
        self._port_suffixes = tuple(f":{port}" for port in ports)
        #: The member that owns each socket. A socket is its local end and its remote end.
        self._owners: dict[tuple[str, str], int] = {}

    def add(self, member: int, report: Connected) -> None:
        """Take in the connections of the member with this index."""
        if self.have_met:
            return
        for local, remote in report.ends:
            self._owners[local, remote] = member
            # A script may ignore the given ports. Then both ends of a connection must be seen.
            is_to_other_member = self._owners.get((remote, local), member) != member
            uses_given_port = any(end.endswith(self._port_suffixes) for end in (local, remote))
            if is_to_other_member or uses_given_port:
                self.have_met = True
