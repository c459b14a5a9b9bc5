import json

import pytest

from convscope.native import errata
from convscope.native.errata import BACKWARD_DATA, FORWARD, Erratum


def test_built_in_bans_follow_the_versions():
    assert errata.built_in("2.11.0+cu130", 91900) == [Erratum(BACKWARD_DATA, 23, rank=3)]
    assert Erratum(FORWARD, 23, rank=3) in errata.built_in("2.11.0", 91400)
    assert Erratum(FORWARD, 58, architecture=120) in errata.built_in("2.14.1", 92400)


def test_an_errata_file_replaces_the_3d_rules_and_says_what_it_skips(tmp_path, monkeypatch):
    rules = [
        {"operation": "ConvFwd", "engine": 1},
        {"operation": "ConvFwd", "engine": 2, "cudnn_version_end": 90000},
        {"operation": "ConvFwd", "engine": 3, "knob": ["2:4"]},
    ]
    (tmp_path / "errata.json").write_text(json.dumps({"version": 1, "rules": rules}))
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", str(tmp_path / "errata.json"))
    with pytest.warns(UserWarning, match="knob or shape rule"):
        assert errata.errata("2.11.0", 91900) == [Erratum(FORWARD, 1)]
