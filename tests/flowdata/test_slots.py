import socket

import numpy as np
import pytest

from flowdata import DataLoader, default_collate
from tests.flowdata.fixtures import Calls, frozen, mapped_slots, run_python


def filled(size):
    return Calls(size, lambda index: np.full((100, 90), index))


@pytest.mark.parametrize(
    "collate_fn",
    [
        None,
        list,
        lambda rows: default_collate(rows).T,
        lambda rows: default_collate(rows)[:, ::2],
        lambda rows: rows[0].tolist() * 9,
    ],
)
def test_large_batches_cross_unchanged(collate_fn):
    expected = frozen(DataLoader(filled(7), 2, collate_fn=collate_fn))
    assert frozen(DataLoader(filled(7), 2, collate_fn=collate_fn, num_workers=2)) == expected


def test_a_view_keeps_its_slot_and_batches_are_writable():
    views = []
    for batch in DataLoader(filled(60), 2, num_workers=1):
        batch += 1
        views.append(batch[1, 3:5].T)
    assert [set(view.flat) for view in views] == [{index + 1} for index in range(1, 60, 2)]


def test_slots_are_reused_even_as_batches_grow(no_leftovers):
    before = mapped_slots()
    loader = DataLoader(Calls(200, lambda index: np.full(9000 + 200 * index, index)), num_workers=2)
    counts = [mapped_slots() - before for index, batch in enumerate(loader) if (batch == index).all()]
    assert len(counts) == 200
    assert 1 <= max(counts) <= 16


def test_slots_do_not_need_a_python_that_was_built_with_memfd(no_leftovers, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    before = mapped_slots()
    assert all(mapped_slots() > before for _ in DataLoader(filled(4), 2, num_workers=1))


def test_a_default_socket_timeout_does_no_harm():
    socket.setdefaulttimeout(0.001)
    try:
        assert frozen(DataLoader(filled(20), 2, num_workers=2)) == frozen(DataLoader(filled(20), 2))
    finally:
        socket.setdefaulttimeout(None)


def test_thousands_of_kept_batches_under_a_low_file_limit():
    output = run_python("""
        import resource, numpy as np
        from flowdata import DataLoader
        from tests.flowdata.fixtures import Calls, mapped_slots
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        loader = DataLoader(Calls(1000, lambda index: np.full(8400, index)), num_workers=2)
        kept = [batch for _ in range(3) for batch in loader]
        print(sum((batch == i % 1000).all() for i, batch in enumerate(kept)), mapped_slots() > 128)
    """)
    assert output == "3000 True\n"


def test_the_epoch_finishes_when_shared_memory_runs_out():
    # A limit on file size refuses slots the way a full memory file system does.
    output = run_python("""
        import resource, numpy as np
        from flowdata import DataLoader
        from tests.flowdata.fixtures import Calls, mapped_slots
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        kept = list(DataLoader(Calls(20, lambda index: np.full(100_000, index)), num_workers=2))
        print(sum((batch == i).all() for i, batch in enumerate(kept)), mapped_slots())
    """)
    assert output == "20 0\n"


@pytest.mark.parametrize("workers", ["none", "fresh", "persistent"])
def test_nothing_accumulates_over_100_epochs(workers):
    output = run_python(
        """
        import gc, multiprocessing, os, sys, numpy as np
        from flowdata import DataLoader
        from tests.flowdata.fixtures import Calls, mapped_slots, wait_for_retired_workers
        gc.disable()  # Everything must be freed at once, not by a later collection.
        workers = sys.argv[1]
        options = {"num_workers": int(workers != "none"), "persistent_workers": workers == "persistent"}
        loader = DataLoader(Calls(8, lambda index: np.full(20_000, index)), 2, True, **options)
        for epoch in range(110):
            assert sum(batch[:, 0].sum() for batch in loader) == 28
            if epoch in (9, 109):
                wait_for_retired_workers()
                pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
                pages = sum(int(open(f"/proc/{pid}/statm").read().split()[1]) for pid in pids)
                print(len(os.listdir("/proc/self/fd")), mapped_slots(), pages * os.sysconf("SC_PAGESIZE"))
        """,
        workers,
    )
    early, late = np.array([line.split() for line in output.splitlines()], int)
    descriptors, slots, memory = late - early
    assert descriptors == 0
    assert slots <= 2
    assert memory < 4e6  # One leaked batch an epoch would be 32 MB.
