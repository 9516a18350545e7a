import pandas as pd
import pytest

import kernelkit as kk
from kernelkit.core.errors import InputError
from kernelkit.reporting.names import case_names, case_title, shortened
from kernelkit.reporting.table import tabulate


def test_dims_options_and_knobs_become_columns(trial):
    rows = [trial(schedule={"block": 64, "swap": True}, options='{"causal":false}'), trial(tag="torch")]
    table = tabulate(rows).set_axis([7, 7])
    before = table.copy()
    tidy = kk.tidy(table)
    assert tidy[["N", "causal", "block", "swap"]].iloc[0].tolist() == [4096, False, 64, True]
    assert str(tidy["block"].dtype) == "Int64"
    assert tidy["block"].isna().tolist() == [False, True]
    assert tidy[list(table)].equals(before) and table.equals(before)
    assert kk.tidy(tidy).equals(tidy)


def test_a_taken_name_gets_its_source_in_front(trial):
    tidy = kk.tidy(tabulate([trial(schedule={"mode": "fast", "N": 2})])).iloc[0]
    assert tidy[["mode", "schedule_mode", "N", "schedule_N"]].tolist() == ["kernel", "fast", 4096, 2]


def test_an_empty_table_stays_empty():
    assert kk.tidy(tabulate([])).empty


@pytest.mark.parametrize(
    ("table", "cause"), [({"a": [1]}, "not a results table"), ({"dims": ["[1"]}, "dims must hold")]
)
def test_other_tables_are_refused(table, cause):
    with pytest.raises(InputError, match=cause):
        kk.tidy(pd.DataFrame(table))


@pytest.mark.parametrize(
    ("ids", "title", "names"),
    [
        (["f/half/M=1,N=2", "f/half/M=1,N=3"], "f · half · M=1", ["N=2", "N=3"]),
        (["f/half/M=2,N=2", "f/half/M=3,N=3"], "f · half", ["M=N=2", "M=N=3"]),
        (["f/half/M=1", "g/half/N=3"], "f, g · half", ["f", "g"]),
        (["f/half/M=1/0123abcd", "f/half/M=1/4567abcd"], "f · half · M=1", ["f (1)", "f (2)"]),
        (["f/half/M=1,tf32=False,activation=identity,eps=1e-06,validate=True,equation="], "f · half · M=1", ["f"]),
        (["f/half/causal=True,validate=False"], "f · half · causal=True, validate=False", ["f"]),
        (["f/half/tf32=False", "f/half/tf32=True"], "f · half", ["tf32=False", "tf32=True"]),
        (["f/half/N=16777216", "f/half/N=33554432"], "f · half", ["N=16777216", "N=33554432"]),
    ],
)
def test_cases_are_named_by_what_differs_and_never_by_a_digest(ids, title, names):
    assert (case_title(ids), list(case_names(ids).values())) == (title, names)


def test_a_path_and_a_column_of_dicts_are_refused_with_the_cure(trial):
    with pytest.raises(InputError, match=r"read a file with kk\.results"):
        kk.tidy("results.csv")
    with pytest.raises(InputError, match="dims must hold JSON objects, as text"):
        kk.tidy(tabulate([trial()]).assign(dims=[{"N": 1}]))


def test_long_names_are_shortened_only_while_they_stay_distinct():
    alike = [f"{'a' * 30}{middle}{'b' * 30}" for middle in "xy"]
    assert shortened([*alike, "c" * 60, "__d__"]) == [*alike, f"{'c' * 22}…{'c' * 21}", "__d__"]


def test_a_name_keeps_what_differs_or_says_that_it_is_cut():
    ids = [f"op/B={b},H={b + 1},S={1024 * b},D={64 * b},causal={b > 1}" for b in (1, 2)]
    assert case_names(ids)[ids[0]] == "B=1 H=2 S=1024 D=64 causal=False"
    ids = ["op/" + ",".join(f"DIM{at}={at + n}000" for at in range(8)) for n in (1, 2)]
    assert case_names(ids)[ids[0]] == "DIM0=1000 DIM1=2000 DIM2=3000 DIM3=4000 …"
