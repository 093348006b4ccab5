"""The real coordinator, rank, host tier, mover and engine, in one process."""

import itertools
from concurrent.futures import Future
from functools import partial

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.coordinator.config import CoordinatorConfig
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.keys import root_key
from kvtide.core.protocol.host import COORDINATOR
from kvtide.core.protocol.request import new_request
from kvtide.core.rank.scheduler import Rank
from kvtide.engines.hf import TransformersEngine
from kvtide.engines.runner import Runner
from kvtide.library.local import LocalHost
from kvtide.memory.pool import Pool
from kvtide.ops.effects import apply_effect
from kvtide.sim.audit import audit_host, audit_rank


class Postponing:
    """A mover that starts each copy only after so many polls, and waits for it then, so that runs repeat exactly."""

    def __init__(self, mover, polls):
        self.mover, self.polls, self.waiting = mover, polls, {}

    def submit(self, copy):
        self.waiting[copy.id] = [self.polls, copy]

    def busy(self, copy_id):
        return copy_id in self.waiting

    def poll(self):
        reports = []
        for entry in list(self.waiting.values()):
            entry[0] -= 1
            if entry[0] <= 0:
                self.mover.submit(self.waiting.pop(entry[1].id)[1])
                while self.mover.busy(entry[1].id):
                    reports += self.mover.poll()
        return reports


def at_once(job):
    """In place of the thread that commits slabs, for the same reason."""
    (future := Future()).set_result(job.run())
    return future


class Hosted:
    def __init__(self, model, layout, pool_bytes, host_bytes=0, postpone=1, **settings):
        self.config, self.host_bytes = RankConfig(layout, pool_bytes, **settings), host_bytes
        self.rank = Rank(self.config, 1)
        self.pool, self.engine, self.runner = self.equip(model)
        self.host = LocalHost(self.runner, self.pool, host_bytes)
        self.host.drain()
        self.host._threads.submit = at_once
        self.runner.mover = Postponing(self.runner.mover, postpone)
        self.coordinator = Coordinator(CoordinatorConfig(100), 1)
        self.model = self.coordinator.serve("model", self.config.footprint)
        self.coordinator.add_host("node", self.host.tier.incarnation)
        self.host.host_driver.connect(COORDINATOR, lambda reports: self.coordinator.handle("node", *reports, 0.0))
        self.coordinator.add_rank(self.model, 0, 1, "node", self.config.max_tokens)
        self.entries, self.notices = [], []
        self.on_step = lambda: None

    def equip(self, model):
        pool = Pool(self.config.layout, self.config.geometry.size_bytes, model.device)
        pool.bytes.fill_(0xFF)  # NaN in every format
        engine = TransformersEngine(model, pool)
        return pool, engine, Runner(self.rank, partial(apply_effect, engine.kv))

    def run(self, batch):
        return self.runner.run(batch, self.engine.forward) if batch else []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.host.close()

    def generate(self, prompts, new, *, meddle=False, **fields):
        """With `meddle`, sequences are also suspended now and then, so that some are, however admission decides."""
        coordinator, rank, size = self.coordinator, self.rank, self.config.layout.block_size
        self.entries = []
        for prompt in prompts:
            tokens = np.array(prompt, np.uint32)
            request = new_request(next(coordinator.handles), tokens, new, root_key(b""), size, reuse=True)
            self.entries.append(RequestState(request._replace(**fields), 0.0))
            assert self.model.submit(self.entries[-1]) is None
        outputs, idle = {entry.handle: [] for entry in self.entries}, 0
        self.logprobs = dict.fromkeys(outputs, b"")
        turns = itertools.cycle(range(17))
        while self.model.entries:
            if meddle:
                self._meddle(next(turns))
            messages, notices, _ = coordinator.poll(0.0)
            self.notices += notices
            for _, message in messages:
                rank.handle(message)
            idle += 1
            assert idle < 1000, "nothing moves"
            actions = self.host.plan()
            if actions.report:
                coordinator.handle(0, actions.report, 0.0)
            for handles, counts, tokens, logprobs in self.run(actions.batch):
                for handle, data in logprobs or ():
                    self.logprobs[handle] += data
                for handle, token in zip(handles.repeat(counts), tokens.tolist(), strict=True):
                    outputs[handle].append(token)
            if actions.batch:
                idle = 0
                self.on_step()
            audit_rank(rank)
            audit_host(self.host.tier.slots, self.host_bytes)
        self.notices += coordinator.poll(0.0).notices
        return list(outputs.values())

    def _meddle(self, turn):
        entries = list(self.model.entries.values())
        if turn == 12 and (running := [entry for entry in entries if entry.state == "running"]):
            self.model.pause(running[-1].handle)
        for entry in entries:
            if turn == 0 and entry.pause:
                self.model.resume(entry.handle)
