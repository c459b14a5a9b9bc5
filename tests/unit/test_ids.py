import csv
from pathlib import Path

import pytest

from convscope import InputError
from convscope.values.ids import Selector

TABLE = (Path(__file__).parents[1] / "samples" / "ids.tsv").read_text().splitlines()
ROWS = list(csv.DictReader(TABLE, delimiter="\t"))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["text"])
def test_ids_are_read_as_the_table_that_cpp_shares_says(row):
    if row["valid"] == "no":
        with pytest.raises(InputError):
            Selector.parse(row["text"])
        return
    selector = Selector.parse(f" {row['text'].swapcase()} ")
    read, end = selector.pattern, selector.pattern.innermost
    assert row == {
        "text": selector,
        "valid": "yes",
        "route": read.route or "-",
        "engine": "-" if end.engine is None else str(end.engine),
        "knobs": " ".join(f"{knob}={value}" for knob, value in end.knobs.items()) or "-",
        "cudnn": "yes" if read.is_cudnn else "no",
        "parameters": " ".join(f"{k}={v}" for k, v in read.parameters.items()) or "-",
    }


def test_a_routes_parameters_have_one_order_and_count_as_knobs():
    read = Selector.parse("route:tiles:rows=08:depth=2/eng3_k2=1").pattern
    assert read == "route:tiles:depth=2:rows=8/eng3_k2=1"
    assert (read.without_knobs, read.without_inner) == ("route:tiles/eng3", "route:tiles")
