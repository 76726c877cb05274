import pytest
import typer

from inferlog.pipeline.cli.failures import EXPECTED, exit_status
from inferlog.pipeline.cli.main import app


@pytest.fixture
def cli(capsysbinary):
    """Runs a command in this process. Returns its output if it works, and else its message."""
    commands = typer.main.get_command(app).commands

    def run(name, *arguments, status=0):
        try:
            commands[name].main(list(map(str, arguments)), name)
        except EXPECTED as error:
            found, message = exit_status(error), str(error)
        except SystemExit as end:
            found, message = end.code, ""
        printed = capsysbinary.readouterr()
        run.messages = printed.err.decode() + message
        assert found == status, run.messages
        return run.messages if status else printed.out

    return run
