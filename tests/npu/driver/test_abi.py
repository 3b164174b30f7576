import ctypes
import json

import pytest

from ftbus_agents.npu.driver import abi
from tests.support.needs import outside_data


@pytest.mark.data
@pytest.mark.parametrize("name", [name for name in vars(abi) if name.startswith("dcmi_")])
def test_struct_is_laid_out_as_the_compiler_has_it(name):
    compiled = json.loads(outside_data("dcmi-layout.json").read_text())[name]
    struct = getattr(abi, name)
    assert {field: getattr(struct, field).offset for field, _ in struct._fields_} == compiled[
        "fields"
    ]
    assert ctypes.sizeof(struct) == compiled["size"]


def test_return_codes_are_named():
    assert abi.name_of(-8020) == "-8020 (DCMI_ERR_CODE_RESOURCE_OCCUPIED)"
    assert abi.name_of(-7) == "-7 (an unknown return code)"
