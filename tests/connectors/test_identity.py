"""The digest of a model's parameters, and the key that engines agree on for them."""

import copy
import os
import time

import pytest
import torch
from torch import nn

from kvtide.core.coordinator.key_state import MAX_MODEL_KEYS, KeyStates
from kvtide.core.protocol.epochs import Epochs
from kvtide_service.connectors.files import weights_digest
from kvtide_service.connectors.identity import Identity, KeyContext
from kvtide_service.connectors.parameters import ROW_WORDS, parameters_digest


def model():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(700, 900), nn.Linear(3, 5).bfloat16(), nn.Linear(3, 5).bfloat16())
    layers[0].register_buffer("_k_scale", torch.tensor(1.0))
    layers[0].register_buffer("cos_sin_cache", torch.zeros(8))
    layers[0]._v_scale_float, layers[0].W_UK_T = 1.0, torch.ones(4, 6).t()
    layers[1].odd = nn.Parameter(torch.arange(8, dtype=torch.uint8)[1:], requires_grad=False)
    return layers


def swap(one, other):
    kept = one.clone()
    one.copy_(other), other.copy_(kept)


CHANGES = {
    "one bit": lambda layers: layers[0].weight.view(torch.int32)[899, 699].bitwise_xor_(1),
    "two signs": lambda layers: layers[0].weight[0, :2].neg_(),
    "two values trade places": lambda layers: swap(*layers[0].weight[5, 3:5]),
    "two rows of the digest do": lambda layers: swap(*layers[0].weight.view(-1)[: 2 * ROW_WORDS].chunk(2)),
    "two layers do": lambda layers: swap(layers[1].weight, layers[2].weight),
    "a last odd byte": lambda layers: layers[1].odd[-1].add_(1),
    "a KV scale": lambda layers: layers[0]._k_scale.fill_(2),
    "a KV scale on the host": lambda layers: setattr(layers[0], "_v_scale_float", 2.0),
    "a derived projection": lambda layers: layers[0].W_UK_T[1, 2].add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_digest_follows_whatever_changes_kv(change):
    layers = model()
    before = parameters_digest([layers])
    with torch.no_grad():
        CHANGES[change](layers)
    assert before == parameters_digest([model()]) != parameters_digest([layers])


def test_the_digest_ignores_scratch_space_and_is_unknown_without_data():
    layers = model()
    before = parameters_digest([layers])
    layers[0].cos_sin_cache = torch.ones(64)
    assert parameters_digest([layers]) == before != parameters_digest([layers, layers])
    assert parameters_digest([copy.deepcopy(layers).to("meta")]) is parameters_digest([nn.ReLU()]) is None


class LinearBase(nn.Linear):
    """Named as the engines name theirs."""


@pytest.mark.parametrize("left", [None, nn.Parameter(torch.empty(0))])
def test_the_digest_is_unknown_if_a_kernel_keeps_a_layers_weights_to_itself(left):
    layers = nn.ModuleDict({"kv_b_proj": LinearBase(2, 2), "o_proj": LinearBase(2, 2)})
    layers.kv_b_proj.weight = left
    assert parameters_digest([layers])
    layers.o_proj.weight = left
    assert parameters_digest([layers]) is None


@pytest.mark.gpu
def test_the_digest_is_the_same_on_a_gpu():
    assert parameters_digest([model().cuda()]) == parameters_digest([model()])


class Service:
    def __init__(self):
        self.key_states = KeyStates(Epochs([""], 1), {}, 1, b"")

    def key(self, identity):
        self.key_states.claim(*identity.claim(KeyContext.of(self.key_states.next())))
        return identity.key(KeyContext.of(self.key_states.next()))


@pytest.mark.parametrize("restarted_first", [False, True])
def test_an_engine_that_is_updated_in_place_shares_with_one_that_starts_from_the_new_files(restarted_first):
    service, updated = Service(), Identity(b"settings", b"old files", b"old")
    assert service.key(updated) == b"old files"
    assert not updated.update(b"old") and updated.update(b"new")
    engines = updated, Identity(b"settings", b"new files", b"new")
    (key,) = set(map(service.key, engines[::-1] if restarted_first else engines))
    assert key not in (b"old files", service.key(Identity(b"other settings", None, b"new")))
    assert (key == b"new files") == restarted_first
    assert updated.update(b"old") and service.key(updated) == b"old files"


def test_an_engine_whose_parameters_are_unknown_stops_sharing_at_each_sign_of_a_change():
    identity, key_context = Identity(b"settings", b"files", None), KeyContext.of(Service().key_states.next())
    keys = [identity.key(key_context)] + [identity.update(None) and identity.key(key_context) for _ in range(2)]
    assert keys[0] == b"files" and len(set(keys)) == 3 and identity.claim(key_context) is None


def test_the_list_of_model_keys_is_bounded():
    key_states = Service().key_states
    for number in range(2 * MAX_MODEL_KEYS):
        key_states.claim(b"%d" % number, b"key")
    assert len(key_states.next().model_keys) == MAX_MODEL_KEYS


@pytest.mark.parametrize("change", ["write", "link"])
def test_files_that_change_while_an_engine_starts_do_not_name_its_weights(tmp_path, change):
    for version in "ab":
        (tmp_path / version).mkdir()
        (tmp_path / version / "model.safetensors").write_text(version)
    (current := tmp_path / "current").symlink_to("a")
    started_s = time.time()
    assert weights_digest(str(current), None, "", started_s)
    time.sleep(0.02)  # the clock of a file system moves in ticks
    if change == "write":
        (current / "model.safetensors").write_text("b")
        os.utime(current / "model.safetensors", (0, 0))
    else:
        current.unlink(), current.symlink_to("b")
    assert weights_digest(str(current), None, "", started_s) is None
