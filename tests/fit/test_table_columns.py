"""Which columns are read, and in which units."""

import json

import pytest

from kimijax.errors import UserError
from kimijax.fit import read_table
from tests.fit.tables import fit, holds, ladder, renamed, write

EQUAL = ladder({"base": 1, "new": 1})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.csv"


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("loss,val_loss", "val_loss"),
        ("train/loss,eval/loss,eval/runtime", "eval/loss"),
        ("loss,val/loss,val/loss_std,val/aux_loss", "val/loss"),
        ("Loss,test_loss", "test_loss"),
        ("loss,val_loss,test_loss", "val_loss"),
        ("train_loss,final_loss,c4_val_loss", "c4_val_loss"),
        ("loss,valLoss,val_ppl", "valLoss"),
        ("loss,val_bpb", "val_bpb"),
        ("train_loss,loss,smooth loss,final_loss", "loss"),
        ("final_loss,train_loss", "final_loss"),
        ("loss,common_loss,wiki_loss", "common_loss"),
        ("loss,common_loss,common_bits_per_byte", "common_bits_per_byte"),
    ],
)
def test_the_held_out_loss_is_read(path, names, chosen):
    table = read_table(
        write(path, [{"flops": 1e18, **dict.fromkeys(names.split(","), 9), chosen: 2}])
    )
    assert (table.columns["loss"], table.results()[0].loss) == (chosen, 2)


@pytest.mark.parametrize(
    "names", ["c4_val_loss,pile_val_loss", "val_loss,eval/loss", "val_ppl,test_ppl"]
)
def test_rival_losses_are_named(path, names):
    first, second = names.split(",")
    with pytest.raises(UserError, match=f"'{first}' and '{second}'.*--column loss=NAME"):
        read_table(write(path, [{"flops": 1e18, "loss": 3, first: 2, second: 2}]))


def test_an_empty_column_is_passed_over(path):
    assert holds(read_table(write(path, [{**row, "val_loss": ""} for row in EQUAL])), EQUAL)


def test_a_training_loss_is_a_last_resort(path):
    table = read_table(write(path, renamed(EQUAL, loss="train/loss")))
    assert table.warnings == ["No held-out loss was found, so 'train/loss' is fitted."]


def test_the_verdict_follows_the_held_out_loss_and_says_so(path):
    trained, held_out = ladder({"base": 1, "new": 1.5}), ladder({"base": 1, "new": 0.7})
    rows = [
        {**row, "val_loss": other["loss"]} for row, other in zip(trained, held_out, strict=True)
    ]
    raw = fit(write(path, rows), "--baseline", "base")
    assert raw["verdicts"]["new"]["multiplier"] == pytest.approx(0.7, rel=0.05)
    assert (raw["columns"]["loss"], raw["rows"], raw["rows_used"]) == ("val_loss", 30, 30)
    assert raw["rows_used"] == raw["rows"] == 30 and "loss=val_loss" in raw["text"]


@pytest.mark.parametrize(
    ("role", "header", "unit"),
    [
        ("params", "Params (M)", 1e6),
        ("params", "params_m", 1e6),
        ("params", "config.n_params", 1),
        ("tokens", "Tokens [billions]", 1e9),
        ("tokens", "tokens in millions", 1e6),
        ("flops", "GFLOPs", 1e9),
        ("flops", "train_pflops", 1e15),
        ("flops", "Compute (PF-days)", 8.64e19),
        ("flops", "PF-days", 8.64e19),
        ("flops", "Compute (FLOPs)", 1),
        ("flops", "FLOPs (x10^18)", 1e18),
        ("flops", "train/total_flos", 1),
        ("seconds", "Runtime (h)", 3600),
    ],
)
def test_a_unit_in_a_header_is_applied(path, role, header, unit):
    row = {"params": 1e8, "tokens": 2e9, "flops": 1.5e18, "loss": 3, "seconds": 5400}
    [run] = read_table(
        write(path, renamed([{**row, role: row[role] / unit}], **{role: header}))
    ).results()
    assert {name: getattr(run, name) for name in row} == pytest.approx(row)


def test_two_units_need_no_mapping(path):
    path.write_text("Params (M),Tokens (B),Loss,TFLOPs\n125,2.5,3,410\n1.3B,26,2.5,450\n")
    [run] = read_table(path, where=["params>1B"]).results()
    assert (run.params, run.tokens, run.flops) == (1.3e9, 26e9, 6 * 1.3e9 * 26e9)


@pytest.mark.parametrize(
    ("role", "scale", "unit", "dropped"),
    [
        ("flops", 1e9, "GFLOPs", {}),
        ("flops", 8.64e19, "PF-days", {}),
        ("flops", 1e9, "GFLOPs", {"tokens": None}),
        ("params", 1e6, "millions", {}),
        ("params", 1e6, "millions", {"flops": None}),
        ("params", 1e6, "millions", {"tokens": None}),
        ("tokens", 1e6, "millions", {}),
        ("tokens", 1e9, "billions", {"flops": None}),
    ],
)
def test_an_unstated_unit_is_named_and_the_advice_works(path, role, scale, unit, dropped):
    write(path, renamed([{**row, role: row[role] / scale} for row in EQUAL], **dropped))
    with pytest.raises(UserError, match=rf"column '{role}'.*--column '{role}={role} \({unit}\)'"):
        read_table(path)
    results = read_table(path, columns={role: f"{role} ({unit})"}).results()
    assert [run.flops for run in results] == pytest.approx([row["flops"] for row in EQUAL])


def test_one_row_in_another_unit_is_found(path):
    with pytest.raises(UserError, match=r"line 32, column 'flops'.*1e-09 of 6 x params x tokens"):
        read_table(write(path, [*EQUAL, {**EQUAL[0], "flops": EQUAL[0]["flops"] / 1e9}]))


def test_tiny_models_can_be_vouched_for(path):
    path.write_text("params,tokens,loss\n500,1e6,3\n")
    assert read_table(path, columns={"params": "params (1)"}).results()[0].params == 500


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1:02:03", 3723),
        ("02:03.5", 123.5),
        ("1h 2m 3s", 3723),
        ("90m", 5400),
        ("1.5 hours", 5400),
        ("1-01:02:03", 90123),
        ("1 day, 1:02:03", 90123),
        ("3723", 3723),
    ],
)
def test_durations(path, text, seconds):
    [run] = read_table(write(path, [{"flops": 1e18, "loss": 3, "Runtime": text}])).results()
    assert run.seconds == seconds


@pytest.mark.parametrize("baseline", ["1.0", "1", "1e0"])
def test_arms_that_look_like_numbers(path, baseline):
    raw = fit(write(path, ladder({"1.0": 1, "2.0": 1.5})), "--baseline", baseline)
    assert (raw["baseline"], list(raw["verdicts"])) == ("1.0", ["2.0"])


def study(folder, **verdict):
    rows = [
        {
            **row,
            **{"rung": row["params"], "trunk": "", "params_total": 1, "run": index, "lr": index},
            **{"bits_per_byte": row["loss"] + 1, "val_loss": 9, "common_loss": row["loss"] + 2},
            "hellaswag_acc": 1 - row["loss"] / 4,
        }
        for index, row in enumerate(ladder({"base": 1, "new": 1.5}))
    ]
    write(folder / "results.csv", rows)
    (folder / "verdict.json").write_text(json.dumps({"format_version": 1, **verdict}))
    return folder


@pytest.mark.parametrize("metric", ["loss", "bits_per_byte", "common_loss"])
def test_a_study_is_read_by_its_own_metric(tmp_path, metric):
    table = read_table(study(tmp_path, metric=metric))
    assert (table.columns["loss"], len(table.results())) == (metric, 30)
    assert len(table.warnings) == (metric == "loss"), "its own text is not the common one"
    assert read_table(tmp_path / "results.csv").columns["loss"] == metric
    (tmp_path / "verdict.json").unlink()
    assert read_table(tmp_path / "results.csv").columns["loss"] == "common_loss"


def test_a_study_brings_its_fairness_flags(tmp_path):
    flag = {"kind": "different_data", "message": "new is scored on other data than base."}
    study(tmp_path, metric="common_loss", fairness={"findings": [flag]})
    assert read_table(tmp_path).warnings == [flag["message"]]


def test_a_study_that_is_about_a_score(tmp_path):
    study(tmp_path, metric="hellaswag_acc", higher_is_better=True)
    raw = fit(tmp_path, "--baseline", "base")
    assert raw["higher_is_better"]
    assert raw["verdicts"]["new"]["multiplier"] == pytest.approx(1.5, rel=0.05)
    assert not read_table(tmp_path, columns={"loss": "loss"}).higher_is_better
    with pytest.raises(UserError, match=r"'hellaswag_acc'.*--baseline"):
        fit(tmp_path)


def test_a_score_is_never_taken_for_a_loss(path):
    path.write_text("arm,seed,loss,accuracy\na,0,1,0\na,1,1,2%\nb,0,2,0.5\nb,1,2,0.53\n")
    with pytest.raises(UserError, match="--higher-is-better"):
        read_table(path, columns={"loss": "accuracy"})
    verdict = fit(path, "--baseline", "a", "--higher-is-better")["verdicts"]["b"]
    assert verdict["difference"]["value"] == pytest.approx(0.505)
