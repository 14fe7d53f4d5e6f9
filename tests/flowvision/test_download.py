"""Downloads, against a loopback server that misbehaves on request."""

import errno
import gzip
import os
import shutil
import signal
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from flowvision import datasets
from flowvision.datasets import CIFAR10, KMNIST, DatasetError, FashionMNIST, FashionMNISTSample, download
from tests.conftest import need
from tests.flowdata.fixtures import start_python
from tests.mirror import FILES, IDX_FILES, archive_of, cifar_files, cifar_split, resources, serving

ARCHIVE = "cifar-10-python.tar.gz"
THIRD = len(FILES[ARCHIVE]) // 3 + 1
UNPACKED = sorted(cifar_files(10, binary=False))

# With `fatal`, the process kills itself at that call of the functions that put files in place.
CHILD = """
    import itertools, os, signal, sys
    from flowvision.datasets import CIFAR10

    root, mirror, sha256, fatal = sys.argv[1:]
    CIFAR10.mirrors = [mirror]
    CIFAR10.resources = [CIFAR10.resources[0]._replace(sha256=sha256), CIFAR10.resources[1]]
    calls = itertools.count(1)

    def audit(event, arguments):
        if event in ("os.rename", "os.remove") and root in str(arguments[0]) and next(calls) == int(fatal):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    print(len(CIFAR10(root, download=True)))
"""


def start_child(root, url, fatal=0):
    return start_python(CHILD, str(root), url, CIFAR10.resources[0].sha256, str(fatal))


def files_in(root):
    paths = [path for path in root.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return sorted(path.relative_to(root).as_posix() for path in paths)


def ways_asked(mirror):
    return [path.split("/")[1] for path in mirror.requests]


def check_download(mirror, root, *ways, **options):
    CIFAR10.mirrors[:] = [way if "://" in way else f"{mirror.url}/{way}/" for way in ways]
    np.testing.assert_array_equal(CIFAR10(root, download=True, **options).data, cifar_split(10, True)[0])
    assert files_in(root) == UNPACKED


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(download, "TIMEOUTS", (5, 0.5))
    monkeypatch.setattr(download, "CRAWL_SECONDS", 0.05)
    monkeypatch.setattr(download, "CRAWL_SPEED", 1_000_000)


def test_no_test_can_reach_a_real_mirror():
    assert [name for name in datasets.__all__ if getattr(getattr(datasets, name), "mirrors", [])] == []


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST", "KMNIST"])
def test_a_download_leaves_torchvisions_layout_and_happens_once(name, mirror, tmp_path):
    for train in True, False, True:
        dataset = getattr(datasets, name)(tmp_path, train, download=True)
    assert (dataset.data == FashionMNISTSample().data).all()
    assert files_in(tmp_path) == [f"{name}/raw/{file.removesuffix('.gz')}" for file in IDX_FILES]
    assert len(mirror.requests) == 4


def test_only_missing_files_are_fetched_and_from_the_users_mirror_first(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOW_MIRROR", f"{mirror.url}/encoded/")
    monkeypatch.setenv("FLOW_DATA", str(tmp_path))
    (folder := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    *present, absent = IDX_FILES
    for name in present:
        (folder / name).write_bytes(gzip.compress(gzip.decompress(FILES[name]), 1))
    assert len(FashionMNIST(download=True)) == 6000
    assert mirror.requests == [f"/encoded/FashionMNIST/{absent}"]


@pytest.mark.parametrize("source", ["busy", "busy/", f"busy/{ARCHIVE}"])
def test_mirrors_are_asked_in_order(source, mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOW_MIRROR", f"{mirror.url}/missing")
    check_download(mirror, tmp_path, "html", f"{mirror.url}/good/?a=1", "wrong", source_url=f"{mirror.url}/{source}")
    own = [f"/{way}/cifar-10-{kind}.tar.gz" for way in ("missing/CIFAR10", "busy") for kind in ("python", "binary")]
    assert mirror.requests == [*own, f"/html/{ARCHIVE}", f"/good/{ARCHIVE}?a=1"]


def test_the_users_mirror_may_have_the_binary_edition(mirror, tmp_path):
    del mirror.files[ARCHIVE]
    assert CIFAR10(tmp_path, download=True, source_url=f"{mirror.url}/own").targets == cifar_split(10, True)[1]
    assert files_in(tmp_path) == sorted(cifar_files(10, binary=True))


def test_a_copy_that_was_gzipped_again_passes_where_its_content_has_a_checksum(mirror, tmp_path):
    FashionMNIST.mirrors[:] = KMNIST.mirrors[:] = [f"{mirror.url}/regzipped/"]
    assert len(FashionMNIST(tmp_path, download=True)) == 6000
    with pytest.raises(DatasetError, match="wrong SHA-256"):
        KMNIST(tmp_path, download=True)


@pytest.mark.parametrize(
    "way", ["missing", "busy", "wrong", "html", "endless", "cut", "stalled", "hanging", "crawling"]
)
def test_a_bad_mirror_is_passed_over(way, mirror, tmp_path, impatient):
    check_download(mirror, tmp_path, way, "good")
    assert ways_asked(mirror) == [way, "good"]
    assert bool(mirror.starts[1]) == (way in ("cut", "hanging", "crawling"))


def test_a_mirror_that_stalls_is_not_asked_first_for_the_next_file(mirror, tmp_path, impatient):
    FashionMNIST.mirrors.insert(0, f"{mirror.url}/stalled/")
    FashionMNIST(tmp_path, download=True)
    assert ways_asked(mirror) == ["stalled", *["good"] * 4]


def test_a_certificate_is_verified(mirror, tmp_path, tmp_path_factory, monkeypatch):
    need(shutil.which("openssl"), "openssl")
    key, certificate = (tmp_path_factory.mktemp("tls") / name for name in ("key", "certificate"))
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(tls) as secure:
        with pytest.raises(DatasetError, match="certificate verify failed"):
            check_download(secure, tmp_path / "refused", "good")
        check_download(mirror, tmp_path / "refused", f"{secure.url}/good/", "good")
        assert not secure.requests
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        check_download(secure, tmp_path / "trusted", "good")


@pytest.mark.parametrize("ways", [["slow"], ["crawling", "slow"], ["slow+rangeless", "crawling+rangeless", "missing"]])
def test_a_user_whose_every_mirror_is_slow_finishes_on_the_best(ways, mirror, tmp_path, impatient):
    check_download(mirror, tmp_path, *ways)
    assert ways_asked(mirror)[: len(ways)] == ways
    assert ways_asked(mirror)[-1].startswith("slow")
    assert len(mirror.requests) <= len(ways) + 1


def test_a_transfer_that_keeps_breaking_is_resumed(mirror, tmp_path):
    check_download(mirror, tmp_path, "cut", "html")
    assert list(zip(ways_asked(mirror), mirror.starts, strict=True)) == [
        ("cut", 0),
        ("html", THIRD),
        ("cut", THIRD),
        ("cut", 2 * THIRD),
    ]


@pytest.mark.parametrize("ways", [["cut", "rangeless"], ["wrong+cut", "good"], ["wrong+cut", "cut"], ["cut", "wrong"]])
def test_resuming_survives_mirrors_that_disagree(ways, mirror, tmp_path):
    check_download(mirror, tmp_path, *ways)


def test_a_failure_names_what_was_tried_and_the_ways_out(mirror, tmp_path, monkeypatch, impatient):
    monkeypatch.setenv("FLOW_MIRROR", mirror.url.replace("//", "//user:secret@") + "/missing?token=secret")
    FashionMNIST.mirrors[:] = [f"{mirror.url}/{way}/" for way in ("wrong", "stalled", "html", "cut+rangeless")]
    with pytest.raises(DatasetError) as caught:
        FashionMNIST(tmp_path, download=True)
    message = str(caught.value)
    for part in ["/missing/FashionMNIST/train-images", "HTTP 404", "wrong SHA-256", "timed out", "FLOW_MIRROR"]:
        assert part in message
    assert str(tmp_path / "FashionMNIST" / "raw") in message
    assert "secret" not in message
    assert not list(tmp_path.glob("*/raw/[!.]*"))


def test_a_root_that_cannot_be_written_is_named(mirror, tmp_path):
    (tmp_path / "FashionMNIST").write_text("a file is in the way")
    with pytest.raises(DatasetError, match="Not a directory"):
        FashionMNIST(tmp_path, download=True)
    assert not mirror.requests


@pytest.mark.parametrize(("dataset", "name"), [(KMNIST, "KMNIST/raw/train-labels-idx1-ubyte"), (CIFAR10, UNPACKED[1])])
def test_a_damaged_file_is_replaced_and_kept(dataset, name, mirror, tmp_path):
    expected = dataset(tmp_path, download=True).targets
    os.truncate(tmp_path / name, 99)
    dataset.mirrors[:] = [f"{mirror.url}/missing/"]
    with pytest.raises(DatasetError, match=f"(?s){name} is damaged.*HTTP 404"):
        dataset(tmp_path, download=True)
    dataset.mirrors[:] = [f"{mirror.url}/good/"]
    with pytest.warns(UserWarning, match=name):
        np.testing.assert_array_equal(dataset(tmp_path, download=True).targets, expected)
    assert [path.stat().st_size for path in tmp_path.rglob("*.damaged")] == [99]


def test_a_terminal_shows_a_progress_bar(mirror, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    check_download(mirror, tmp_path, "good")
    assert f"{ARCHIVE}: 100%" in capsys.readouterr().err


def test_eight_processes_make_one_transfer(mirror, tmp_path):
    with ExitStack() as stack:
        children = [stack.enter_context(start_child(tmp_path, f"{mirror.url}/slow/")) for _ in range(8)]
        assert [child.communicate()[0] for child in children] == ["50\n"] * 8
    assert len(mirror.requests) == 1


def test_a_kill_during_the_transfer_is_resumed_by_the_next_run(mirror, tmp_path):
    partial = tmp_path / f".{ARCHIVE}.partial"
    with start_child(tmp_path, f"{mirror.url}/hanging/") as child:
        while child.poll() is None and not (partial.exists() and partial.stat().st_size):
            time.sleep(0.01)
        child.kill()
    with pytest.raises(DatasetError, match="download=True"):
        CIFAR10(tmp_path)
    check_download(mirror, tmp_path, "good")
    assert mirror.starts[-1] > 0


@pytest.mark.parametrize("fatal", [1, 4, 7, 8])
def test_a_kill_while_unpacking_leaves_only_whole_files(fatal, mirror, tmp_path):
    with start_child(tmp_path, f"{mirror.url}/good/", fatal) as child:
        assert child.wait() == -signal.SIGKILL
    whole = cifar_files(10, binary=False)
    left = {name: (tmp_path / name).read_bytes() for name in files_in(tmp_path) if Path(name).name[0] != "."}
    assert len(left) == fatal - 1
    assert left.items() <= whole.items()
    assert [len(CIFAR10(tmp_path, train, download=True)) for train in (True, False)] == [50, 10]
    assert mirror.starts[1:] in ([], [len(FILES[ARCHIVE])])


def test_an_archive_cannot_write_outside_its_folder(mirror, tmp_path, monkeypatch):
    escapes = {
        "../up": b"x",
        str(tmp_path / "absolute"): b"x",
        "cifar-10-batches-py/../../../further": b"x",
        "cifar-10-batches-py": str(tmp_path),
        "cifar-10-batches-py/test_batch/": str(tmp_path / "linked"),
    }
    mirror.files[ARCHIVE] = archive_of(escapes | cifar_files(10, binary=False))
    monkeypatch.setattr(CIFAR10, "resources", resources(CIFAR10.resources, mirror.files))
    check_download(mirror, tmp_path / "deep" / "root", "good")
    assert files_in(tmp_path) == [f"deep/root/{name}" for name in UNPACKED]
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_a_full_disk_is_named_and_the_next_run_finishes(mirror, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    root = tmp_path / "my données [1]"
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(DatasetError, match=r"données.*No space left.*Make room"):
            CIFAR10(root, download=True)
    assert files_in(root) == [f".{ARCHIVE}.partial"]
    check_download(mirror, root, "good")
