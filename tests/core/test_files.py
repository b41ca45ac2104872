import json
import random

import pytest

from dspark_plugin.scheduler.confidence._calibration import load_calibration
from dspark_plugin.scheduler.cost._profile import load_profile
from dspark_plugin.support._errors import InputError
from dspark_plugin.support._files import MAX_BYTES, read_object, write_bytes, writing
from dspark_plugin.support.prompts._reading import read_prompts

CURVE = {"at": [1, 8], "seconds": [0.01, 0.02]}
FILES = [
    (load_profile, {"format": "dspark-profile", "version": 1, "fixed_seconds": 0.1, "verify": CURVE, "draft": CURVE}),
    (load_profile, {"sample_batch_tokens": [1, 8], "sample_steps_per_sec": [20, 10]}),
    (
        load_profile,
        {"bias_seconds": 0.1, "bs_probes": [1], "alpha_seconds": [0], "m_probes": [0, 4], "theta_seconds": [0, 1]},
    ),
    (
        lambda path: load_calibration(path, 2),
        {"format": "dspark-calibration", "version": 1, "scale": [1, 2], "bias": [0, 1]},
    ),
    (lambda path: load_calibration(path, 2), {"temperatures": [1.5, 0.7]}),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_way_a_file_was_saved_does_not_matter(tmp_path, encoding):
    path = tmp_path / "f.json"
    path.write_bytes('\r\n{\r\n"Key ": [1, 2]\r\n}\r\n\r\n'.encode(encoding))
    assert read_object(path) == {"key": [1, 2]}


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,\n}', "line [12]"),
        (b"[1]", "one JSON object"),
        (b"\x80\x04\x95", "not UTF-8"),
        (b'{"a": 1, "A": 2}', "appears twice"),
        (b"[" * 200_000, "nested too deeply"),
        (b" " * (MAX_BYTES + 1), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_names_the_cause(tmp_path, raw, message):
    (tmp_path / "f.json").write_bytes(raw)
    with pytest.raises(InputError, match=message):
        read_object(tmp_path / "f.json")


def test_a_missing_file_or_a_folder(tmp_path):
    for path in (tmp_path / "absent.json", tmp_path):
        with pytest.raises(InputError, match="cannot read"):
            read_object(path)


def test_a_write_removes_the_parts_of_dead_writers_and_no_others(tmp_path):
    path, link = tmp_path / "f[1].json", tmp_path / "link"
    link.symlink_to(path)
    dead, users_own = (tmp_path / f".{path.name}.{middle}.partial" for middle in ("a" * 32, "mine"))
    dead.touch()
    users_own.touch()
    with writing(link) as slow:
        assert not dead.exists()
        write_bytes(path, b"quick")
        slow.write(b"slow")
    assert path.read_bytes() == b"slow"
    assert list(tmp_path.glob(".*.partial")) == [users_own]


def damaged(rng, value):
    """The same JSON with one part replaced or dropped."""
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        copy = value.copy()
        key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = damaged(rng, copy[key])
        if rng.random() < 0.15:
            del copy[key]
        return copy
    return rng.choice([None, True, "x", -1, 0, 1e-320, 1e308, 10**400, float("nan"), float("inf"), [], {}, [[1]]])


@pytest.mark.parametrize(("load", "content"), FILES)
def test_a_damaged_file_loads_or_is_refused_by_name(tmp_path, load, content):
    rng, path, refusals = random.Random(0), tmp_path / "f.json", []
    for _ in range(300):
        path.write_text(json.dumps(damaged(rng, content)))
        try:
            load(path)
        except InputError as error:
            refusals.append(str(error))
    assert len(refusals) > 150
    assert all(str(path) in refusal for refusal in refusals)


@pytest.mark.parametrize("read", [read_object, read_prompts])
def test_nesting_is_limited_to_64_levels(read, tmp_path):
    def nested(levels):
        (path := tmp_path / "f.json").write_text(
            '{"prompt": "a", "b": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"
        )
        return path

    assert read(nested(64))
    for levels in (65, 10**6):
        with pytest.raises(InputError, match="over 64 levels"):
            read(nested(levels))
