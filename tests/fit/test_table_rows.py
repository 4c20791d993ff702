"""Which rows count: exports, mixed data sets, sweeps, checkpoints and several files."""

import itertools
import math
import re

import pytest

from kimijax.errors import UserError
from kimijax.fit import read_table
from kimijax.fit.tables.reader import ROWS
from tests.fit.tables import SIZES, fit, holds, ladder, renamed, shifted, surface, write

EQUAL = ladder({"base": 1, "new": 1})
BASE, NEW = EQUAL[:15], EQUAL[15:]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.csv"


def test_a_weights_and_biases_export(path):
    states = ["finished", "crashed", "failed", "killed", "running"]
    lines = ['"Name","State","Notes","Created","Runtime","flops","train/loss","eval/loss"']
    lines += [f'"run-{s}","{s}","-","2025-01-02T03:04:05.000Z","60","1e18","2","3"' for s in states]
    path.write_text("\n".join([*lines, f"#{lines[1]}", "# a note"]))
    table = read_table(path)
    assert [(run.loss, run.seconds) for run in table.results()] == [(3, 60)]
    assert table.left_out == [
        *(f"line {line}: its status is {state!r}" for line, state in enumerate(states[1:], 3)),
        "line 7: it is commented out",
    ]


def test_a_commented_record_is_listed(path):
    path.write_text('# {"flops": 1, "loss": 9}\n{"flops": 1, "loss": 2}\n')
    assert read_table(path).left_out == ["line 1: it is commented out"]


def test_the_text_stays_short_and_the_json_is_complete(path):
    crashed = [{**row, "seed": seed, "state": "crashed"} for row in EQUAL for seed in range(3, 13)]
    raw = fit(write(path, EQUAL + crashed), "--baseline", "base")
    assert (raw["rows"], raw["rows_used"], len(raw["left_out"])) == (330, 30, 300)
    [line] = [line for line in raw["text"].splitlines() if line.startswith("Left out")]
    assert all(part in line for part in ("295", "--json", "'crashed'"))


@pytest.mark.parametrize("options", [(), ("--baseline", "base")])
def test_rows_that_the_fit_sets_aside_are_not_counted_as_used(path, options):
    raw = fit(write(path, [*EQUAL, EQUAL[0], *shifted(NEW[-1:], 9, seed=7)]), *options)
    assert raw["rows_used"] == 30
    assert raw["left_out"] == [
        "line 32 (base): it repeats another row exactly",
        "line 33 (new): it diverged",
    ]


def test_too_many_rows_are_refused(path):
    path.write_text("flops,loss\n" + "1e18,3\n" * (ROWS.most + 1))
    with pytest.raises(UserError, match="100,000"):
        read_table(path)


@pytest.mark.parametrize(
    ("column", "usual", "other"),
    [
        ("dataset", "c4", "stories"),
        ("config.data.tokenizer", "bpe", "bytes"),
        ("seq_len", 2048, 8192),
        ("eval_set", "c4", "wiki"),
        ("flavour", "plain", "salted"),
        ("n_experts", 8, 64),
    ],
)
def test_a_column_that_splits_an_arm_is_named_and_the_advice_works(path, column, usual, other):
    rows = shifted(EQUAL, 0, **{column: usual}) + shifted(NEW, -0.5, **{column: other})
    advice = f"--where {column}={usual}.*--column arm={column}.*--ignore {column}"
    with pytest.raises(UserError, match=rf"'{column}' \({usual}, {other}\).*{advice}"):
        read_table(write(path, rows))
    assert holds(read_table(path, where=[f"{column}={usual}"]), EQUAL)
    assert holds(read_table(path, ignore=[column]), rows)


@pytest.mark.parametrize("extra", [shifted(NEW[:1], -1, seed=9), ladder({"new": 9}, sizes=[5e9])])
def test_a_second_data_set_is_found_where_no_rows_coincide(path, extra):
    rows = shifted(EQUAL, 0, dataset="c4") + shifted(extra, 0, dataset="stories")
    with pytest.raises(UserError, match=r"new .* 'dataset'"):
        read_table(write(path, rows))


def test_an_arm_on_its_own_data_set_is_refused_unless_the_measure_names_its_text(path):
    rows = shifted(BASE, 0, dataset="c4") + shifted(NEW, 0, dataset="pile")
    with pytest.raises(UserError, match="--ignore dataset"):
        read_table(write(path, rows))
    assert len(read_table(path, ignore=["dataset"]).results()) == 30
    write(path, renamed(rows, loss="c4_val_loss"))
    assert "'dataset' (c4, pile)" in fit(path, "--baseline", "base")["warnings"][0]


@pytest.mark.parametrize("seed", ["seed", None])
def test_columns_that_follow_the_arm_the_size_or_the_run_pass(path, seed):
    rows = [
        {
            **row,
            **{"Name": f"run-{index}", "uid": f"x{index}", "Created": f"2025-01-0{row['seed']}"},
            **{"lr": row["params"] ** -0.3, "seq_len": row["params"] // 1e6, "host": row["seed"]},
            **{"optimizer": row["arm"], "grad_norm": math.sin(index), "_step": row["tokens"] / 1e5},
        }
        for index, row in enumerate(EQUAL)
    ]
    assert holds(read_table(write(path, renamed(rows, seed=seed))), EQUAL)


def swept(rows):
    """Each row is the best of nine settings. The highest rate diverges, in one of three ways."""
    for row, rate, batch in itertools.product(rows, (1e-3, 3e-3, 1e-2), (64, 128, 256)):
        loss = row["loss"] + 0.05 * (rate != 3e-3) + 0.03 * (batch != 128)
        if rate == 1e-2:
            loss = {64: "nan", 128: 10.8, 256: ""}[batch]
        tokens = row["tokens"] + batch - 128
        yield {
            **row,
            "tokens": tokens,
            "loss": loss,
            "lr": rate,
            "bs": batch,
            "ti": tokens // batch,
        }


def test_a_law_through_the_best_runs_of_a_sweep(path):
    best = [
        {"params": size, "tokens": size * ratio, "loss": surface(size, size * ratio)}
        for size in SIZES
        for ratio in (5, 20, 80)
    ]
    hopeless = [{"params": 2e9, "tokens": 1e11, "loss": 10.8, "lr": lr, "bs": 64} for lr in (1, 2)]
    assert holds(read_table(write(path, [*swept(best), *hopeless])), best)
    raw = fit(path)
    assert (raw["law"]["alpha"], raw["law"]["beta"]) == pytest.approx((0.34, 0.37), rel=1e-3)
    assert sum("it diverged" in row for row in raw["left_out"]) == 17
    assert raw["rows_used"] + len(raw["left_out"]) == raw["rows"] == 137


def test_a_verdict_on_the_best_runs_of_a_sweep(path):
    raw = fit(write(path, list(swept(ladder({"base": 1, "new": 1.3})))), "--baseline", "base")
    assert raw["rows_used"] == 30
    assert raw["verdicts"]["new"]["multiplier"] == pytest.approx(1.3, rel=0.05)


@pytest.mark.parametrize(("name", "options"), [("lr", {}), ("k", {"best_of": ["K"]})])
def test_the_best_setting_has_the_best_mean_not_the_luckiest_seed(path, name, options):
    path.write_text(f"flops,seed,{name},loss\n9,0,1e-3,3\n9,1,0.001,3.02\n9,0,2,2.9\n9,1,2,3.2\n")
    assert [run.loss for run in read_table(path, **options).results()] == [3, 3.02]


def test_a_rate_that_follows_the_run_is_no_sweep(path):
    rows = [{**row, "train/lr": 1e-5 / (1 + index)} for index, row in enumerate(EQUAL)]
    assert holds(read_table(write(path, rows)), EQUAL)


def test_a_sweep_does_not_choose_between_optimizers(path):
    rows = shifted(BASE, 0, optimizer="adam", lr=1) + shifted(BASE, -0.1, optimizer="muon", lr=2)
    with pytest.raises(UserError, match="--column arm=optimizer"):
        read_table(write(path, rows))


def test_unequal_tuning_is_warned_of(path):
    [warning] = read_table(write(path, [*BASE, *swept(NEW)])).warnings
    assert re.search(r"lr and bs .* new, .* base, .* 1\.", warning)


def history(rows, shares, named=True, grows=True):
    for (index, row), share in itertools.product(enumerate(rows), shares):
        spent = {name: row[name] * share for name in ("tokens", "flops") if grows}
        extra = {"run": f"run-{index}"} if named else {}
        loss = row["loss"] + (1 - share)
        yield {
            **row,
            **spent,
            **extra,
            "step": 1000 * share,
            "lr": 1.1 - share * grows,
            "loss": loss,
        }


@pytest.mark.parametrize(
    ("shares", "options"),
    [
        ((0.1, 0.5, 1), {}),
        ((0.25, 0.5, 0.75, 1), {"named": False}),
        ((0.5, 1), {"named": False, "grows": False}),
    ],
)
def test_only_the_last_checkpoint_of_a_run_counts(path, shares, options):
    table = read_table(write(path, list(history(EQUAL, shares, **options))))
    assert holds(table, EQUAL)
    assert "--ignore step" in table.left_out[0]


def test_a_run_that_ends_in_nan_is_not_saved_by_its_checkpoints(path):
    rows = list(history(EQUAL, (0.5, 1)))
    rows[-1]["loss"] = "nan"
    assert holds(read_table(write(path, rows)), EQUAL[:-1])


def test_runs_of_several_lengths_are_not_checkpoints(path):
    rows = list(history(EQUAL, (0.125, 0.25, 0.5, 1), named=False))
    table = read_table(write(path, rows))
    assert holds(table, rows) and "'step'" in table.warnings[0]


def test_one_size_needs_no_compute(path):
    rows = renamed(
        BASE[:3] + shifted(BASE[:3], 0.1, arm="new"), flops=None, params=None, tokens=None
    )
    raw = fit(write(path, rows), "--baseline", "base")
    assert raw["verdicts"]["new"]["difference"]["value"] == pytest.approx(0.1)
    with pytest.raises(UserError, match=r"--baseline.*--column flops="):
        fit(path)
    with pytest.raises(UserError, match=r"seed.*--column flops="):
        read_table(write(path, renamed(EQUAL, flops=None, tokens=None, params=None)))


class TestSeveralTables:
    @pytest.fixture
    def files(self, tmp_path):
        return lambda one, other: (write(tmp_path / "a.csv", one), write(tmp_path / "b.csv", other))

    def test_they_give_the_verdict_of_one(self, files, path):
        apart = fit(
            *files(renamed(BASE, loss="eval/loss"), renamed(NEW, loss="val_loss", arm="Variant")),
            "--baseline",
            "base",
        )
        assert apart["verdicts"] == fit(write(path, EQUAL), "--baseline", "base")["verdicts"]
        assert apart["columns"]["loss"] == "eval/loss|val_loss"

    def test_a_shared_run_counts_once(self, files):
        table = read_table(*files(BASE, EQUAL))
        assert holds(table, EQUAL)
        assert table.left_out[0] == "b.csv, line 2 (base): the same run is in a.csv"

    def test_one_name_for_two_things_is_refused(self, files):
        paths = files(BASE, shifted(BASE, 0.3))
        with pytest.raises(UserError, match=r"a.csv, line 2.*b.csv, line 2.*--column arm=table"):
            read_table(*paths)
        results = read_table(*paths, columns={"arm": "table"}).results()
        assert {run.arm for run in results} == {"a.csv", "b.csv"}

    def test_a_sweep_may_span_them(self, files):
        assert holds(read_table(*files(shifted(BASE, 0.1, lr=1), shifted(BASE, 0, lr=2))), BASE)

    def test_rungs_and_trunks_of_one_name_stay_apart(self, files):
        small, large = (shifted(rows, 0, rung="s", trunk="t") for rows in (BASE[:3], BASE[-3:]))
        results = read_table(*files(small, large)).results()
        assert {run.rung for run in results} == {None}
        assert len({run.trunk for run in results}) == 2
        results = read_table(*files(small, shifted(small, 0.1, arm="new"))).results()
        assert {run.rung for run in results} == {"s"}

    @pytest.mark.parametrize(
        ("other", "role", "names"),
        [
            ([{**row, "val_loss": row["loss"], "loss": 9} for row in NEW], "loss", "val_loss|loss"),
            (renamed(NEW, loss="val_bpb"), "loss", "val_bpb|loss"),
            (renamed(NEW, arm=None), "arm", "arm|table"),
        ],
    )
    def test_different_columns_are_refused_and_the_advice_works(self, files, other, role, names):
        paths = files(BASE, other)
        with pytest.raises(UserError) as refusal:
            read_table(*paths)
        assert f"--column '{role}={names}'" in str(refusal.value)
        assert holds(read_table(*paths, columns={role: names}), EQUAL)


def test_a_sweep_that_stops_short_of_its_best_rate_makes_no_arm_better(path):
    def swept(rows, rates):
        return [
            {**row, "lr": rate, "loss": row["loss"] + 0.02 * math.log(rate / 0.002) ** 2}
            for row in rows
            for rate in rates
        ]

    rows = swept(BASE, [1e-4, 2e-4, 4e-4]) + swept(NEW, [1e-3, 2e-3, 4e-3])
    raw = fit(write(path, rows), "--baseline", "base")
    assert raw["verdicts"]["new"]["outcome"] == "cannot tell"
    assert any(re.search("lr .* 5 of base", warning) for warning in raw["warnings"])


@pytest.mark.parametrize("name", ["val_file", "input_val_bin", "n_vocab", "eval_set"])
def test_arms_that_are_scored_on_different_things_are_refused(path, name):
    write(path, shifted(BASE, 0, **{name: 1}) + shifted(NEW, -0.3, **{name: 2}))
    with pytest.raises(UserError, match=name):
        read_table(path)


def test_any_other_column_in_which_arms_differ_is_named(path):
    write(path, shifted(BASE, 0, precision="fp32") + shifted(NEW, 0, precision="fp8"))
    assert "precision (fp32, fp8)" in read_table(path).warnings[0]


@pytest.mark.parametrize("name", ["val/ce", "vloss", "metrics/eval/LanguageCrossEntropy"])
def test_a_held_out_loss_is_found_under_other_names(path, name):
    assert read_table(write(path, shifted(EQUAL, 0, **{name: 3}))).columns["loss"] == name


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("run_state", "done", "crashed"), ("finished", True, False)]
)
def test_a_status_is_found_under_other_names(path, name, good, bad):
    write(path, shifted(BASE, 0, **{name: good}) + shifted(NEW, 0, **{name: bad}))
    assert {run.arm for run in read_table(path).results()} == {"base"}


@pytest.mark.parametrize("scale", [1, 100])
def test_a_score_under_a_benchmarks_name_is_not_taken_for_a_loss(path, scale):
    write(path, shifted(EQUAL, 0, hellaswag=0.4 * scale))
    with pytest.raises(UserError, match="--higher-is-better"):
        read_table(path, columns={"loss": "hellaswag"})


def test_tables_that_may_measure_different_things_are_not_joined(path):
    write(path, BASE)
    for other in renamed(NEW, loss="val_loss"), shifted(NEW, 0, dataset="stories"):
        with pytest.raises(UserError, match=r"val_loss|dataset"):
            read_table(path, write(path.with_name("other.csv"), other))


def test_a_table_without_compute_must_be_of_one_size(path):
    rows = [{"arm": "ab"[n % 2], "seed": n, "d_model": 64 * n, "loss": 3} for n in range(1, 7)]
    with pytest.raises(UserError, match="d_model"):
        read_table(write(path, rows))


def test_an_arm_that_loses_seeds_is_said_to_be_flattered(path):
    write(path, EQUAL + shifted(NEW[:2], math.nan, seed=9))
    assert re.search(r"^2 .* 17 .* new", read_table(path).warnings[0])


def test_a_spreadsheets_total_is_no_run(tmp_path):
    (path := tmp_path / "a.csv").write_text("arm,flops,loss\na,1e18,3\na,2e18,2\nTotal,3e18,5\n")
    assert [row.arm for row in read_table(path).results()] == ["a", "a"]
