"""The run's connection to a Ray actor, and to the workers that the actor starts."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import ray
from ray.actor import ActorHandle

from gpushard.base import IncompleteError
from gpushard.runner.messages import Exited, Launch, Lost, Reply, Request, Setup

#: How long to wait for a worker or an actor to end.
_WAIT_SECONDS = 10


class Link:
    """The connection to one actor, which all of the actor's workers share.

    One thread makes the calls, in order, and another thread receives the replies. The pool is
    therefore never blocked.
    """

    def __init__(self, actor: ActorHandle) -> None:
        self._actor = actor
        self._calls = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._channels: dict[int, RayChannel] = {}
        self._lost: Lost | None = None  # Set once the actor is gone.
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def launch(self, setup: Setup | Launch, deliver: Callable[[Reply], None]) -> "RayChannel":
        """Start a worker on the actor's node, and return the channel to that worker."""
        channel = RayChannel(self, setup.number, deliver)
        with self._lock:
            if self._lost:
                channel.receive(self._lost)
            else:
                self._channels[setup.number] = channel
        self.call("launch", setup)
        return channel

    def address(self) -> str:
        """Return a HOST:PORT on the actor's node that a process can listen on."""
        try:
            return str(ray.get(self._actor.address.remote()))
        except ray.exceptions.RayError as error:
            raise IncompleteError(
                "A node of the Ray cluster was lost. Run the command again."
            ) from error

    def call(self, method: str, *arguments: object, **keywords: object) -> None:
        """Call a method of the actor in the background. If that fails, treat the actor as lost."""

        def call_actor() -> None:
            try:
                ray.get(getattr(self._actor, method).remote(*arguments, **keywords))
            except ray.exceptions.RayError as error:
                self._on_actor_lost(error)

        self._calls.submit(call_actor)

    def end(self) -> None:
        """Kill the actor, and stop this link's threads."""
        ray.kill(self._actor)
        self._listener.join(_WAIT_SECONDS)
        self._calls.shutdown(cancel_futures=True)

    def _listen(self) -> None:
        """Pass each reply to its worker's channel, until the actor is gone."""
        try:
            while True:
                for number, reply in ray.get(self._actor.poll.remote()):
                    with self._lock:
                        channel = self._channels.get(number)
                        if isinstance(reply, Exited):
                            self._channels.pop(number, None)
                        if channel:
                            channel.receive(reply)
        except ray.exceptions.RayError as error:
            self._on_actor_lost(error)

    def _on_actor_lost(self, error: Exception) -> None:
        """Deliver `Lost` on every open channel."""
        cause = getattr(error, "cause", None)
        with self._lock:
            if self._lost is None:
                self._lost = Lost(str(cause or "its node or its Ray actor is gone"))
            while self._channels:
                _, channel = self._channels.popitem()
                channel.receive(self._lost)
        # The actor may still be alive. Its workers must not carry on when nobody is listening.
        ray.kill(self._actor)


@dataclass(frozen=True)
class RayChannel:
    """A `Channel` to one worker of a Ray actor."""

    link: Link
    number: int  # The number of the worker's slot.
    deliver: Callable[[Reply], None]
    ended: threading.Event = field(default_factory=threading.Event)

    def receive(self, reply: Reply) -> None:
        """Deliver a reply that has arrived from the actor."""
        self.deliver(reply)
        if isinstance(reply, Exited | Lost):
            self.ended.set()

    def send(self, request: Request) -> None:
        self.link.call("send", self.number, request)

    def close(self, *, at_once: bool) -> None:
        self.link.call("close", self.number, at_once=at_once)

    def wait(self) -> None:
        self.ended.wait(_WAIT_SECONDS)
