"""The space argument of a run's reproduction command."""

import shlex
import shutil

import pytest

from automed.reporting.command_builder import build_run_command
from automed.run_store.local_run import RunDirectory
from automed.space.file import read_space
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("old", "new", "is_built_in"),
    [
        ("description: ", "# An earlier comment.\ndescription: Earlier wording of ", True),
        ("weight_decay: 0.05", "weight_decay: 0.01", False),
    ],
)
def test_space_is_built_in_unless_its_definition_differs(tmp_path, old, new, is_built_in):
    run = RunDirectory(shutil.copytree(ROOT / "tests/samples/format4/run", tmp_path / "run"))
    text = read_space("auto").text
    assert old in text
    run.space_file.write_text(text.replace(old, new))
    record = run.read_record().model_copy(update={"space": "auto"})
    arguments = shlex.split(build_run_command(run, record))
    assert arguments[1:4] == ["search", "--space", "auto" if is_built_in else str(run.space_file)]
