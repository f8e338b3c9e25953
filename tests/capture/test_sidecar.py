import contextlib
import json
import zipfile

import numpy as np
import pytest

from tfdbg_triage.dump import sidecar
from tfdbg_triage.dump.files import CAPTURE_SUFFIX, find_file_sets
from tfdbg_triage.errors import LimitError, ReadError, TriageError, UsageError
from tfdbg_triage.model import values
from tfdbg_triage.model.capture import Capture, Experiment, Feature, Layout
from tfdbg_triage.model.diagnosis import RunUpPoint
from tfdbg_triage.sharing import Sharing, shareable

TEXT = Feature("title", "string", np.array([b"secret\0", b"", b"\xff"], object))
RAGGED = Feature(
    "lists", "float32", np.array([1, 2, np.nan]), (np.array([0, 1, 1, 3]), np.array([0, 1, 2, 3]))
)
SPARSE = Feature(
    None, "float32", np.array([5, np.inf]), indices=np.array([[0, 7], [1, 2]]), dense_shape=(3, 9)
)
CAPTURE = Capture(
    1.0,
    2.0,
    Experiment("confirmed", rows=(1,)),
    (TEXT, RAGGED, SPARSE),
    Layout("tuple", (Layout("feature", value=0), Layout("constant", value=True))),
    history=(RunUpPoint(0, 0.5),),
)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "tfdbg_events.1.host.metadata").touch()
    return find_file_sets(tmp_path)[0]


def rewrite(files, change):
    path = f"{files.prefix}.{CAPTURE_SUFFIX}"
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].tobytes())
    change(header, arrays)
    np.savez(path, **{**arrays, "header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def test_what_is_written_is_read_back(files):
    assert sidecar.read(files) is None
    sidecar.write(files.prefix, CAPTURE)
    read = sidecar.read(files)
    text, ragged, sparse = read.features
    assert text.values.tolist() == [b"secret\0", b"", b"\xff"]
    assert [values.describe(ragged.row(row)) for row in range(3)] == ["[[1]]", "[]", "[[2], [nan]]"]
    assert [values.describe(sparse.row(row)) for row in range(3)] == ["{7: 5}", "{2: inf}", "{}"]
    assert (values.non_finite_rows(ragged), values.non_finite_rows(sparse)) == ((2,), (1,))
    assert (read.layout, read.history) == (CAPTURE.layout, CAPTURE.history)
    with pytest.raises(UsageError, match="never overwritten"):
        sidecar.write(files.prefix, CAPTURE)


def test_stripping_keeps_the_findings_and_none_of_the_data(files, tmp_path):
    sidecar.write(files.prefix, shareable(CAPTURE, Sharing()))
    read = sidecar.read(files)
    assert (read.experiment.rows, read.features[0].name) == ((1,), "title")
    assert zipfile.ZipFile(f"{files.prefix}.{CAPTURE_SUFFIX}").namelist() == ["header.npy"]


def test_a_failed_write_leaves_nothing_behind(files, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("no space")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        sidecar.write(files.prefix, CAPTURE)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(version=4), "Upgrade"),
        (lambda header, _: header["content"].update(started="soon"), "damaged"),
        (lambda header, _: header["content"].pop("experiment"), "damaged"),
        (lambda _, arrays: arrays.update(array_0=np.array([print], object)), "damaged"),
        (lambda _, arrays: arrays.update(array_1=np.array([1, 1, 99])), "damaged"),
        (lambda _, arrays: arrays.update(array_3=np.array([0, 9, -5, 3])), "damaged"),
        (lambda _, arrays: arrays.pop("array_2"), "damaged"),
    ],
)
def test_a_bad_sidecar_is_refused(files, change, message):
    sidecar.write(files.prefix, CAPTURE)
    rewrite(files, change)
    with pytest.raises(ReadError, match=message):
        sidecar.read(files)


def test_any_damaged_byte_gives_our_error_or_the_same_findings(files, tmp_path):
    sidecar.write(files.prefix, CAPTURE)
    path = next(tmp_path.glob("*.npz"))
    whole = path.read_bytes()
    for at in range(0, len(whole), 5):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with contextlib.suppress(TriageError):
                assert sidecar.read(files).experiment == CAPTURE.experiment


def test_the_size_limit_is_checked_before_unpacking(files, monkeypatch):
    sidecar.write(files.prefix, CAPTURE)
    monkeypatch.setitem(sidecar.MAX_BYTES, CAPTURE_SUFFIX, 100)
    with pytest.raises(LimitError):
        sidecar.read(files)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ('a "b"\t\u00a0\u3164\u202e é語'.encode(), r'"a \"b\"\t\xa0\u3164\u202e é語"'),
        (b"x" * 500, '"' + "x" * 200 + '"... (500 characters)'),
        (np.zeros((28, 28)), "28x28 values, all 0"),
        (np.array([*range(1, 20), np.nan]), "20 values from 1 to 19, 1 NaN (first at [19])"),
    ],
)
def test_values_read_plainly(value, text):
    assert values.describe(value) == text
