"""The command's flags."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gossipjob.command.job import LocalJob
from gossipjob.contract import MAX_WORKERS, Env, Rule
from gossipjob.errors import GossipError
from gossipjob.settings import fresh_folder

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its table cuts the flags' names short on 80 columns
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def gossipjob() -> None:
    """Train PyTorch models by gossip."""


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]", help="What each worker runs.")],
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module's name, as for python -m.")] = False,
    workers: Annotated[
        int,
        typer.Option(min=1, max=MAX_WORKERS, envvar=Env.WORKERS, show_envvar=False, help="How many workers."),
    ] = 4,
    procs_per_worker: Annotated[
        int, typer.Option(min=1, help="Processes in each worker, one for each GPU. They all-reduce.")
    ] = 1,
    out: Annotated[
        str | None,
        typer.Option(
            envvar=Env.OUT,
            show_envvar=False,
            help="The output: a folder or URL. A job that was stopped there resumes.",
            show_default="a new folder in runs/",
        ),
    ] = None,
    rule: Annotated[Rule | None, typer.Option(help="How peers mix.", show_default="pair")] = None,
    fanout: Annotated[int | None, typer.Option(help="Peers a step, for push-sum.", show_default="1")] = None,
    bits: Annotated[
        int | None, typer.Option(help="Most bits a value: 1, 2, 4 or 8.", show_default="2")
    ] = None,
    boost: Annotated[
        bool | None,
        typer.Option(
            help="Raise Adam's rate and the clipping limit, to learn as DDP does.", show_default="on"
        ),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds of silence that mean a peer is gone.", show_default="10")
    ] = None,
    checkpoint_seconds: Annotated[
        float | None, typer.Option(help="Time between checkpoints.", show_default="60")
    ] = None,
    resume: Annotated[str | None, typer.Option(help="A checkpoint file to start a new output from.")] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="Worker i serves metrics at this port + i.", show_default="any"),
    ] = None,
    chaos: Annotated[
        bool, typer.Option("--chaos", help="Kill and freeze workers, to watch the job hold.")
    ] = False,
) -> None:
    """Run a job on this machine, and replace workers that die. Options go before the script."""
    if not module and not Path(program[0]).exists():
        raise GossipError(
            f"there is no script {program[0]}. Give its path with no `python` before it, or -m and a module."
        )
    if chaos and workers == 1:
        raise GossipError("--chaos always spares one worker, and there is only 1. Raise --workers.")
    settings = {
        Env.RULE: rule,
        Env.FANOUT: fanout,
        Env.BITS: bits,
        Env.BOOST: boost,
        Env.TIMEOUT: timeout,
        Env.CHECKPOINT_SECONDS: checkpoint_seconds,
        Env.RESUME: resume,
    }
    job = LocalJob(
        [sys.executable, *(["-m"] if module else []), *program],
        workers=workers,
        processes=procs_per_worker,
        out=out or fresh_folder(),
        settings={name: value for name, value in settings.items() if value is not None},
        metrics_port=metrics_port,
    )
    raise typer.Exit(job.run(chaos=chaos))


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out of a job, running or ended.")],
    to: Annotated[
        Path | None, typer.Option(help="A .png, .svg or .pdf file.", show_default="DIR/report.png")
    ] = None,
) -> None:
    """Draw a job's loss, grad norm, overflows and throughput, with its kills and joins."""
    from gossipjob.command.report import write_report  # it needs an extra, and `run` must not

    write_report(folder, to := to or folder / "report.png")
    print(f"The report is in {to}")


def main() -> None:
    try:
        sys.exit(app(prog_name="gossipjob", standalone_mode=False))
    except typer.TyperException as error:
        print(f"gossipjob: {error.format_message().removesuffix('.')}. See --help.", file=sys.stderr)
        sys.exit(2)
    except GossipError as error:
        sys.exit(f"gossipjob: {error}")
