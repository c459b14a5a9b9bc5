"""A job whose sizes never stop changing."""

import re

import torch

import convscope
from faulty_kernels import spoilt


def test_a_full_recording_keeps_what_tells_most_and_counts_the_rest():
    early, late = torch.nn.Conv1d(1, 1, 1), torch.nn.Conv1d(1, 2, 1)
    model, data = torch.nn.ModuleDict({"early": early, "late": late}), torch.randn(200_000)
    sizes = [(batch, 1, length) for batch in range(1, 11) for length in range(1, 2021)]

    def wrong_at_one_size(output):
        if output.shape == (10, 1, 1, 2000):
            output.mul_(2)

    with (
        spoilt("cpu", forward=wrong_at_one_size),
        torch.no_grad(),
        convscope.record(model, check=True) as recording,
    ):
        for size in [*sizes, (1, 1, 200_000), sizes[0]]:
            early(data[: size[0] * size[2]].view(size))
        late(data[:5].view(1, 1, 5))
    rows = {(row.layer, row.problem.input): row for row in recording}
    assert 20_000 < len(recording) < 20_010
    assert {("late", (1, 1, 5)), ("early", (1, 1, 200_000))} < set(rows)
    assert rows["early", sizes[0]].calls == 2
    assert [site for site, row in rows.items() if row.check.verdict == "wrong"] == [
        ("early", (10, 1, 2000))
    ]
    [left_out] = re.findall(r"is full, so (\d+) calls", " ".join(recording.notes))
    assert int(left_out) + sum(row.calls for row in recording) == len(sizes) + 3
