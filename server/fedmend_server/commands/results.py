"""The text of stage results: the model's measures and the wrong labels that remain."""

from collections.abc import Iterable, Iterator, Sequence

from fedmend.terminal import escape_control_characters, print_table
from fedmend_server import measures
lazy from fedmend.v1.operator_pb2 import ErrorEstimate, Evaluation, Measure, StageResult
lazy from fedmend.v1.site_pb2 import CountEstimate


def iter_result_lines(result: StageResult) -> Iterator[tuple[str, str]]:
    """Yield the label and text of each line that summarizes `result`."""
    if result.HasField("evaluation"):
        leading = _get_leading_measures(result.evaluation)
        for index, measure in enumerate(leading):
            name = result.evaluation.positive_class
            subject = f", for the class {name}" if name else ", as a mean over the labels"
            suffix = subject if measure.name == "sensitivity" else ""
            yield "" if index else "model", _describe_measure(measure) + suffix
        yield "", f"after {result.spent:,} reviews, on {_describe_rows(result)}"
        if result.HasField("comparison"):
            yield "change", _describe_change(result, leading[0])
    if result.HasField("checked_evaluation"):
        checked = result.checked_evaluation
        figure = _describe_measure(_get_leading_measures(checked)[0])
        row_count = measures.format_count(checked.rows, result.noisy)
        yield "checked", f"{figure} on {row_count} held-out rows with reviewed labels"
    if result.HasField("errors"):
        yield "errors", result.errors.description


def format_headline(result: StageResult) -> str:
    """Return the measure of `result` that suits the task, or "" if it was not evaluated."""
    leading = _get_leading_measures(result.evaluation)
    return f"{leading[0].title} {_format_value(leading[0])}" if leading else ""


def format_count_estimate(count: CountEstimate) -> str:
    """Return `count` with its interval."""
    return f"{count.estimate:,.0f} ({count.low:,.0f} to {count.high:,.0f})"


def print_stages(results: Sequence[StageResult]) -> None:
    """Print a row for each of `results`, with the leading measures of the last evaluated one."""
    evaluations = [result.evaluation for result in results if result.HasField("evaluation")]
    leading = _get_leading_measures(evaluations[-1]) if evaluations else []
    columns = {
        "stage": [str(result.stage) for result in results],
        "reviews": [str(result.spent) for result in results],
        "rows": [measures.format_count(result.rows, result.noisy) for result in results],
    }
    for measure in leading:
        stage_measures = (_find_measure(r.evaluation.measures, measure.name) for r in results)
        columns[measure.title] = [_format_value(value) if value else "" for value in stage_measures]
    columns["lowest recall"] = list(map(_format_lowest_recall, results))
    columns["wrong labels"] = list(map(_format_stage_errors, results))
    _print_columns(columns)


def print_result_details(result: StageResult) -> None:
    """Print all measures and error estimates of `result`: pooled, by site and by class."""
    if result.HasField("evaluation"):
        print(f"\nStage {result.stage}'s model, with 95% intervals.{_describe_rule(result)}")
        _print_pooled_measures(result)
        _print_label_measures(result.evaluation, result.noisy)
        _print_site_measures(result.evaluation, "site", result.noisy)
        _print_site_measures(result.checked_evaluation, "site, checked labels", result.noisy)
    if result.HasField("errors"):
        print(f"\n{escape_control_characters(result.errors.description)}")
        print_error_estimates("site", result.errors.by_site)
        print_error_estimates(
            "label" if result.evaluation.labels else "labelled", result.errors.by_class
        )


def print_error_estimates(heading: str, parts: Sequence[ErrorEstimate.Part]) -> None:
    """Print the wrong labels of each of `parts`, whose names go under `heading`."""
    if parts:
        print()
        rows = ([part.name, format_count_estimate(part.count)] for part in parts)
        print_table([heading, "wrong labels (90% interval)"], rows)


def _print_pooled_measures(result: StageResult) -> None:
    pooled, checked = result.evaluation.measures, result.checked_evaluation
    changes = result.comparison.changes
    _print_columns(
        {
            "measure": [measure.title for measure in pooled],
            f"{measures.format_count(result.rows, result.noisy)} rows": list(
                map(_format_estimate, pooled)
            ),
            f"{measures.format_count(checked.rows, result.noisy)} checked rows": [
                _format_estimate(_find_measure(checked.measures, measure.name))
                for measure in pooled
            ],
            f"since stage {result.comparison.baseline_stage}": [
                measures.format_change(changes[name], name) if name in changes else ""
                for name in (measure.name for measure in pooled)
            ],
            "compare with": list(map(_format_baseline, pooled)),
        }
    )
    if result.comparison.note:
        print(escape_control_characters(result.comparison.note))


def _print_site_measures(evaluation: Evaluation, heading: str, is_noisy: bool) -> None:
    if sites := evaluation.sites:
        names = {heading: [site.site for site in sites]}
        print()
        _print_columns(names | _format_parts(evaluation, sites, is_noisy))


def _print_label_measures(evaluation: Evaluation, is_noisy: bool) -> None:
    if labels := evaluation.labels:
        columns = {
            "label": [label.positive_class for label in labels],
            "threshold": [f"{label.threshold:.3f}" for label in labels],
        }
        print()
        _print_columns(columns | _format_parts(evaluation, labels, is_noisy))


def _format_parts(
    evaluation: Evaluation, parts: Sequence[Evaluation | Evaluation.Site], is_noisy: bool
) -> dict[str, list[str]]:
    """Return the columns of rows and of the leading measures of `evaluation`, for its `parts`."""
    columns = {"rows": [measures.format_count(part.rows, is_noisy) for part in parts]}
    for measure in _get_leading_measures(evaluation):
        part_measures = (_find_measure(part.measures, measure.name) for part in parts)
        columns[measure.title] = list(map(_format_estimate, part_measures))
    return columns


def _print_columns(columns: dict[str, list[str]]) -> None:
    """Print `columns`, cells by heading, except those whose cells are all empty."""
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    print_table(list(columns), zip(*columns.values(), strict=True))


def _get_leading_measures(evaluation: Evaluation) -> list[Measure]:
    names = measures.list_leading_measures(evaluation.headline)
    return [measure for name in names if (measure := _find_measure(evaluation.measures, name))]


def _find_measure(candidates: Iterable[Measure], name: str) -> Measure | None:
    return next((measure for measure in candidates if measure.name == name), None)


def _describe_rows(result: StageResult) -> str:
    source = "rows of the test set" if result.trusted else "held-out rows"
    is_unreviewed = not result.trusted and not result.HasField("checked_evaluation")
    qualifier = " with unreviewed labels" if is_unreviewed else ""
    noise_note = ", counted with privacy noise" if result.noisy else ""
    return f"{measures.format_count(result.rows, result.noisy)} {source}{qualifier}{noise_note}"


def _describe_rule(result: StageResult) -> str:
    evaluation = result.evaluation
    if evaluation.labels:
        return (
            " Pooled figures are means over the labels. A measure is blank where a label has too "
            "few cases, so a site's mean can cover fewer labels than the pooled one."
        )
    if not evaluation.HasField("threshold"):
        return ""
    name = escape_control_characters(evaluation.positive_class)
    return f" It predicts {name} from a probability of {evaluation.threshold:.3f}."


def _describe_change(result: StageResult, headline: Measure) -> str:
    comparison = result.comparison
    if headline.name not in comparison.changes:
        return comparison.note or f"{headline.title} has no value to compare with"
    change = measures.format_change(comparison.changes[headline.name], headline.name)
    text = f"{headline.title} {change} since stage {comparison.baseline_stage}"
    return f"{text}. {comparison.note}" if comparison.note else f"{text}, on the same rows"


def _describe_measure(measure: Measure) -> str:
    parts = f"{measure.title} {_format_estimate(measure)}", _format_baseline(measure)
    return ", ".join(filter(None, parts))


def _format_value(measure: Measure) -> str:
    return measures.format_measure(measure.value, measure.name)


def _format_estimate(measure: Measure | None) -> str:
    if measure is None:
        return ""
    if not measure.HasField("low"):
        return _format_value(measure)
    interval = measures.format_interval(measure.low, measure.high, measure.name)
    return f"{_format_value(measure)} ({interval})"


def _format_baseline(measure: Measure) -> str:
    has_baseline = measure.HasField("baseline")
    return measures.format_baseline(measure.baseline, measure.name) if has_baseline else ""


def _format_lowest_recall(result: StageResult) -> str:
    if result.evaluation.positive_class:  # Sensitivity and specificity are the two recalls.
        return ""
    lowest = min(result.recalls, key=lambda class_recall: class_recall.recall, default=None)
    return f"{lowest.recall:.1%} ({lowest.name})" if lowest else ""


def _format_stage_errors(result: StageResult) -> str:
    if not result.HasField("errors"):
        return ""
    suffix = "" if result.errors.review_count else ", the model's guess"
    return format_count_estimate(result.errors.total) + suffix
