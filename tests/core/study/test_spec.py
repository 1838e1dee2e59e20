import pytest

from fedmend.engine.components import StudyComponents
from fedmend.errors import InvalidError, LimitError
from fedmend.study.spec import StudySpec
from tests.support.studies import make_study

MINIMAL = """
classes = ["no", "yes"]
[data]
kind = "table"
features = ["age", "ward"]
categories = { ward = ["east", "west", "north"] }
[budget]
stages = 3
reviews_per_stage = 60
"""


def test_minimal_study_parses_and_round_trips():
    spec = StudySpec.from_toml(MINIMAL, "s.toml")
    assert (spec.data.input_shape, spec.budget.total) == ((4,), 180)
    assert StudySpec.from_toml(spec.to_toml(), "again") == spec


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stages", "stagse", "budget: unknown key 'stagse'; did you mean 'stages'"),
        ('"no", "yes"', '"Yes", "yes "', "classes must differ"),
        ('"no", "yes"', '"yes"', "classes: .*at least 2"),
        ("classes", 'sites = ["Zürich"]\nclasses', "sites.0: 'Zürich' is not a name: use up to"),
        ("= 60", "= -1", "reviews_per_stage"),
        ("reviews_per_stage = 60", "", "`reviews_per_stage` is needed"),
        ("{ ward", "{ wing", "'wing', which is not in `features`"),
        ('"age"', '"Label"', "columns must differ"),
        ("[budget]", "[budget", "not valid TOML"),
        ("[budget]", '[model]\nkind = "cnn"\n[budget]', "the cnn needs"),
        ("[budget]", '[deadlines]\nreview = "soon"\n[budget]', "deadlines.review"),
    ],
)
def test_invalid_file_raises_error_naming_the_key(old, new, message):
    with pytest.raises(InvalidError, match=f"s.toml: .*{message}"):
        StudySpec.from_toml(MINIMAL.replace(old, new), "s.toml")


@pytest.mark.parametrize("text", ["#" * (2 << 20), "a = " + "[" * 5_000 + "]" * 5_000], ids=len)
def test_huge_or_deeply_nested_file_raises_limit_error(text):
    with pytest.raises(LimitError):
        StudySpec.from_toml(text, "s.toml")


def test_byte_order_mark_is_ignored(tmp_path):
    (path := tmp_path / "s.toml").write_text(MINIMAL, encoding="utf-8-sig", newline="\r\n")
    assert StudySpec.load(path) == StudySpec.from_toml(MINIMAL, "s.toml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"selector": "gpaeck"}, "unknown selector 'gpaeck'; did you mean 'gpaec'"),
        ({"selector": "oracle"}, "unknown selector 'oracle'"),
        ({"learner": "known-matrix"}, "unknown learner 'known-matrix'"),
        ({"options": {"round": 3}}, "unknown option 'round'; did you mean 'rounds'"),
        ({"options": {"rounds": 0}}, "options: rounds"),
        ({"model": {"kind": "custom", "name": "ours"}}, "'ours' is not set up on this machine"),
        ({"model": {"hidden": [65_536, 65_536]}}, "weights to train"),
    ],
)
def test_unknown_component_or_option_raises_invalid_error(changes, message):
    with pytest.raises(InvalidError, match=message):
        StudyComponents.from_spec(make_study(**changes))
