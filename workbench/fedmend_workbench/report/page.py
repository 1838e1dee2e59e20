"""The HTML report: one file that needs no network and runs no script."""

from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedmend.selection.explanations import get_score_definition, get_score_title
from fedmend_workbench.report.charts import draw_charts
from fedmend_workbench.report.comparison import ERRORS, HONEST_FRACTION, Comparison
from fedmend_workbench.report.series import MIN_SEED_COUNT, SIGNIFICANCE_LEVEL


def render_report(title: str, scenario_text: str, comparison: Comparison) -> str:
    """Return the HTML report of `comparison`, ending with the scenario file's `scenario_text`."""
    environment = Environment(
        loader=PackageLoader("fedmend_workbench.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
    )
    return environment.get_template("page.html").render(
        title=title,
        scenario_text=scenario_text,
        comparison=comparison,
        setting=comparison.summary["setting"],
        charts=draw_charts(comparison),
        headline=comparison.headline,
        errors=ERRORS,
        honest_fraction=HONEST_FRACTION,
        significance_level=SIGNIFICANCE_LEVEL,
        min_seed_count=MIN_SEED_COUNT,
        get_score_title=get_score_title,
        get_score_definition=get_score_definition,
        version=version("fedmend"),
    )
