import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from gossipjob.command.history import read_history
from gossipjob.command.report import draw, write_report
from gossipjob.errors import GossipError
from tests.monitoring import ROOT


def reading(time, index, **values):
    usual = {"loss": 2.0, "grad_norm": 1.0, "overflows": 0, "steps_per_second": 10, "idle_seconds": 0.01}
    return json.dumps({"time": time, "index": index, "phase": "stepping"} | usual | values)


def event(time, index, name):
    return json.dumps({"time": time, "index": index, "event": name})


def write(*lines, folder=Path()):
    folder.mkdir(exist_ok=True)
    (folder / "history.jsonl").write_text("\n".join(lines))
    return folder


def panels(*lines):
    return {panel.get_ylabel(): panel for panel in draw(read_history(write(*lines)), "job").axes}


KILLED_AND_REPLACED = [
    event(100, 0, "started"),
    event(100, 1, "started"),
    reading(101, 0),
    reading(101, 1, overflows=3, loss=5.0),
    event(101.5, 1, "died"),
    event(101.5, 1, "started"),
    reading(102, 0),
    reading(102, 1, phase="joining", loss=None),
    reading(103, 0, idle_seconds=2),
    reading(103, 1, overflows=1, loss=4.0),
]


def test_a_kill_shows_in_every_panel():
    drawn = panels(*KILLED_AND_REPLACED)
    marks = {each.get_label(): each.get_offsets().tolist() for each in drawn["worker"].collections}
    assert marks == {"died": [[1.5, 1]], "joined": [[1, 0], [1, 1], [3, 1]]}
    np.testing.assert_equal(drawn["loss"].lines[1].get_xydata(), [[1, 5], [2, np.nan], [3, 4]])
    assert drawn["overflows"].lines[1].get_ydata().tolist() == [3, 3, 4]
    top = drawn["steps a second"].collections[1].get_paths()[0].vertices
    assert [top[top[:, 0] == time, 1].max() for time in (1, 2, 3)] == [20, 10, 10.5]


def test_torn_lines_and_the_time_before_a_resume_are_left_out():
    first = [event(100, 0, "started"), reading(101, 0), reading(102, 0)[:30] + event(9000, 1, "started")]
    second = [event(9000, 0, "started"), reading(9002, 0), reading(9003, 0)[:-1]]
    assert [entry.seconds for entry in read_history(write(*first, *second))] == [0, 1, 1, 3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [1, 256])
def test_a_script_that_tells_no_loss_is_drawn_at_any_size(workers):
    lines = [reading(0, index, loss=None, grad_norm=None, steps_per_second=None) for index in range(workers)]
    write_report(write(*lines), Path("report.png"))
    assert imread("report.png").std() > 0


def test_the_folders_name_stays_text():
    write_report(write(*KILLED_AND_REPLACED, folder=Path(r"$\oops{$ & co")), Path("report.svg"))
    assert r"$\oops{$ &amp; co" in Path("report.svg").read_text()


@pytest.mark.parametrize(
    ("lines", "to", "complaint"),
    [
        ([], "report.png", "no worker was seen stepping"),
        ([event(0, 0, "started"), "[1]"], "report.png", "line 2 of history.jsonl is not"),
        ([reading(0, 0, loss="low")], "report.png", "line 1 of history.jsonl is not"),
        ([reading(0, 0)], "report.txt", "must end in one of .png"),
        ([reading(0, 0)], "nowhere/report.png", "cannot write nowhere/report.png: No such file"),
    ],
)
def test_bad_input_is_explained(lines, to, complaint):
    with pytest.raises(GossipError, match=complaint):
        write_report(write(*lines), Path(to))


def command(*arguments, prelude=""):
    code = f"import sys; {prelude}from gossipjob.command.main import main; main()"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=120
    )


def test_the_command_draws_a_real_job():
    script = "from tests.worker.scripts import regression; regression(steps=150, pause=0.02)"
    Path("train.py").write_text(f"import sys; sys.path.append({str(ROOT)!r}); {script}")
    assert command("run", "--workers=1", "--out=out", "train.py").returncode == 0
    assert command("report", "out").stdout == "The report is in out/report.png\n"
    assert imread("out/report.png").std() > 0
    loss = draw(read_history(Path("out")), "out").axes[1].lines[0].get_ydata()
    assert 0 < np.nanmin(loss) < 1


@pytest.mark.parametrize(
    ("prelude", "complaint"),
    [("", "cannot read out/history.jsonl"), ("sys.modules['matplotlib'] = None; ", "`report` extra")],
)
def test_the_command_fails_in_one_line(prelude, complaint):
    done = command("report", "out", prelude=prelude)
    assert done.returncode == 1 and complaint in done.stderr and done.stderr.count("\n") == 1
