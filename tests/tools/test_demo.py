"""The demo itself runs in the demo tier."""

from vnpu.tools import demo, sample_model


def test_the_demos_comparison_can_fail():
    right = str(sample_model.run_directly(sample_model.images(0)).tolist())
    assert [demo.matches("guest", right), demo.matches("batch", right), demo.matches("guest", "")] == [
        True,
        False,
        False,
    ]
