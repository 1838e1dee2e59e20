"""The predictions that simulated sites supply to a study whose `model.kind` is "given"."""

from fedmend.arrays import Floats, Ints
from fedmend.errors import InvalidError
from fedmend.models.probabilities import check_probabilities
from fedmend.user_code import load_function
from fedmend_workbench.scenario.instance import ScenarioInstance


def compute_predictions(instance: ScenarioInstance, labels: Ints) -> tuple[Floats, Floats]:
    """Return the (rows, classes) probabilities of the training rows and of the test rows.

    They are the features themselves, unless `data.predictions` names a function. That is called
    with the training features, their current `labels` and the test features.
    """
    features, test_features = instance.features, instance.test_set.features
    source, values = "x_train and x_test", (features, test_features)
    if location := instance.scenario.data.predictions:
        source = str(location)
        values = load_function(location)(features.copy(), labels.copy(), test_features.copy())
        if not isinstance(values, tuple) or len(values) != 2:
            raise InvalidError(
                f"{source} returned {type(values).__name__}; expected a tuple of the training "
                "rows' and the test rows' probabilities"
            )
    task = instance.base_study.label_task
    try:
        return (
            check_probabilities(values[0], task, len(features)),
            check_probabilities(values[1], task, len(test_features), "test row {}".format),
        )
    except InvalidError as error:
        raise InvalidError(f'model.kind = "given" reads {source}: {error}') from None
