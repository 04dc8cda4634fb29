"""Files that are damaged or edited, and saves that fail."""

import json
import os
import pickle

import pytest
from saved_models import FILES

import regformula as rf
from regformula import limits
from regformula.saving import file

OLS = FILES / "ols.v1.json"


@pytest.fixture
def load(tmp_path):
    def from_bytes(content):
        (tmp_path / "model.json").write_bytes(content)
        return rf.load(tmp_path / "model.json")

    return from_bytes


def signed(envelope):
    return json.dumps(envelope | {"sha256": file.checksum(envelope["model"])}).encode()


def tagged(tag, data):
    """Yield the content of each value with a tag."""
    if isinstance(data, dict):
        if data.keys() - {"id"} == {tag}:
            yield data[tag]
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            yield from tagged(tag, item)


DAMAGE = {
    "truncated": (lambda text: text[:-40], "truncated"),
    "empty": (lambda text: b"", "truncated"),
    "pickle": (lambda text: pickle.dumps([1]), "not JSON"),
    "other JSON": (lambda text: b"[1, 2]", "not a saved model"),
    "edited": (lambda text: text.replace(b"x * g", b"z * g"), "edited"),
    "newer": (lambda text: text.replace(b'"version":1', b'"version":99'), "newer.*Upgrade"),
    "no version": (lambda text: text.replace(b'"version":1', b'"version":true'), "edited"),
    "deep": (lambda text: b"[" * 200_000, "nested too deeply"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage(name, load):
    change, message = DAMAGE[name]
    with pytest.raises(rf.Error, match=message):
        load(change(OLS.read_bytes()))


def test_spacing_is_no_damage(load):
    indented = json.dumps(json.loads(OLS.read_bytes()), indent=2).encode()
    assert repr(load(indented)) == repr(rf.load(OLS))


def test_missing_and_oversized_files(tmp_path, monkeypatch):
    with pytest.raises(rf.Error, match="Cannot read"):
        rf.load(tmp_path / "absent.json")
    monkeypatch.setattr(limits, "SAVED_BYTES", 1000)
    with pytest.raises(rf.Error, match="larger than the limit"):
        rf.load(OLS)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def doubling(times):
    lists = [{"list": [{"ref": 1000 + i}] * 2, "id": 1001 + i} for i in range(times)]
    return [{"list": [], "id": 1000}, *lists]


EDITS = {
    "vast array": ("array", {"shape": [10**6, 10**6]}, "do not match its shape"),
    "objects": ("array", {"type": "|O"}, "unknown type"),
    "wrong type": ("working", {"scale": "one"}, "wrong type"),
    "unknown field": ("working", {"__class__": 1}, "no field"),
    "unknown tag": ("constant", {"value": {"os.system": ["ls"]}}, "unknown to this version"),
    "unknown name": ("constant", {"value": {"named": "eval"}}, "unknown to this version"),
    "unknown function": ("call", {"function": {"function": ["caller", "eval"]}}, "not allowed"),
    "few names": ("layout", {"names": ["a"]}, "contradict"),
    "spline": ("spline", {"degree": 7}, "contradict"),
    "levels": ("schema", {"levels": {"map": {}}}, "not a valid"),
    "wide format": ("label", {"digits": "%999999999d"}, "contradict"),
    "deep": ("constant", {"value": nested(300)}, "nested more than"),
    "unfolding": ("constant", {"value": doubling(60)}, "unfolds"),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits_under_a_new_checksum(name, load):
    tag, change, message = EDITS[name]
    envelope = json.loads((FILES / "ols-transforms.v1.json").read_bytes())
    for content in list(tagged(tag, envelope)):
        content.update(change)
    with pytest.raises(rf.Error, match=message):
        load(signed(envelope))


@pytest.mark.parametrize("name", ["ols-absorbed", "coxph", "mixedlm", "ordinal"])
def test_no_array_may_lose_its_entries(name, load):
    text = (FILES / f"{name}.v1.json").read_bytes()
    arrays = list(tagged("array", json.loads(text)))
    accepted = []
    for position, array in enumerate(arrays):
        if array["shape"][0] > 1 and array["bytes"]:
            envelope = json.loads(text)
            emptied = list(tagged("array", envelope))[position]
            emptied.update(shape=[1, 0], bytes="", symmetric=False)
            try:
                load(signed(envelope))
                accepted.append(array["shape"])
            except rf.Error:
                pass
    assert accepted == []


@pytest.mark.parametrize("term", ["open('made', 'w')", "x.to_csv('made')", "x.__class__"])
def test_the_formula_is_checked_as_under_env(term, load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    envelope = json.loads(OLS.read_bytes())
    envelope["model"]["formula"] = f"y ~ {term}"
    with pytest.raises(rf.FormulaError, match="allowed"):
        load(signed(envelope))
    assert not (tmp_path / "made").exists()


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(rf.Error, match="No space left"):
        rf.load(OLS).save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
    for nowhere in (tmp_path, tmp_path / "absent" / "model.json"):
        with pytest.raises(rf.Error, match="Cannot write"):
            rf.load(OLS).save(nowhere)
