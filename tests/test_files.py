import numpy as np
import pytest

from kimijax.errors import DamagedError, UserError
from kimijax.storage import files, integrity


def test_an_interrupted_folder_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), files.atomic_folder(tmp_path / "out") as scratch:
        (scratch / "half").write_text("written")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_folder_with_results_is_never_replaced(tmp_path):
    (tmp_path / "mine").write_text("precious")
    with pytest.raises(UserError, match="--out"), files.atomic_folder(tmp_path):
        pass


def test_records_are_strict_json_and_refuse_a_newer_format(tmp_path):
    integrity.write_record(tmp_path / "r.json", {"x": np.array([1.0, np.nan])}, version=2)
    assert integrity.read_record(tmp_path / "r.json", version=2) == {"x": [1.0, None]}
    with pytest.raises(UserError, match=r"r\.json .*version 2.* 1\."):
        integrity.read_record(tmp_path / "r.json", version=1)


def test_a_record_that_does_not_fit_its_schema_is_refused_by_name(tmp_path):
    class Counts(integrity.Record):
        tokens: int

    Counts(tokens=3).write(path := tmp_path / "r.json")
    assert Counts.read(path).tokens == 3
    integrity.write_record(path, {"documents": 3}, version=1)
    with pytest.raises(DamagedError, match=r"r\.json"):
        Counts.read(path)
