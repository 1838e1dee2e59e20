"""The site's half of the engine: compute the reply to a task."""

from collections.abc import Iterator, Sequence

from fedmend.engine.components import StudyComponents
from fedmend.privacy.noise import NoiseSource
from fedmend.site import output_filter
from fedmend.site.site_data import SiteData
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Phase, Replies, Task


def execute_task(
    components: StudyComponents,
    site_data: SiteData,
    task: Task,
    sites: Sequence[str],
    noise: NoiseSource | None = None,
) -> Iterator[Replies]:
    """Yield the replies of `sites` to `task` in blocks, each after the output filter.

    `sites` is a subset of `site_data.sites`. The call updates `site_data.memory` in place. `noise`
    is required if the study has a finite `privacy.epsilon`.
    """
    components = components.resolve_model(task.arrays)
    fields = components.get_reply_fields(task.phase, task.stage, task.round)
    task = components.scheme.restrict_task(task)
    site_indices = site_data.get_site_indices(sites)
    output_filter.check_row_count(site_data.training_row_counts[site_indices], site_data.min_rows)
    if task.phase is Phase.DESCRIBE:
        site_data.clear_stage_memory()
    network, scheme = components.network, components.scheme
    block_size = network.sites_per_block if task.phase is Phase.TRAIN else len(sites)
    for start in range(0, len(sites), block_size):
        block = slice(start, start + block_size)
        context = TaskContext(
            task,
            network,
            site_data,
            site_indices[block],
            noise if components.privacy_plan else None,
        )
        arrays = scheme.filter_reply(context, fields, scheme.compute_reply(context), noise)
        arrays = components.compression.encode_reply(context, fields, arrays)
        yield Replies(tuple(sites[block]), arrays)
