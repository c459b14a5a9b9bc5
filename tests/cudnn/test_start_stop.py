"""Blocks that are opened by start(), as a server opens them."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import convscope
from convscope import InputError, Pick, Problem
from helpers import convolve, picks_for, tensors_for
from launching import in_fork

PROBLEM = Problem((2, 4, 16), (6, 4, 3))
SERVER = """
import gc, os, sys, threading, torch, convscope

def serve(who):
    with convscope.record() as recording:
        torch.conv1d(torch.ones(2, 4, 16), torch.ones(6, 4, 3))
    print(who, recording[0].algorithm, flush=True)

threading.Thread(target=lambda: convscope.apply("picks.json").start()).start()
[thread.join() for thread in threading.enumerate()[1:]]
convscope.force("native", layers="absent").start()
gc.collect()
serve("parent")
with convscope.force("route:fft"):
    if not os.fork():
        serve("child")
        sys.exit()
    os.wait()
"""


def test_started_picks_serve_every_thread_until_another_stops_them(device):
    x, weight = tensors_for(PROBLEM, device)[:2]
    block = convscope.apply(picks_for(device, Pick(PROBLEM, "route:direct")))
    recorder = convscope.record()
    with ThreadPoolExecutor(16) as workers:
        recording, applied = recorder.start(), workers.submit(block.start).result()
        alone = convolve(PROBLEM, x, weight)
        results = list(workers.map(lambda _: convolve(PROBLEM, x, weight), range(64)))
        assert block.stop() is applied
        workers.submit(convolve, PROBLEM, x, weight).result()
    assert recorder.stop() is recording and applied.share == 1
    assert all(torch.equal(result, alone) for result in results)
    assert [(row.chosen == "pick", row.calls) for row in recording] == [(True, 65), (False, 1)]


def test_starting_twice_and_stopping_twice_are_refused():
    block = convscope.ban("fft")
    for _ in range(2):
        block.start()
        with pytest.raises(InputError, match="already been started"):
            block.start()
        block.stop()
        with pytest.raises(InputError, match="not started"):
            block.stop()


def test_a_block_is_taken_while_it_starts_and_free_if_that_fails(monkeypatch):
    block = convscope.ban("fft")

    def start_on_another_thread():
        patch.undo()
        with ThreadPoolExecutor() as other:
            other.submit(block.start).result()

    with monkeypatch.context() as patch, pytest.raises(InputError, match="already been started"):
        patch.setattr("convscope.blocks.rules.attach", start_on_another_thread)
        block.start()
    block.start()
    block.stop()


def test_a_block_that_nobody_keeps_lasts_for_the_process_and_its_forks(tmp_path):
    picks_for("cpu", Pick(PROBLEM, "route:direct")).save(tmp_path / "picks.json")
    (tmp_path / "server.py").write_text(SERVER)
    # In Python the variable is nobody's business, or it would reach the tuner's worker too.
    environment = os.environ | {"CONVSCOPE_PICKS": "missing.json"}
    done = in_fork(["python", "server.py"], environment, tmp_path)
    assert (done.returncode, done.stdout) == (0, "parent route:direct\nchild route:direct\n")
    assert done.stderr.count("'absent' matched no convolution") == 1
    assert "Traceback" not in done.stderr and "CONVSCOPE_PICKS" not in done.stderr
