"""Lets vLLM's own offloading run on a CPU. Its scheduler and manager stay, and torch stands in for its CUDA copies."""

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class Copier(OffloadingWorker):
    """Every copy has ended when it is submitted, which is the best case for vLLM."""

    def __init__(self, caches, chunks):
        self._device = [cache.tensor for cache in caches.tensors]
        self._host = [tensor.new_zeros(chunks, *tensor.shape[1:]) for tensor in self._device]
        self._finished = []

    def submit_store(self, job_id, src_spec, dst_spec):
        return self._copy(job_id, self._device, src_spec.block_ids, self._host, dst_spec.chunk_ids)

    def submit_load(self, job_id, src_spec, dst_spec, expedited=False):
        return self._copy(job_id, self._host, src_spec.chunk_ids, self._device, dst_spec.block_ids)

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass

    def _copy(self, job_id, sources, source_ids, targets, target_ids):
        for source, target in zip(sources, targets, strict=True):
            target[torch.as_tensor(target_ids).long()] = source[torch.as_tensor(source_ids).long()]
        self._finished.append(TransferResult(job_id, success=True))
        return True


class Spec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        self._worker = self._worker or Copier(kv_caches, self.num_chunks)
        return self._worker
