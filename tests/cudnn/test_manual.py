"""The manual's examples run, with the CPU standing in for the GPU and with batches of one.

A command that starts a script runs up to that start: other tests have the rest.
"""

import contextlib
import functools
import glob
import re
import shutil
from collections import OrderedDict

import pytest
import torch
from torch import nn

import convscope
from convscope.bench import client
from convscope.blocks.block import Block
from convscope.launch import script
from convscope.native import build, extension, recipe
from convscope.tuning.auto import block
from convscope.values.device import CPU
from helpers import SAMPLES
from manual import PAGES, blocks, command_lines

CODE = {code: page.stem for page in PAGES for code in blocks(page.read_text(), "python")}
LINES = {tuple(words): None for page in PAGES for words in command_lines(page.read_text())}
# These take a GPU, a compiler or a whole network. test_manual_names.py checks their options.
TOO_MUCH = re.compile(r"^(profile|doctor|build)\b|torchvision:|timm:| \./server\b")


def network():
    def stage():
        return nn.Sequential(nn.Sequential(OrderedDict(conv2=nn.Conv2d(2, 2, 1, bias=False))))

    parts = OrderedDict(conv1=nn.Conv2d(2, 2, 1, bias=False), layer1=stage(), layer4=stage())
    return nn.Sequential(parts)


def names_in_scope():
    model, x = network(), torch.ones(2, 2, 4, 4)

    def train(batch=x):
        model(batch).sum().backward()

    with convscope.record(model) as recording:
        train()
    names = {"torch": torch, "convscope": convscope, "model": model, "x": x, "batches": [x, x]}
    names |= {"problem": recording[0].problem, "recording": recording}
    return names | {"train": train, "step": train}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, recording = tmp_path_factory.mktemp("manual"), names_in_scope()["recording"]
    names = "run run.rank0 run.rank1 after batch1 batch32 eager compiled"
    for name in names.split():
        recording.save(folder / f"{name}.json")
    for name in ("old.json", "new.json"):
        shutil.copy(SAMPLES / "comparison-1.json", folder / name)
    shutil.copy(SAMPLES / "traces" / "audio-training.json.gz", folder / "trace.json.gz")
    convscope.tune(recording, device="cpu", output=folder / "picks.json")
    extension.module.begin_kernel_file()
    (folder / "picks.kernels").write_bytes(extension.module.finish_kernel_file("the CPU"))
    for name in ("train.py", "serve.py"):
        (folder / name).touch()
    (folder / "tests").symlink_to(SAMPLES.parent)
    (folder / "cache").mkdir()
    builds = build.built(recipe.EXTENSION).parent
    (folder / "cache" / builds.name).symlink_to(builds)
    return folder


@pytest.fixture(autouse=True)
def on_the_cpu(files, tmp_path, monkeypatch):
    extension.load()
    shutil.copytree(files, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONVSCOPE_CACHE", str(files / "cache"))
    monkeypatch.setattr(client, "device_index", lambda device: CPU)


@pytest.mark.filterwarnings("ignore")  # a rule for cuDNN has no effect here, and says so
@pytest.mark.parametrize("code", CODE, ids=CODE.values())
def test_a_python_example_runs(code, monkeypatch):
    started, start = [], block.start
    monkeypatch.setattr(block, "start", lambda *given: started.append(start(*given)) or started[-1])
    monkeypatch.setattr(convscope, "force", functools.partial(convscope.force, fallback=True))
    served, start_block = [], Block.start
    monkeypatch.setattr(Block, "start", lambda self: served.append(self) or start_block(self))
    try:
        exec(re.sub(r"input=\(\d+", "input=(1", code), names_in_scope())
    finally:
        for running in started:  # which would last until the process ends
            running.__exit__(None, None, None)
        for opened in served:
            with contextlib.suppress(convscope.InputError):  # the example has stopped it
                opened.stop()


class Started(Exception):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "words", [words for words in LINES if not TOO_MUCH.search(" ".join(words))], ids=" ".join
)
def test_a_command_runs(cli, words, monkeypatch):
    def start(*_):
        raise Started

    monkeypatch.setattr(script.os, "execve", start)
    monkeypatch.setattr("convscope.advice.explain.KeptScript", start)
    words = [name for word in words for name in sorted(glob.glob(word)) or [word]]
    if "--input" in words:
        shape = words.index("--input") + 1
        words[shape] = re.sub(r"^\d+", "1", words[shape])
    if any(word.endswith(".py") for word in words):
        with pytest.raises(Started):
            print(cli(*words))
    else:
        status, _, err = cli(*words)
        assert status == 0 or "holds no picks" in err, err
