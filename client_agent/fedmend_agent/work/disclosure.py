"""The page for a privacy officer, built from the Field declarations that filter each reply."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from fedmend.engine.components import StudyComponents
from fedmend.privacy.plan import PrivacyPlan
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Field, Phase
from fedmend.terminal import escape_control_characters
from fedmend.v1.site_pb2 import Refusal
from fedmend_agent.config import Policy
from fedmend_agent.privacy.replies import list_task_positions
from fedmend_agent.work.model_candidates import resolve_candidates
from fedmend_agent.work.model_disclosure import (
    describe_model_assumption,
    describe_model_sharing,
    describe_purpose,
)

_PAGE_TEMPLATE = """\
# What leaves this site in the study "{name}"

{purpose}
It reads {reads}.

## Never sent

Records, images, sample and patient ids, file names, the label or score of any one row, \
reviewers' names, and the text of errors. No message has a field for them.

## The guarantee

{guarantee}{model_assumption}

## Sent to the coordinator

| Step | Field | Numbers, at most | Times, at most | Noise | What it is |
|---|---|---|---|---|---|
{table}

{noise_note}

For each grant the site also sends its state and the number of reviews done. When the grant \
closes it sends, once, how many labels changed, in all and among the rows drawn at random, \
and may split those counts by the label that the rows had. {tally_note}
It says whether it takes part and, if not, gives one of {reason_count} fixed reasons, such as \
that its data has shrunk. Each run of the agent sends a random id, and counts its messages.
The coordinator sees the site's name and network address, and when it is online.

## Who receives it, and what is kept

{updates_note}
The coordinator keeps each update until its round is summed. For as long as it stores the study, \
and in its backups, it keeps the models, the grants and tallies, and each site's {kept} and \
evaluation figures, so that a choice can be replayed. It keeps distances between sites' \
sketches, never the sketches. The site cannot verify what is deleted.
{model_note}

## Limits that this site enforces

{limits}
- It answers at most {policy.max_probes} probes in a stage.
- It runs no code from the coordinator, and sends over TLS only.
- `client_agent sent` lists all that has left, with time, size and digest, and `--values` shows \
the numbers in a reply."""

_PRIVATE_GUARANTEE = """\
**Differential privacy for each patient, with ε = {epsilon:g} and δ = {delta:g} for the whole \
study.** The site adds Gaussian noise before sending, from a secret that stays here. Adding or \
removing one patient, with all of their rows, changes the probability of any outcome by at most a \
factor of e^ε, plus δ. {unit} {trust}

It does not hide facts about the site as a whole, such as its approximate size or error rate. Nor \
does it cover the timing and progress of reviews, a refusal because the data has changed or does \
not fit the study file, or that a patient's case can displace another from a worklist. \
Other studies of the same patients add to ε; `client_agent privacy` shows the total."""
_PRIVATE_LIMITS = """\
- It charges each reply to the study's privacy budget before sending, and never exceeds that \
budget. If the coordinator repeats work, the site raises the noise, and finally refuses.
- It takes part only with at least {policy.min_rows} rows to train on."""

_EXACT_GUARANTEE = """\
**There is none: this study adds no noise.** Gradients and model updates are not anonymous. They \
are computed from patients' records, and whoever holds them may infer that a known person is in \
the data, and may reconstruct records, most easily at a small site. The trained model can reveal \
something of its data too. Treat all of it as personal data, and take part only with a \
coordinator that you trust and have an agreement with. The site serves such a study only with \
`max_epsilon = inf` in its policy."""
_EXACT_LIMITS = """\
- It computes on no fewer than {policy.min_rows} rows, and sends zero for a count or a mean that \
rests on fewer.
- It never answers at the same weights with changed labels or data, as the difference would expose \
the changed rows."""

type _FieldKey = tuple[Phase, str, str]
"""A phase, a field's name and its description."""


def render_disclosure(components: StudyComponents, policy: Policy) -> str:
    """Return Markdown with the guarantee, every field that the study sends, and `policy`."""
    spec, plan = components.spec, components.privacy_plan
    candidates = resolve_candidates(components)
    if columns := [*spec.data.features, *filter(None, [spec.data.text])]:
        columns += spec.classes if spec.label_task.label_shape else [spec.data.label]
        data_read = "the columns " + ", ".join(map(_format_code_span, columns))
    else:
        data_read = f"each of the site's {spec.data.kind}, with its label"
    if encoder := spec.data.encoder:
        data_read += f", through the encoder {_format_code_span(encoder.name)}"
    if spec.data.group:
        data_read += f", and {_format_code_span(spec.data.group)} to tell patients apart"
    if spec.privacy.secure_aggregation:
        updates_note = (
            "Training updates are masked by secure aggregation, so the coordinator sees only their "
            "sum over several sites. It sees every other field separately for each site."
        )
    else:
        updates_note = "The coordinator sees each site's values separately."
    if components.compression.is_enabled:
        updates_note += (
            " Training updates are rounded to a few bits after any noise is added, and sent as "
            "`NAME.codes` and `NAME.scales`. The rounding error stays at the site."
        )
    return _PAGE_TEMPLATE.format(
        name=spec.name,
        purpose=describe_purpose(candidates),
        model_note=describe_model_sharing(components),
        reads=data_read,
        model_assumption=describe_model_assumption(components),
        table="\n".join(_iter_table_lines(candidates)),
        reason_count=len(Refusal.Reason.keys()) - 1,
        updates_note=updates_note,
        policy=policy,
        **(_describe_noise(plan, policy) if plan else _describe_no_noise(spec, policy)),
    )


def _describe_noise(plan: PrivacyPlan, policy: Policy) -> dict[str, str]:
    """Return the parts of the page that are specific to a private study."""
    spec = plan.spec
    if spec.data.group:
        unit = f"Rows with the same {_format_code_span(spec.data.group)} are one patient."
    elif spec.data.group is None:
        unit = (
            "Each row counts as one patient, unless `client_agent check` reports that the data "
            "identifies patients."
        )
    else:
        unit = "Each row counts as one patient, so a person with several is protected less."
    if spec.privacy.secure_aggregation:
        trust = (
            f"This site adds its full noise until you run `client_agent peers {spec.name} --trust "
            "FINGERPRINT`. From then on it adds only its part of the noise of training, and the "
            "guarantee holds only if at most one other site colludes with the coordinator."
        )
    else:
        trust = "This holds whatever the coordinator and the other sites do."
    return {
        "guarantee": _PRIVATE_GUARANTEE.format(
            epsilon=spec.privacy.epsilon, delta=spec.privacy.delta, unit=unit, trust=trust
        ),
        "noise_note": "Each noisy field is a sum over patients. Noise is the standard deviation "
        "added to each number, as a multiple of the most that one patient can change the field. "
        "A field with none depends on no patient. Each reply also states the fraction of the "
        "privacy budget spent.",
        "tally_note": "Each count gets noise of standard deviation "
        f"{plan.get_noise_std(plan.tally_mechanism):.3g}, and a patient is counted at most once "
        "in the study.",
        "kept": "noisy counts, evidence",
        "limits": _PRIVATE_LIMITS.format(policy=policy),
    }


def _describe_no_noise(spec: StudySpec, policy: Policy) -> dict[str, str]:
    """Return the parts of the page that are specific to a study without noise."""
    return {
        "guarantee": _EXACT_GUARANTEE,
        "noise_note": "Every value is sent without added noise.",
        "tally_note": "These counts are exact."
        + " They include the changes to each label." * bool(spec.label_task.label_shape),
        "kept": "counts, evidence",
        "limits": _EXACT_LIMITS.format(policy=policy),
    }


def _iter_table_lines(candidates: Sequence[StudyComponents]) -> Iterator[str]:
    """Yield a line for each field, with the largest size and count among `candidates`."""
    send_counts: Counter[_FieldKey] = Counter()
    sizes: Counter[_FieldKey] = Counter()
    noise_multipliers: defaultdict[_FieldKey, set[float]] = defaultdict(set)
    for candidate in candidates:
        plan, candidate_counts = candidate.privacy_plan, Counter[_FieldKey]()
        for phase, name, field in iter_reply_fields(candidate):
            key = phase, name, field.description
            candidate_counts[key] += 1
            sizes[key] = max(sizes[key], math.prod(field.shape))
            if plan and (mechanism := field.mechanism) and mechanism.sensitivity:
                noise_multipliers[key].add(plan.get_noise_std(mechanism) / mechanism.sensitivity)
        send_counts |= candidate_counts
    for key in sorted(send_counts, key=lambda key: list(Phase).index(key[0])):
        phase, name, description = key
        noise = _format_range(noise_multipliers[key])
        counts = f"{sizes[key]:,} | {send_counts[key]:,}"
        yield f"| {phase} | `{name}` | {counts} | {noise} | {description} |"


def _format_range(values: Collection[float]) -> str:
    if not values:
        return "none"
    return " to ".join(dict.fromkeys(f"{bound:.1f}" for bound in (min(values), max(values))))


def iter_reply_fields(components: StudyComponents) -> Iterator[tuple[Phase, str, Field]]:
    """Yield (phase, name, field) for every reply of a site that receives every task."""
    for stage, phase, round_index in list_task_positions(components):
        for name, field in components.get_reply_fields(phase, stage, round_index).items():
            yield phase, name, field


def _format_code_span(text: str) -> str:
    """Quote `text`, which comes from the study file, so that it cannot inject Markdown."""
    return "`" + escape_control_characters(text).replace("`", "'") + "`"
