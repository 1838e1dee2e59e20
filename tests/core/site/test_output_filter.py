import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.errors import InvalidError
from fedmend.site import output_filter, worklist
from fedmend.study.ledger import Grant, GrantState, Tally
from fedmend.study.tasks import Field
from tests.support.studies import get_first_step, make_site_data, make_study, run_engine


def test_reply_has_only_declared_fields_with_small_supports_zeroed():
    fields = {"n": Field((2,), "int64", "", "n"), "sum": Field((2, 2), "float32", "", "n")}
    computed = {"n": np.array([[4, 5]]), "sum": np.ones((1, 2, 2)), "ids": np.arange(9)}
    reply = output_filter.filter_reply(fields, computed)
    assert {name: values.tolist() for name, values in reply.items()} == {
        "n": [[0, 5]],
        "sum": [[[0, 0], [1, 1]]],
    }


def test_site_below_min_rows_raises_invalid_error():
    with pytest.raises(InvalidError, match="needs 5 rows"):
        next(
            run_engine(Engine(StudyComponents.from_spec(make_study()), 0), make_site_data([30, 4]))
        )


def test_statistics_of_feature_present_in_few_rows_are_zeroed():
    site_data = make_site_data([30, 30])
    site_data.features[4:30, 2] = np.nan
    _, (reply,) = get_first_step(
        Engine(StudyComponents.from_spec(make_study()), 0), site_data, "describe"
    )
    assert reply.arrays["feature_rows"][:, 2].tolist() == [0, 30]
    assert reply.arrays["feature_mean"][0, 2] == reply.arrays["feature_spread"][0, 2] == 0


def test_reply_shapes_are_independent_of_row_count():
    def get_reply_shapes(row_count):
        steps = run_engine(
            Engine(StudyComponents.from_spec(make_study()), 0),
            make_site_data([row_count, row_count]),
        )
        return [
            {name: values.shape for name, values in block.arrays.items()}
            for _, replies, _ in steps
            for block in replies
        ]

    assert get_reply_shapes(20) == get_reply_shapes(90)


@pytest.mark.parametrize(
    ("reviewed_count", "tally", "expected"),
    [
        (4, Tally(1, 4, 1), None),
        (20, Tally(6, 4, 1), Tally(6)),
        (20, Tally(6, 17, 5), Tally(6)),
        (20, Tally(6, 10, 1), Tally(6, 10, 1)),
        (20, Tally(6, 20, 6), Tally(6, 20, 6)),
    ],
)
def test_tally_reveals_no_count_over_fewer_than_min_rows(reviewed_count, tally, expected):
    assert output_filter.filter_tally(reviewed_count, tally) == expected


@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.booleans()), min_size=5, max_size=40)
)
def test_tally_by_label_leaves_no_small_part_even_by_subtraction(rows):
    labels, is_changed, is_random = np.array(rows).T
    grant = Grant(1, "a", len(rows), is_random.sum(), "", label_quotas=(1, 1, 1))
    tally = worklist.count_changes(grant, labels, is_changed == 1, is_random == 1)
    sent = output_filter.filter_tally(len(rows), tally)
    unlisted_count = len(rows) - sum(part.reviewed for part in sent.by_label)
    sizes = [unlisted_count - sent.random_reviewed, sent.random_reviewed]
    for part in sent.by_label:
        assert part.changed == is_changed[labels == part.label].sum()
        sizes += [part.random_reviewed, part.reviewed - part.random_reviewed]
    assert all(size == 0 or size >= 5 for size in sizes)
    completed = grant.with_progress(len(rows)).transition_to(GrantState.COMPLETED)
    assert completed.with_tally(sent).tally == sent


@given(st.lists(st.integers(0, 12), min_size=1, max_size=8))
def test_rounded_counts_are_multiples_of_min_rows_and_unbiased(counts):
    sites = [f"site-{index}" for index in range(500)]
    rounded = output_filter.round_counts(np.tile(counts, (len(sites), 1)), sites)
    assert not (rounded % 5).any()
    assert np.abs(rounded.cumsum(1) - np.cumsum(counts)).max() < 5
    np.testing.assert_allclose(rounded.mean(0), counts, atol=0.4)
