"""The cache on disk stays within its size, and whole."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from flowcore.backends import store

NAMES = [f"{digit * 64}.o" for digit in "01234"]
"""Writing the first one trims the cache."""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOW_CACHE", str(tmp_path))
    return tmp_path


def test_the_files_unused_for_longest_go_and_a_user_s_stay(folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 25_000)
    killed_draft = f"{NAMES[1]}.{'a' * 16}"
    for age, name in enumerate(["mine.o", killed_draft, *NAMES[1:]]):
        store.write(name, bytes(10_000))
        os.utime(folder / name, (age, age))
    assert store.read(NAMES[1]) == bytes(10_000)
    assert len(os.listdir(folder)) == 6
    store.write(NAMES[0], b"new")
    assert sorted(os.listdir(folder)) == [NAMES[0], NAMES[1], NAMES[4], "mine.o"]


def test_a_read_only_or_full_disk_still_serves_what_it_has(folder, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    store.write(NAMES[1], b"old")
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: refuse(path.open("wb").close()))
    store.write(NAMES[1], b"new")
    assert (store.read(NAMES[1]), os.listdir(folder)) == (b"old", [NAMES[1]])


def test_writers_that_share_it_and_trim_it_get_whole_files_or_none(folder, monkeypatch):
    def use(name):
        store.write(name, name.encode() * 100)
        return store.read(name) in (None, name.encode() * 100)

    monkeypatch.setattr(store, "MAX_BYTES", 15_000)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, NAMES * 40))
    assert set() < set(os.listdir(folder)) <= set(NAMES)
