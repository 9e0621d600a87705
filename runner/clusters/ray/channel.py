"""The run's end of the workers behind one Ray actor."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import ray

from gpushard.base import IncompleteError
from gpushard.runner.messages import Exited, Launch, Lost, Reply, Request, Setup

_WAIT_SECONDS = 10


class Link:
    """Calls go out in order on one thread and replies come in on another, so none blocks."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._calls = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._channels: dict[int, RayChannel] = {}
        self._lost: Lost | None = None
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def launch(self, setup: Setup | Launch, deliver: Callable[[Reply], None]) -> "RayChannel":
        channel = RayChannel(self, setup.number, deliver)
        with self._lock:
            if self._lost:
                channel.receive(self._lost)
            else:
                self._channels[setup.number] = channel
        self.call("launch", setup)
        return channel

    def address(self) -> str:
        try:
            return str(ray.get(self._actor.address.remote()))
        except ray.exceptions.RayError as error:
            raise IncompleteError(
                "A node of the Ray cluster is lost. Repeat the command."
            ) from error

    def call(self, method: str, *arguments: object) -> None:
        def make() -> None:
            try:
                ray.get(getattr(self._actor, method).remote(*arguments))
            except ray.exceptions.RayError as error:
                self._lose(error)

        self._calls.submit(make)

    def end(self) -> None:
        ray.kill(self._actor)
        self._listener.join(_WAIT_SECONDS)
        self._calls.shutdown(cancel_futures=True)

    def _listen(self) -> None:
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
            self._lose(error)

    def _lose(self, error: Exception) -> None:
        cause = getattr(error, "cause", None)
        with self._lock:
            self._lost = self._lost or Lost(str(cause or "its node or its Ray actor is gone"))
            while self._channels:
                self._channels.popitem()[1].receive(self._lost)
        ray.kill(self._actor)  # so that no worker goes on unheard


@dataclass(frozen=True)
class RayChannel:
    link: Link
    number: int
    deliver: Callable[[Reply], None]
    ended: threading.Event = field(default_factory=threading.Event)

    def receive(self, reply: Reply) -> None:
        self.deliver(reply)
        if isinstance(reply, Exited | Lost):
            self.ended.set()

    def send(self, request: Request) -> None:
        self.link.call("send", self.number, request)

    def close(self, *, at_once: bool) -> None:
        self.link.call("close", self.number, at_once)

    def wait(self) -> None:
        self.ended.wait(_WAIT_SECONDS)
