"""Records a step of a model, given or named; with no GPU, predicts instead."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from convscope.blocks.recorder import record
from convscope.blocks.rules import ban
from convscope.errors import Error, InputError
from convscope.native import extension
from convscope.native.flags import impose_precision
from convscope.progress import progress
from convscope.results.recording import Recording
from convscope.rows.row import Convolution
from convscope.search.listing import CUDNN
from convscope.tasks.candidates import predict
from convscope.tasks.gpu_properties import read_properties
from convscope.values import files
from convscope.values.words import Basis, Chosen

SPEC_HELP = "Name a model as torchvision:resnet50, timm:NAME or package.module:factory."
# Shapes for a prediction come from a small run on the CPU. Batch norm needs two samples.
PROBE_BATCH = 2


@dataclass(frozen=True, kw_only=True)
class Setup:
    input: tuple[int, ...]
    dtype: str = "float32"  # half types run under autocast
    layout: str = "contiguous"
    training: bool = True
    benchmark: bool = False
    deterministic: bool = False
    allow_tf32: bool = True
    steps: int = 1


def load_model(spec: str) -> torch.nn.Module:
    """With random weights: nothing is downloaded."""
    source, _, name = spec.partition(":")
    if not source or not name:
        raise InputError(f"{spec!r} is not a model. {SPEC_HELP}")
    if source not in ("torchvision", "timm") and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(source)
        if source == "torchvision":
            builder = module.models.get_model_builder(name)
            has_backbone = builder.__module__.split(".")[2] in ("detection", "segmentation")
            model = builder(**{"weights_backbone": None} if has_backbone else {})
        else:
            model = module.create_model(name) if source == "timm" else getattr(module, name)()
    except Exception as error:  # the user's code, which may raise anything
        raise InputError(f"Cannot make {spec}: {type(error).__name__}: {error}") from None
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"{spec} returned {type(model).__name__}, not a torch.nn.Module.")
    return model


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def run_step(model: torch.nn.Module, inputs: object, training: bool) -> None:
    """A forward, and in training a backward that stores no gradient."""
    with torch.set_grad_enabled(training):
        if isinstance(inputs, Mapping):
            output = model(**inputs)
        else:
            output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    outputs = [tensor for tensor in _tensors_in(output) if tensor.requires_grad]
    leaves = [t for t in (*model.parameters(), *_tensors_in(inputs)) if t.requires_grad]
    if training and outputs:
        loss = torch.stack([output.float().square().mean() for output in outputs]).sum()
        torch.autograd.grad(loss, leaves, allow_unused=True)


def record_untouched(model: torch.nn.Module, inputs: object) -> Recording:
    """Records one step, and leaves the model, its gradients and the random state as they were."""
    # weight_norm and its like keep computed tensors as attributes, which deepcopy refuses.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = {id(t): t.detach() for t in attributes if torch.is_tensor(t) and not t.is_leaf}
    twin = copy.deepcopy(model, computed)
    devices = {p.device for p in model.parameters() if p.is_cuda}
    # Under a cap that nothing reaches, PyTorch's autotuner and plan cache stay out of it.
    with torch.random.fork_rng(devices), ban(max_workspace=2**62), record(twin) as recording:
        run_step(twin, inputs, training=model.training and torch.is_grad_enabled())
    return recording


def device_of(model: torch.nn.Module, inputs: object) -> torch.device | None:
    """A model that is still on the CPU is bound for the current GPU, if there is one."""
    tensors = (*model.parameters(), *model.buffers(), *_tensors_in(inputs))
    elsewhere = None if torch.cuda.is_available() else torch.device("cpu")
    return next((tensor.device for tensor in tensors if tensor.is_cuda), elsewhere)


def _record(spec: str, setup: Setup, device: str, follow: bool | str) -> Recording:
    model = load_model(spec).train(setup.training)
    dtype = getattr(torch, setup.dtype)
    half = dtype.itemsize == 2
    try:
        batch = torch.randn(setup.input, device=device, dtype=torch.float32 if half else dtype)
        model.to(device, batch.dtype)
        if setup.layout == "channels_last" and batch.dim() > 3:
            layout = torch.channels_last if batch.dim() == 4 else torch.channels_last_3d
            batch = batch.contiguous(memory_format=layout)
            model.to(memory_format=layout)  # type: ignore[call-overload, unused-ignore]
        with record(model, follow=follow) as recording:
            for _ in range(setup.steps):
                with torch.autocast(batch.device.type, dtype) if half else contextlib.nullcontext():
                    run_step(model, batch, setup.training)
    except Error:
        raise
    except Exception as error:  # the model's code, which may raise anything
        shape = ",".join(map(str, setup.input))
        reason = str(error).partition("\n")[0]
        raise InputError(f"{spec} cannot run on input {shape}: {reason}") from None
    return recording


def impose_flags(setup: Setup) -> None:
    torch.backends.cudnn.benchmark = setup.benchmark
    impose_precision(deterministic=setup.deterministic, allow_tf32=setup.allow_tf32)


def observe_model(spec: str, setup: Setup, device: int, follow: bool | str = False) -> Recording:
    """Sets torch's flags, so it is for the command line only. A negative device is the CPU."""
    impose_flags(setup)
    if device >= torch.cuda.device_count():
        raise Error(f"There is no GPU {device}: torch sees {torch.cuda.device_count()}.")
    return _record(spec, setup, "cpu" if device < 0 else f"cuda:{device}", follow)


def predict_model(spec: str, setup: Setup, gpu: files.PathLike) -> Recording:
    if setup.benchmark:
        raise InputError("The autotuner's picks cannot be predicted. --benchmark needs a GPU.")
    properties = read_properties(gpu)
    batch, probe = setup.input[0], min(setup.input[0], PROBE_BATCH)
    small = dataclasses.replace(setup, input=(probe, *setup.input[1:]), dtype="float32", steps=1)
    rows, answers = [], {}
    for row in progress(_record(spec, small, "cpu", False).convolutions, "Predicting"):
        first, *rest = row.problem.input
        problem = row.problem.replace(
            input=(first * batch // probe if first % probe == 0 else first, *rest),
            dtype=setup.dtype,
            alignment=32,
            deterministic=setup.deterministic,
            allow_tf32=setup.allow_tf32,
        )
        if problem not in answers:
            answers[problem] = predict(problem, properties)
        answer = answers[problem]
        pick = next((c for c in answer if c.id == answer.predicted), None)
        rows.append(
            Convolution(
                row.layer,
                problem,
                answer.backend or CUDNN,
                answer.predicted,
                row.calls,
                chosen=Chosen.PREDICTED if answer.reliable else Chosen.UNRELIABLE,
                notes=pick.notes if pick else (),
                workspace=pick.workspace if pick else None,
            )
        )
    notes = [
        "These are what benchmark=False would pick, by cuDNN's heuristics with no GPU. For 1x1 "
        "filters, marked unreliable, the real pick differs about half the time."
    ]
    return Recording(extension.environment(properties.name), Basis.PREDICTED, 1, notes, rows)
