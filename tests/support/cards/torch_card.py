"""A simulated card for PyTorch's CPU build, in the test's own process.

The numbers are real. A tensor "on the card" is marked, and these rules are enforced:
- An operation cannot mix the card's tensors with the host's.
- A stream may use another stream's tensor only after `wait_stream` and `record_stream`.
- The target of a non-blocking copy holds NaN until the copy's event has been awaited.
"""

import threading
from contextlib import contextmanager
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_BOOKKEEPING = ("__get__", "__set__", "_parse_to", "_has_compatible_shallow_copy_type")


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def record_stream(self, stream):
        vars(self).setdefault("recorded_streams", []).append(stream)


class Stream:
    def __init__(self):
        self.operations = 0
        self.awaited = {}  # For each other stream, how many of its operations have been awaited.
        self.copies = []

    def wait_stream(self, other):
        self.awaited[other] = other.operations


class Event:
    def __init__(self, card, **_options):
        self._card = card
        self.copies = []

    def record(self, stream):
        self.copies = stream.copies = [copy for copy in stream.copies if not copy.is_done]

    def synchronize(self):
        self._card.finish_computing()
        for copy in list(self.copies):
            copy.complete()


class DelayedCopy:
    def __init__(self, target, source):
        self._target = target.numpy()
        self._values = source.numpy().copy()
        self.is_done = False
        target.fill_(torch.nan if target.is_floating_point() else -1)

    def complete(self):
        if not self.is_done:
            self._target[...] = self._values
            self.is_done = True


def is_on_card(tensor):
    return isinstance(tensor, OnCard) or "origin" in vars(tensor)


def names_card(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class Card(TorchFunctionMode):
    """`uploads` has the shape of each asynchronous upload, and `overlaps` counts those uploads that
    began before the previous batch's result had been awaited."""

    def __init__(self, max_bytes, is_slow):
        super().__init__()
        self.max_bytes = max_bytes
        self.streams = [Stream()]
        self.uploads = []
        self.overlaps = 0
        self._is_slow = is_slow
        self._uploading_thread = threading.current_thread()
        self._has_overlapped = threading.Event()

    def finish_computing(self):
        """Keep a slow card busy until another upload begins, or for a few seconds at most.

        Otherwise the order of the threads would decide whether any upload overlaps.
        """
        if self._is_slow and threading.current_thread() is not self._uploading_thread:
            self._has_overlapped.wait(timeout=5)

    @contextmanager
    def using(self, stream):
        self.streams.append(stream)
        try:
            yield
        finally:
            self.streams.pop()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name in _BOOKKEEPING:
            return self._keep_books(function, name, args, kwargs)
        is_pinned = kwargs.pop("pin_memory", False)
        values = tree_leaves((args, kwargs))
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        on_card = list(filter(is_on_card, tensors))
        for tensor in on_card:
            self._check_stream(tensor, name)
        if name == "copy_" and on_card and not is_on_card(args[0]):
            return self._download(*args, **kwargs)
        if name == "numpy" and on_card and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        on_host = [tensor for tensor in tensors if tensor.ndim and not is_on_card(tensor)]
        if on_card and on_host and name != "copy_":
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")

        args = ["cpu" if names_card(value) else value for value in args]
        kwargs = {key: "cpu" if names_card(value) else value for key, value in kwargs.items()}
        result = function(*args, **kwargs)
        if is_pinned:
            result.is_simulated_pinned = True
        moves_to_card = any(map(names_card, values))
        if moves_to_card and on_host and result is on_host[0]:
            self._note_upload(result, **kwargs)
            result = result.detach().clone()
        if name == "cpu":
            return result.as_subclass(torch.Tensor)
        if moves_to_card or on_card:
            return tree_map_only(torch.Tensor, self._put_on_card, result)
        return result

    def _keep_books(self, function, name, args, kwargs):
        if name == "__set__" and isinstance(args[1], OnCard):  # Module.to sets a weight's data.
            self._put_on_card(args[0])
        if name == "__get__" and function.__self__ is torch.Tensor.device and is_on_card(args[0]):
            return torch.device("cuda", 0)
        return function(*args, **kwargs)

    def _put_on_card(self, tensor):
        if tensor.untyped_storage().nbytes() > self.max_bytes:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate too much")
        stream = self.streams[-1]
        stream.operations += 1
        if type(tensor) is torch.Tensor:
            tensor.__class__ = OnCard
        vars(tensor).setdefault("origin", (stream, stream.operations))
        return tensor

    def _check_stream(self, tensor, name):
        current = self.streams[-1]
        stream, operation = vars(tensor).get("origin", (current, 0))
        if stream is not current:
            assert current.awaited.get(stream, 0) >= operation, f"{name} did not wait for a copy"
            assert current in vars(tensor).get("recorded_streams", ()), f"{name} was not recorded"

    def _note_upload(self, tensor, *, non_blocking=False, **_options):
        if non_blocking and vars(tensor).get("is_simulated_pinned"):
            self.uploads.append(tuple(tensor.shape))
            if any(not copy.is_done for copy in self.streams[0].copies):
                self.overlaps += 1
                self._has_overlapped.set()

    def _download(self, target, source, *, non_blocking=False):
        copy = DelayedCopy(target, source)
        if non_blocking and vars(target).get("is_simulated_pinned"):
            self.streams[-1].copies.append(copy)
        else:
            copy.complete()
        return target


@contextmanager
def installed(monkeypatch, max_bytes=1 << 60, *, is_slow=False):
    """Provide the card. A tensor with more than `max_bytes` runs it out of memory."""
    card = Card(max_bytes, is_slow)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "Event", partial(Event, card))
    monkeypatch.setattr(torch.cuda, "stream", card.using)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: card.streams[-1])
    with card:
        yield card
