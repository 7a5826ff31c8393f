"""Messages and progress bars follow the configuration of the "automed" logger."""

import logging
import subprocess
import sys
from logging.handlers import BufferingHandler

import pytest
from rich.console import Console

import automed
from automed.core import console
from tests.helpers import TINY_SPACE

CONFIGURE_BEFORE_IMPORT = """
import logging, sys
logger = logging.getLogger("automed")
logger.setLevel(logging.WARNING)
logger.addHandler(logging.StreamHandler(sys.stdout))
from automed.core import console
console.logger.info("hidden")
console.logger.warning("shown")
"""


@pytest.fixture
def logger(monkeypatch):
    """The "automed" logger, with a console that behaves as on a terminal."""
    monkeypatch.setenv("TERM", "xterm")
    terminal = Console(stderr=True, force_terminal=True, markup=False, highlight=False)
    monkeypatch.setattr(console.stderr, "__dict__", terminal.__dict__)
    logger = logging.getLogger("automed")
    original_level = logger.level
    yield logger
    logger.setLevel(original_level)


def emit_message_and_progress(logger):
    logger.info("Message [bold]\x1b[2J")
    assert list(console.track_progress(range(3), 3, "Counting")) == [0, 1, 2]
    bar = console.DownloadProgressBar("archive.npz")
    bar.update(1)
    bar.close()


def test_default_prints_messages_and_progress_to_stderr(logger, capfd):
    emit_message_and_progress(logger)
    output = capfd.readouterr()
    assert output.out == "" and r"Message [bold]\x1b[2J" in output.err
    assert "Counting" in output.err and "archive.npz" in output.err


def test_error_level_silences_messages_and_progress(logger, capfd):
    logger.setLevel(logging.ERROR)
    emit_message_and_progress(logger)
    assert capfd.readouterr() == ("", "")


def test_replaced_handler_receives_messages_and_disables_progress(logger, capfd, monkeypatch):
    handler = BufferingHandler(capacity=10)
    monkeypatch.setattr(logger, "handlers", [handler])
    emit_message_and_progress(logger)
    assert [record.levelname for record in handler.buffer] == ["INFO"]
    assert capfd.readouterr() == ("", "")


def test_configuration_before_import_is_preserved():
    command = [sys.executable, "-c", CONFIGURE_BEFORE_IMPORT]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("shown\n", "")


def test_error_level_silences_training_export_and_prediction(
    logger, capfd, image_directory, tmp_path
):
    logger.setLevel(logging.ERROR)
    (tmp_path / "tiny.yaml").write_text(TINY_SPACE)
    automed.train(tmp_path / "tiny.yaml", image_directory, set={"epochs": 0.5}, storage=tmp_path)
    [exported] = automed.export(storage=tmp_path)
    assert len(automed.predict(exported.location, image_directory / "cyst")) == 150
    assert capfd.readouterr() == ("", "")
