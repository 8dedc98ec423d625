"""The standard's formulas, against examples worked on paper."""

from pytest import approx

from vnpu.monitor import measures


def test_deviation_counts_a_slice_that_gets_too_much_as_well():
    # 400 x 25% = 100, 400 x 25% = 100, 400 x 50% = 200.
    assert [measures.deviation(400, *own) for own in ((0.25, 92), (0.25, 103), (0.5, 200))] == approx([8, 3, 0])


def test_loss():
    # 1 - (12 x 8) / (60 x 2) = 0.2, for two of eight cores.
    assert measures.loss(12, 60, 2 / 8) == approx(0.2)
    assert measures.loss(12, 48, 2 / 8) == 0
    assert measures.loss(12, 40, 2 / 8) == approx(-0.2)


def test_fluctuation():
    assert measures.fluctuation([0.44, 0.40, 0.50, 0.41]) == approx(1.25)
    assert measures.fluctuation([0.4]) == 1
    assert measures.fluctuation([]) is None


def test_a_card_without_a_reading_counts_as_full_while_occupied():
    samples = [(True, 0.5), (True, None), (False, None), (False, 0.0), (True, 0.3)]
    assert measures.card_utilization(samples) == approx(1.8 / 5)
    assert measures.card_utilization(samples, only_occupied=True) == approx(1.8 / 3)
    assert measures.card_utilization([(False, None)], only_occupied=True) is None


def test_a_failed_card_lowers_the_clusters_utilization():
    assert measures.cluster_utilization([0.9, 0.6, None]) == approx(0.5)


def test_a_tasks_periods_count_by_their_length():
    # (30 x 0.8 + 10 x (0.2 + 0.6) / 2) / 40 = 0.7.
    assert measures.task_utilization([(30, [0.8]), (10, [0.2, 0.6])]) == approx(0.7)
    assert measures.task_utilization([]) is None


def test_success_rate():
    assert measures.success_rate(18, 20) == approx(0.9)
    assert measures.success_rate(0, 0) is None
