"""The compute mode, which is only read."""

import subprocess

from helpers import run_code

MODES = {"Default": "0", "Prohibited": "2", "Exclusive_Process": "3"}


def test_the_compute_mode_is_read_without_a_context():
    mode, has_context, uuid = run_code("""
        import torch
        from convscope.native.driver import compute_mode
        print(compute_mode(0), torch._C._cuda_hasPrimaryContext(0))
        print(torch.cuda.get_device_properties(0).uuid)
    """).split()
    query = ["nvidia-smi", "--query-gpu=uuid,compute_mode", "--format=csv,noheader"]
    lines = subprocess.check_output(query, text=True).splitlines()
    ours = [line for line in lines if uuid in line] or lines  # a MIG slice has another uuid
    assert has_context == "False" and mode in {MODES[line.split(", ")[1]] for line in ours}
