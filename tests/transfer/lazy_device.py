"""A GPU for CPU tensors. Nothing runs until a thread waits for it, and then in the worst order that events allow."""

import ctypes
import random
import threading
from collections import deque

import torch


class LazyEvent:
    def __init__(self, stream):
        self.stream = stream
        self.passed = False

    def mark(self):
        self.passed = True

    def synchronize(self):
        self.stream.device.run_until(self)


class LazyStream:
    def __init__(self, device):
        self.device = device
        self.work = deque()  # functions to call, and events to wait for

    def allocate(self, size_bytes):
        return torch.zeros(size_bytes, dtype=torch.uint8)

    def allocate_on_host(self, size_bytes):
        self.device.buffers.append(buffer := self.allocate(size_bytes).fill_(1))
        return buffer

    def upload(self, table, numbers):
        source = torch.tensor(numbers)
        self.launch(lambda: table[: len(source)].copy_(source))

    def launch(self, kernel):
        with self.device.lock:
            self.work.append(kernel)

    def copy(self, targets, sources, sizes):
        batch = list(zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True))
        for target, source, size in batch:
            if size <= 0 or not (self.device.is_pinned(target, size) or self.device.is_pinned(source, size)):
                raise RuntimeError("a copy is not within one registered range")
        self.device.batches.append(sizes.tolist())
        self.launch(lambda: [ctypes.memmove(*each) for each in reversed(batch)])

    def record(self):
        event = LazyEvent(self)
        self.launch(event.mark)
        return event

    def wait(self, event):
        self.launch(event)

    def synchronize(self):
        self.record().synchronize()

    def blocker(self):
        head = self.work[0]
        return head.stream if isinstance(head, LazyEvent) and not head.passed else None

    def step(self):
        head = self.work.popleft()
        if not isinstance(head, LazyEvent):
            head()


class LazyDevice:
    """`eagerness` is the chance that, at each step, a stream that nobody waits for runs ahead. Compute never does."""

    def __init__(self, eagerness):
        self.lock = threading.RLock()  # also keeps Triton's interpreter, which patches globals, to one thread
        self.compute = LazyStream(self)
        self.streams = []
        self.pinned = {}
        self.buffers = []  # pinned from the start
        self.batches = []
        self._eagerness = eagerness
        self._random = random.Random(0)

    def stream(self):
        self.streams.append(LazyStream(self))
        return self.streams[-1]

    def fence(self):
        return self.compute.record()

    def register(self, address, size_bytes):
        self.pinned[address] = size_bytes
        return address

    def unregister(self, address):
        del self.pinned[address]

    def is_pinned(self, address, size):
        ranges = self.pinned | {buffer.data_ptr(): len(buffer) for buffer in self.buffers}
        return any(start <= address and address + size <= start + n for start, n in ranges.items())

    def run_until(self, event):
        with self.lock:
            while not event.passed:
                needed = event.stream
                while blocker := needed.blocker():
                    needed = blocker
                others = [s for s in self.streams if s is not needed and s.work and not s.blocker()]
                ahead = others and self._random.random() < self._eagerness
                (self._random.choice(others) if ahead else needed).step()
