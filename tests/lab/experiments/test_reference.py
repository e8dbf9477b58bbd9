"""The guide to experiments leaves the file's keys to the reference, which prints this docstring."""

from typing import get_args

import manifold
from manifold.lab.experiments import records


def test_the_docstring_of_run_names_every_key_and_choice_of_the_file():
    tables = (records.Design, records.ExperimentItem, records.Setting)
    keys = {key for table in tables for key in table.model_fields} - {"settings"}
    keys |= {"defaults", "sweep"}
    keys.update(*map(get_args, (records.Arm, records.Measure, records.RowChoice)))
    assert not {key for key in keys if f"`{key}`" not in manifold.experiments.run.__doc__}
