import pytest

from regdsl.cli import run


@pytest.fixture
def run_regdsl(capsys):
    """Return a function that runs a command line in this process, checks its exit code, and returns its output."""

    def run_command(line, code=0):
        exit_code = run(line.split())
        output = capsys.readouterr()
        assert exit_code == code, output.err
        return output

    return run_command
