"""Selection of a model's files from a listing."""

import pytest

from callwright.backends.embedded.gguf_files import select_gguf_files
from callwright.errors import SetupError


@pytest.mark.parametrize(
    ("names", "quantization", "expected"),
    [
        (["mmproj-F16", "m-BF16", "m-f16", "m.Q4_K_M"], None, "m.Q4_K_M"),
        (["mmproj-F16", "m-BF16", "m-f16"], "F16", "m-f16"),
        (["mtp-m-Q4_0", "m-Q4_K_M", "m-Q8_0"], None, "m-Q4_K_M"),
        (["eagle3-m-Q8_0", "m-MXFP4"], None, "m-MXFP4"),
        (["dflash-m-Q4_K_M", "m-17GB-KQuant-Q4_K_M"], "Q4_K_M", "m-17GB-KQuant-Q4_K_M"),
        (["m-DSpark-Q4_0", "x/m-DFlash2-Q4_0", "m-draft-Q4_0", "m-Q8_0"], None, "m-Q8_0"),
        (["MTP/m-Q4_0", "m-Q4_0-MTP", "m-Q8_0"], None, "m-Q8_0"),
        (["m-MTP-Q4_0", "m-MTP-Q8_0"], None, "m-MTP-Q4_0"),
        (["m-MTP-Q4_0", "m-Q4_0"], "MTP-Q4_0", "m-MTP-Q4_0"),
        (["imatrix", "m.imatrix", "m-imatrix-Q5_K_M"], None, "m-imatrix-Q5_K_M"),
        (["imatrix", "mtp-m-Q4_0"], None, None),
    ],
)
def test_model_is_selected_instead_of_auxiliary_files(names, quantization, expected):
    selected = select_gguf_files([f"{name}.gguf" for name in names], quantization, "o/m")
    assert selected == ([f"{expected}.gguf"] if expected else [])


def test_shards_are_selected_in_order():
    shards = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    files = ["m.Q4_K_M.gguf", "mtp-Q8_0.gguf", *reversed(shards)]
    assert select_gguf_files(files, "q8_0", "o/m") == shards


def test_error_for_a_missing_quantization_lists_the_models():
    with pytest.raises(SetupError, match=r"no Q2_K file.*m\.Q4_K_M\.gguf"):
        select_gguf_files(["m.Q4_K_M.gguf", "m-draft-Q2_K.gguf"], "Q2_K", "o/m")
