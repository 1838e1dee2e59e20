"""What a site is told about a column that is far from the consortium's range."""

import numpy as np

from fedmend.site.feature_ranges import RANGES_KEY
from fedmend.study.tasks import Phase, Task
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.work import assessed_models, data_questions
from tests.support.studies import make_study


def test_question_names_the_column_until_its_unit_is_mapped(tmp_path):
    spec = make_study(name="heart", data={"kind": "table", "features": ["age", "cholesterol"]})
    rows = (f"{40 + index},{6 + index % 3 / 10},a" for index in range(40))
    (data_path := tmp_path / "rows.csv").write_text("\n".join(["age,cholesterol,label", *rows]))
    (site_directory := SiteDirectory(tmp_path / "site")).create(data_path)
    assert data_questions.list_questions(site_directory) == []

    ranges = np.log2([[[30, 90], [150, 400]]] * 2, dtype=np.float32)
    task = Task(Phase.ASSESS, 1, 0, 0, {RANGES_KEY: ranges})
    assessed_models.save_model(site_directory, spec, task)
    (question,) = data_questions.list_questions(site_directory)
    assert question.startswith("heart: column 'cholesterol' has a median of 6.1 here")
    assert "150 to 400 at most sites" in question

    with site_directory.config_file.open("a") as file:
        file.write("\n[mapping.heart]\nunits = { cholesterol = 38.67 }\n")
    assert data_questions.list_questions(site_directory) == []
