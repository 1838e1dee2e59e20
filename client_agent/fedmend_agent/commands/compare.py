"""`client_agent compare`: the shared model beside one trained on this site's rows alone."""

from dataclasses import asdict
from typing import Annotated

import typer

from fedmend.errors import InvalidError
from fedmend.terminal import JsonFlag, escape_control_characters, print_json, print_table
from fedmend_agent.site_directory import DEFAULT_HOME, HomeOption, SiteDirectory
lazy from fedmend.engine.local_comparison import LocalComparison, compare_with_local_model
lazy from fedmend.study.metrics import CONFIDENCE, MEASURE_TITLES, Estimate
lazy from fedmend.study.spec import StudySpec
lazy from fedmend_agent.connection.identity import SiteIdentity
lazy from fedmend_agent.labels import overlay
lazy from fedmend_agent.work import assessed_models, row_hashes
lazy from fedmend_agent.work.site_rows import build_site_data


def compare_models(
    study: Annotated[
        str | None, typer.Argument(help="The study's name. Needed if the site has several.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonFlag = False,
) -> None:
    """Score the shared model and a locally trained one on the held-out rows. Nothing is sent."""
    site_directory = SiteDirectory(home)
    config = site_directory.load_config()
    spec, stage, shared_arrays = assessed_models.load_model(site_directory, study)
    if not spec.data.holdout_fraction:
        cause = "sets `data.test`" if spec.data.test else "has `data.holdout` = 0"
        raise InvalidError(
            f"{spec.name} {cause}, so its model is trained on all of the site's rows"
        )
    dataset = site_directory.load_dataset(spec)
    with site_directory.open_store() as store:
        corrected = overlay.get_labels(store, spec, dataset, overlay.get_latest_version(store))
    site_data = build_site_data(
        SiteIdentity.load(site_directory.identity_file).site,
        dataset,
        corrected,
        row_hashes.get_holdout_mask(spec, dataset),
        min_rows=config.policy.min_rows,
    )
    components = site_directory.load_components(spec)
    if not (comparison := compare_with_local_model(components, site_data, shared_arrays)):
        raise InvalidError(f"none of this site's {len(dataset):,} rows is held out in {spec.name}")
    if as_json:
        metrics = {"shared": asdict(comparison.shared), "local": asdict(comparison.local)}
        print_json({"study": spec.name, "stage": stage, **metrics})
    else:
        _print_comparison(spec, stage, comparison, int(site_data.training_row_counts[0]))


def _print_comparison(
    spec: StudySpec, stage: int, comparison: LocalComparison, training_row_count: int
) -> None:
    shared, local = comparison.shared, comparison.local
    training = "the final training" if stage > spec.budget.stages else f"stage {stage}"
    print(
        f"{spec.name}: the shared model of {training}, and a local model trained on this site's "
        f"{training_row_count:,} rows.\n"
        f"Both are scored on its {shared.rows:,} held-out rows, with {CONFIDENCE:.0%} intervals. "
        "Nothing was sent.\n"
    )
    rows = [
        (title, *(_format_estimate(model.measures.get(name)) for model in (shared, local)))
        for name, title in MEASURE_TITLES.items()
        if name in shared.measures or name in local.measures
    ]
    print_table(["measure", "shared", "local"], rows)
    print()
    if shared.positive_class is not None:
        class_name = escape_control_characters(spec.classes[shared.positive_class])
        print(f"The positive class is {class_name}.")
    if shared.constant_accuracy is not None:
        print(f"A constant guess has an accuracy of {shared.constant_accuracy:.3f}.")
    print("Held-out labels that have not been reviewed may be wrong.")


def _format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    return f"{estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"
