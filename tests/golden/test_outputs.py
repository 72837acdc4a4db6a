import json
import lzma

import pytest

from tests.golden.scenarios import NAMES, compute_outputs, get_recording_path


def flatten_json(value, path=""):
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, item in items for key, leaf in flatten_json(item, f"{path}/{name}").items()}
    return {path: repr(value) if isinstance(value, dict | list) else value}


@pytest.mark.parametrize("name", NAMES)
def test_outputs_equal_the_recording(name, tmp_path):
    expected = flatten_json(json.loads(lzma.decompress(get_recording_path(name).read_bytes())))
    actual = flatten_json(compute_outputs(name, tmp_path))
    assert actual.keys() == expected.keys()
    differences = {
        path: (actual[path], value)
        for path, value in expected.items()
        if actual[path] != value
        and not (isinstance(value, float) and actual[path] == pytest.approx(value, rel=1e-6, abs=1e-9))
    }
    assert differences == {}
