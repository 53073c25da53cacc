import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fcnn_lightning.sweeps.statistics import Setting, margin, p_value, verdict

SCORES = st.lists(st.integers(0, 5000).map(lambda n: n / 5000), min_size=2, max_size=8, unique=True)


@given(SCORES, SCORES)
def test_intervals_and_tests_agree_with_scipy(ones, others):
    low, high = stats.ttest_1samp(ones, 0).confidence_interval(0.95)
    assert margin(ones) == pytest.approx((high - low) / 2)
    assert p_value(ones, others) == pytest.approx(stats.ttest_ind(ones, others, equal_var=False).pvalue)


@pytest.mark.parametrize(
    ("ones", "others", "words"),
    [
        ([0.90, 0.901, 0.902], [0.88, 0.881, 0.882], "exceeds seed noise"),
        ([0.90, 0.92, 0.88], [0.89, 0.91, 0.88], "within seed noise"),
        ([0.9, 0.9], [0.9, 0.9], "within seed noise"),
        ([0.9], [0.8], "no verdict"),
    ],
)
def test_the_verdict_goes_by_validation_alone(ones, others, words):
    text = verdict([Setting({"a": 1}, ones, test=[0.0]), Setting({"a": 2}, others, test=[1.0])])
    assert "Best on validation: a=1" in text and words in text


def test_a_setting_that_diverged_once_cannot_win():
    assert "a=2" in verdict([Setting({"a": 1}, [0.99], diverged=1), Setting({"a": 2}, [0.5])])
    assert margin([0.5]) is None
