"""Files of earlier versions open, and give the answers that those versions gave."""

import json

import numpy as np
import pytest
from saved_models import ANSWERS, FILES, answers_of_file

import regformula as rf
from regformula import models
from regformula.records import NAMED, RECORDS
from regformula.saving import file, upgrades
from regformula.saving.upgrades import DropField, RenameField, RenameTag, Rewrite

KEPT = sorted(FILES.iterdir())
# All that 0.2.0 could write, with the fields that the kept files omit.
FIRST_RECORDS = json.loads(FILES.with_name("records.v1.json").read_text())


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_kept_files_give_their_frozen_answers(path):
    found = answers_of_file(path)
    for name, table in json.loads((ANSWERS / path.name).read_text()).items():
        assert found[name]["rows"] == table["rows"], name
        # A later version may give more columns.
        for column, expected in table["columns"].items():
            # t quantiles differ between versions of SciPy by 1e-11, which shows in an end near 0.
            atol = 1e-10 if column.endswith(("low", "high", "lower", "upper")) else 1e-13
            np.testing.assert_allclose(
                found[name]["columns"][column], expected, 1e-9, atol, err_msg=f"{name}: {column}"
            )


def test_every_record_of_the_first_version_is_in_a_kept_file():
    text = "".join(path.read_text() for path in FILES.glob("*.v1.json"))
    assert [tag for tag in FIRST_RECORDS["fields"] if f'{{"{tag}":{{' not in text] == []


def test_every_name_of_the_first_version_has_its_upgrade():
    models.import_all()
    changes = [change for step in upgrades.STEPS.values() for change in step]
    rewritten = {change.tag for change in changes if isinstance(change, Rewrite)}
    # The rewriting of "fit" takes these apart, and drops "can.comparable".
    rewritten |= {"focus", "by-outcome", "left-sides"}
    renamings = [change for change in changes if not isinstance(change, Rewrite)]
    for old, names in FIRST_RECORDS["fields"].items():
        [(tag, fields)] = upgrades.changed({old: dict.fromkeys(names.split())}, renamings).items()
        assert {old, tag} & rewritten or fields.keys() <= RECORDS[tag].fields.keys(), old
    assert set(FIRST_RECORDS["named"]) <= {*NAMED, "can.comparable"}


def test_each_version_has_a_step():
    assert list(upgrades.STEPS) == list(range(1, file.VERSION))


def test_changes_apply_in_order_and_leave_the_users_names_alone():
    old = [{"a": {"x": 1, "y": 2}}, {"a": {}}, {"map": {"a": {"map": {"x": 1}}}}]
    changes = [
        RenameTag("a", "b"),
        RenameField("b", "x", "z"),
        DropField("b", "y"),
        Rewrite("b", lambda fields: {"z": 0} | fields),
    ]
    assert upgrades.changed(old, changes) == [{"b": {"z": 1}}, {"b": {"z": 0}}, old[2]]


def test_a_shared_value_outlives_the_field_that_first_held_it():
    old = [{"a": {"x": {"b": {"n": 1}, "id": 0}}}, {"ref": 0}, {"ref": 0}]
    count = Rewrite("b", lambda fields: {"n": fields["n"] + 1})
    new = upgrades.changed(upgrades.changed(old, [DropField("a", "x"), count]), [count])
    assert new == [{"a": {}}, {"b": {"n": 3}, "id": 0}, {"b": {"n": 3}, "id": 0}]


def test_one_line_opens_a_file_whose_field_had_another_name(tmp_path, monkeypatch):
    envelope = json.loads((FILES / "ols.v1.json").read_text().replace('"bread"', '"crust"'))
    path = tmp_path / "model.json"
    path.write_text(json.dumps(envelope | {"sha256": file.checksum(envelope["model"])}))
    with pytest.raises(rf.Error, match="no field 'crust'"):
        rf.load(path)
    step = [RenameField("working", "crust", "bread"), *upgrades.STEPS[1]]
    monkeypatch.setitem(upgrades.STEPS, 1, step)
    assert rf.load(path).bse.equals(rf.load(FILES / "ols.v1.json").bse)
