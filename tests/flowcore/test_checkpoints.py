import errno
import json
import math
import os
import pickle
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import flowcore as flow
from flowcore import checkpoints, nn, optim
from tests.flowcore.support import eager_step


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def through(path, value, **options):
    flow.save(value, path)
    return flow.load(str(path), **options)


def described(value):
    if isinstance(value, dict):
        return {key: described(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(described, value))
    if isinstance(value, flow.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, np.asarray(value).tobytes()
    return value


keys = st.sampled_from(["a", "a.a", "", "0", 0, 1, "0.a", "é", "__metadata__", "dict"])
arrays = st.builds(
    lambda shape, dtype: np.arange(math.prod(shape)).reshape(shape).astype(dtype).T,
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([*flow.dtypes.COMPUTED, flow.float16, flow.bfloat16]),
)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | keys | arrays | arrays.map(flow.as_tensor)
trees = st.recursive(leaves, lambda x: st.lists(x) | st.lists(x).map(tuple) | st.dictionaries(keys, x), max_leaves=12)


@settings(max_examples=150)
@given(trees)
def test_any_tree_comes_back(tmp_path_factory, tree):
    assert repr(described(through(tmp_path_factory.getbasetemp() / "tree", tree))) == repr(described(tree))


def test_views_come_back_as_their_values_and_tied_tensors_stay_tied(path):
    base = flow.arange(12.0).reshape(3, 4)
    saved = {"a": base, "tied": base.detach(), "part": base[1:, ::2], "wide": base[0].expand(2, 4), "t": base.T}
    loaded = through(path, saved)
    assert described(loaded) == described(saved)
    assert safetensors.numpy.load_file(path).keys() == saved.keys()
    loaded["a"].zero_()
    assert (loaded["tied"].sum().item(), loaded["t"].sum().item()) == (0, 66)


def test_bfloat16_loads_in_a_process_that_has_not_used_it(path):
    flow.save(flow.ones(2, dtype=flow.bfloat16), path)
    script = "import sys, flowcore; print(flowcore.load(sys.argv[1]).dtype)"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "bfloat16\n"


def test_numpy_values_and_random_states(path):
    np.random.set_state(through(path, state := np.random.get_state()))
    assert described(np.random.get_state()) == described(state)
    loaded = through(path, {np.int64(3): np.float32(0.5), "swapped": np.arange(3, dtype=">i4")})
    assert (loaded[3], loaded["swapped"].tolist()) == (0.5, [0, 1, 2])


def test_a_state_dict_is_a_plain_safetensors_file_both_ways(path):
    state = nn.Sequential(nn.Linear(2, 3)).state_dict()
    flow.save(state, path)
    theirs = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(theirs, path, {"format": "pt"})
    assert described(flow.load(path)) == described(state)


def test_training_resumes_exactly(path):
    def start():
        model = nn.Linear(4, 3)
        optimizer = optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer, "schedule": optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)}

    def train(run):
        for _ in range(3):
            eager_step(run["model"], run["optimizer"], np.eye(4, dtype=np.float32), np.array([0, 1, 2, 1]))
            run["schedule"].step()
        return {name: part.state_dict() for name, part in run.items()}

    first, second = start(), start()
    for name, state in through(path, train(first)).items():
        second[name].load_state_dict(state)
    assert described(train(second)) == described(train(first))


def test_tensors_return_to_their_devices(path, gpu, monkeypatch):
    saved = [nn.Parameter(flow.ones(2, device="cuda")), flow.ones(2)]
    for location, expected in [(None, "cuda cpu"), ("cpu", "cpu cpu"), ({"cpu": "cuda"}, "cuda cuda")]:
        loaded = through(path, saved, map_location=location)
        assert [x.device.type for x in loaded] == expected.split()
        assert [(x.tolist(), x.requires_grad) for x in loaded] == [([1, 1], True), ([1, 1], False)]
    with monkeypatch.context() as patch:
        patch.setattr(flow.cuda, "is_available", lambda: False)
        with pytest.raises(RuntimeError, match="map_location='cpu'"):
            flow.load(path)


def test_a_full_disk_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    flow.save("old", path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space.*{path.name}"):
        flow.save("new", path)
    assert (flow.load(path), list(path.parent.iterdir())) == ("old", [path])


def test_saving_again_keeps_a_link_and_the_permissions(path):
    flow.save(1, path)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    flow.save(2, link)
    assert (flow.load(path), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o600)


def test_damage_anywhere_is_noticed(path):
    flow.save({"weight": flow.ones(3), "epoch": 12}, path)
    whole = path.read_bytes()
    cuts = [whole[:size] for size in range(len(whole))]
    flips = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    # Without its mark it is a sound safetensors file from elsewhere.
    for content in cuts + [flip for flip in flips if b"flowcore" in flip]:
        path.write_bytes(content)
        with pytest.raises((ValueError, RuntimeError), match=r"run\.safetensors (is damaged|has format)"):
            flow.load(path)


def test_a_later_format_and_a_pickle_are_refused(path):
    safetensors.numpy.save_file({}, path, {"flowcore": json.dumps({"version": checkpoints.VERSION + 1})})
    with pytest.raises(RuntimeError, match="upgrade flowcore"):
        flow.load(path)
    path.write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(ValueError, match=r"flow\.save\(torch\.load"):
        flow.load(path)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda path: flow.save({"a": [nn.ReLU()]}, path), TypeError, r"obj\['a'\]\[0\] is a ReLU.*state_dict"),
        (lambda path: flow.save({(1, 2): 3}, path), TypeError, r"the key \(1, 2\)"),
        (lambda path: flow.save(np.array(["a"]), path), TypeError, "an array of <U1"),
        (lambda path: flow.save(np.zeros(1, ml_dtypes.int4), path), ValueError, "cannot hold this"),
        (lambda path: flow.save(path, {}), TypeError, "expected the path"),
        (lambda path: flow.save(1, path / "file"), FileNotFoundError, "the folder"),
        (lambda path: flow.save(1, path.parent), OSError, "not a file"),
        (lambda path: flow.load(path), FileNotFoundError, "run.safetensors"),
    ],
)
def test_mistakes_are_named_and_leave_no_file(mistake, error, message, path):
    with pytest.raises(error, match=message):
        mistake(path)
    assert not list(path.parent.iterdir())


def test_fuzzed_metadata_loads_or_names_the_file(tmp_path):
    path, draws = tmp_path / "fuzzed", random.Random(0)
    flow.save({"a": flow.ones(2), "b": [1, (np.ones(2), None)], "i": flow.arange(2)}, path)
    arrays, note = safetensors.numpy.load_file(path), safetensors.safe_open(path, "numpy").metadata()["flowcore"]
    junk = [None, 1, True, "x", [], {}, ["dict", 1], ["dict", [[], 1]], ["array", []], ["tensor", "i", "cpu", True]]

    def mutated(part):
        if draws.random() < 0.1:
            return draws.choice(junk)
        if isinstance(part, dict):
            return {key: mutated(child) for key, child in part.items()}
        return list(map(mutated, part)) if isinstance(part, list) else part

    notes = [mutated(json.loads(note)) for _ in range(200)]
    for each in notes[::2]:
        if isinstance(each, dict) and each:
            each["crc32"] = flow.checkpoints._checksum(each["tree"], arrays)
    messages = []
    for text in ["[" * 100_000, *map(json.dumps, notes)]:
        safetensors.numpy.save_file(arrays, path, {"flowcore": text})
        try:
            flow.load(path)
        except (ValueError, RuntimeError) as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert all(message.startswith(f"load: {path}") for message in messages)


def test_eight_bit_floats_are_refused_by_name(path):
    header = b'{"x":{"dtype":"F8_E4M3","shape":[1],"data_offsets":[0,1]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(NotImplementedError, match="holds F8_E4M3"):
        flow.load(path)
