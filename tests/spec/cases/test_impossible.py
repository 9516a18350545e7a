import pytest

import kernelkit as kk
from kernelkit.core.errors import InputError


@pytest.mark.parametrize(
    ("op", "values", "cause"),
    [
        ("max_pool", {"kernel_size": 2}, "too small"),
        ("max_pool", {"kernel_size": 2, "B": 1 << 20}, "too small"),
        ("conv", {"padding": (1, 1)}, "padding"),
        ("conv", {"KH": 30}, "[Kk]ernel size"),
        ("conv", {"groups": 3}, "groups"),
    ],
)
def test_a_case_that_the_reference_cannot_run_is_refused(op, values, cause):
    with pytest.raises(InputError, match=rf"reference raised .*{cause}.*the depth too.*\[0, 1, 1\]"):
        kk.op(op).case(**values)


def test_one_number_covers_the_depth_too():
    case = kk.op("conv").case(B=2, C=8, H=9, W=11, K=12, KH=3, KW=3, padding=1)
    assert case.reference(*case.inputs("cpu")).shape == (2, 12, 3, 9, 11)
