import json
import re

import torch

from convscope.results.diagnosis import SELF_TESTS
from helpers import python


def test_doctor_proves_the_set_up():
    done = python("-m", "convscope", "doctor", "--json")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert [checks[name]["status"] for name in ("listener", "GPU", *SELF_TESTS)] == ["ok"] * 5, (
        done.stdout
    )
    assert done.returncode == 0 and torch.cuda.get_device_name() in checks["GPU"]["finding"]
    assert len(re.findall(r"\beng\d+", checks["recording"]["finding"])) == 6
    assert checks["forcing"]["finding"].startswith("eng")
    assert "for CUDA up to" in checks["driver"]["finding"]
