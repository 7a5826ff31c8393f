"""Without --overwrite, --out replaces only the same command's unedited output."""

import re
import shutil

import pytest
from typer.main import get_command

import automed
from automed import InputError
from automed.cli import app
from automed.cli.predictions_table import is_predictions_table
from automed.jobs_client.idempotency import is_own_bundle
from automed.run_store.store import RunStore
from tests.helpers import IMAGE_NAMES, ROOT, read_csv, run_cli, write_images

SAMPLE = ROOT / "tests/samples/format4"
LABEL_TABLE = "path,label\n0.png,cyst\n"
PREDICTIONS = "path,prediction,p_a,p_b\nx.png,a,0.75,0.25\n'=y.png,b,1e-08,1.0\n"


def run_command(*arguments):
    get_command(app)(list(map(str, arguments)), standalone_mode=False)


@pytest.fixture
def images(tmp_path):
    write_images(tmp_path / "images", IMAGE_NAMES)
    return tmp_path / "images"


def test_predict_rejects_label_table_output_before_reading_images(tmp_path):
    (output := tmp_path / "labels.csv").write_text(LABEL_TABLE)
    result = run_cli("predict", SAMPLE / "bundle", tmp_path / "missing.png", "--out", output)
    assert (result.returncode, output.read_text()) == (2, LABEL_TABLE)
    assert "--overwrite" in result.stderr


def test_predict_replaces_own_output_or_requires_overwrite(images, tmp_path):
    (output := tmp_path / "out.csv").touch()  # as mktemp leaves it
    predict = ["predict", SAMPLE / "bundle", "--out", output]
    run_command(*predict, images)
    run_command(*predict, images / "a")
    assert len(read_csv(output)) == 10
    output.write_text(LABEL_TABLE)
    run_command(*predict, images, "--overwrite")
    assert len(read_csv(output)) == 20


@pytest.mark.parametrize(
    ("content", "decision", "expected"),
    [
        (PREDICTIONS, None, True),
        (PREDICTIONS, [1, 4], True),
        (PREDICTIONS, [1, 1, 4], True),
        (PREDICTIONS.replace(",a,", ",b,"), [1, 4], True),
        (PREDICTIONS.replace(",a,", ",b,"), None, False),  # a corrected label
        (PREDICTIONS.replace(",a,", ",unsure,"), None, False),
        (PREDICTIONS.replace("\n", ",reviewer\n"), None, False),
        (PREDICTIONS.replace("0.25\n", "0.25,check\n"), None, False),
        (PREDICTIONS + "a note\n", None, False),
        ("path,prediction,p_a,p_b,p_value\nx.png,a,0.75,0.25,0.04\n", None, False),
        ("path,prediction\nx.png,a\n", None, False),
        (LABEL_TABLE, None, False),
        ("\0\udcff" * 100_000, None, False),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_is_predictions_table_detects_edits(tmp_path, content, decision, expected):
    (output := tmp_path / "out.csv").write_text(content, errors="surrogateescape")
    assert is_predictions_table(output, decision) == expected


@pytest.mark.parametrize("target_content", [LABEL_TABLE, PREDICTIONS, None])
def test_symlink_output_requires_overwrite_and_target_is_preserved(
    images, tmp_path, target_content
):
    (output := tmp_path / "out.csv").symlink_to(target := tmp_path / "target.csv")
    if target_content:
        target.write_text(target_content)
    predict = ["predict", SAMPLE / "bundle", images, "--out", output]
    with pytest.raises(InputError, match="is a symbolic link"):
        run_command(*predict)
    assert output.is_symlink()
    run_command(*predict, "--overwrite")
    assert len(read_csv(output)) == 20
    assert (target.read_text() if target.exists() else None) == target_content


@pytest.mark.parametrize("command", ["inspect", "report"])
def test_page_replaces_only_own_unedited_output(images, tmp_path, command):
    storage = shutil.copytree(SAMPLE, tmp_path / "runs")
    output = tmp_path / "page.html"
    source = images if command == "inspect" else "run"

    def write_page():
        options = {"pictures": False} if command == "report" else {}
        getattr(automed, command)(source, out=output, storage=storage, **options)

    def assert_rejected(content):
        output.write_text(content)
        with pytest.raises(InputError, match="--overwrite"):
            write_page()
        assert output.read_text() == content

    assert_rejected("<!doctype html><title>automed: my notes</title>")
    options = ["--no-pictures"] if command == "report" else []
    run_command(command, source, "--out", output, "--storage", storage, "--overwrite", *options)
    page = output.read_text()
    assert_rejected(page.replace("</body>", "<p>My conclusion</p></body>"))
    assert_rejected(page + "<p>My conclusion</p>")
    without_checksum = re.sub(r"\n<!-- automed sha256:\w+ -->\n", "", page)
    assert without_checksum.endswith("</html>")  # as earlier releases wrote it
    for content in (page, without_checksum):
        output.write_text(content)
        inode = output.stat().st_ino
        write_page()
        assert output.stat().st_ino != inode
    other_command = automed.report if command == "inspect" else automed.inspect
    with pytest.raises(InputError, match="--overwrite"):
        other_command("run", out=output, storage=storage)


def test_inspect_without_page_ignores_existing_file(images, tmp_path):
    (output := tmp_path / "page.html").write_text("user")
    assert automed.inspect(images, out=output, page=False).page is None
    assert output.read_text() == "user"


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "model_card.md"])
def test_job_rejects_destination_with_user_file(tmp_path, name):
    (tmp_path / name).write_text("user")
    with pytest.raises(InputError, match=f"already holds {name}. Choose another `export`"):
        is_own_bundle(str(tmp_path), "run", RunStore(SAMPLE))
