"""The separation of read access and write access to a run."""

import pytest

from automed import InputError
from automed.run_store.local_run import RunDirectory, RunWriter
from automed.run_store.store import RunStore
from tests.helpers import ROOT


def test_only_the_opened_writer_modifies_a_run(location):
    record = RunDirectory(ROOT / "tests/samples/format4/run").read_record()
    store = RunStore(location)
    run = store.create_run("study", "")
    with run.open_writer(is_new=True) as writer:
        assert isinstance(writer, RunWriter) and not hasattr(run, "save_record")
        writer.save_record(record)
        assert store.find_run("study").get_state() == "running"
    assert store.find_run("study").read_record() == record
    with pytest.raises(InputError, match="already exists"), run.open_writer(is_new=True):
        pass
