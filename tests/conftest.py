import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from mtop.cli import main

# No deadline: the first call of a kernel compiles it.
settings.register_profile(
    "mtop", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("mtop")


@pytest.fixture(autouse=True)
def qonnx_leaves_tensors_alone(monkeypatch):
    monkeypatch.setenv("SANITIZE_QUANT_TENSORS", "0")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in an empty folder, and check its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        return result

    return run
