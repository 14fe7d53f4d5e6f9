import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowvision.datasets import DatasetError, FashionMNIST, FashionMNISTSample, download
from tests.mirror import FILES


def visible(root):
    return sorted(path.name for path in (root / "FashionMNIST" / "raw").glob("[!.]*"))


def test_a_download_leaves_torchvisions_layout_and_happens_once(mirror, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        sets = list(pool.map(lambda train: FashionMNIST(tmp_path, train, download=True), [True, False] * 2))
    assert (sets[0].data == FashionMNISTSample().data).all()
    assert visible(tmp_path) == [name.removesuffix(".gz") for name in FILES]
    assert len(mirror.requests) == 4


def test_only_missing_files_are_fetched_and_from_the_users_mirror_first(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOW_MIRROR", f"{mirror.url}/encoded/")
    monkeypatch.setenv("FLOW_DATA", str(tmp_path))
    (folder := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    *present, absent = FILES
    for name in present:
        (folder / name).write_bytes(gzip.compress(gzip.decompress(FILES[name]), 1))
    assert len(FashionMNIST(download=True)) == 6000
    assert mirror.requests == [f"/encoded/FashionMNIST/{absent}"]


@pytest.mark.parametrize("behaviour", ["missing", "wrong", "html", "cut"])
def test_a_bad_mirror_is_passed_over(behaviour, mirror, tmp_path):
    FashionMNIST.mirrors.insert(0, f"{mirror.url}/{behaviour}/")
    assert (FashionMNIST(tmp_path, False, download=True).data == FashionMNISTSample(False).data).all()


def test_a_failure_names_what_was_tried_and_the_ways_out(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUTS", (5, 0.5))
    monkeypatch.setenv("FLOW_MIRROR", mirror.url.replace("//", "//user:secret@") + "/missing")
    FashionMNIST.mirrors[:] = [f"{mirror.url}/wrong/", f"{mirror.url}/stalled/"]
    with pytest.raises(DatasetError) as caught:
        FashionMNIST(tmp_path, download=True)
    message = str(caught.value)
    for part in ["/missing/FashionMNIST/train-images", "HTTP 404", "wrong SHA-256", "timed out", "FLOW_MIRROR"]:
        assert part in message
    assert str(tmp_path / "FashionMNIST" / "raw") in message
    assert "secret" not in message
    assert visible(tmp_path) == []


def test_a_root_that_cannot_be_written_is_named(mirror, tmp_path):
    (tmp_path / "FashionMNIST").write_text("a file is in the way")
    with pytest.raises(DatasetError, match="Not a directory"):
        FashionMNIST(tmp_path, download=True)
    assert not mirror.requests
