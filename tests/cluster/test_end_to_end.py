"""Real training in real pods."""

import json

import pytest

from tests.cluster.kube import ROOT, WORKER_IMAGE, Job, eventually

pytestmark = pytest.mark.usefixtures("late_setup")

EVALUATE = """
import json, pathlib, sys, safetensors.torch
from gossipjob.examples import gpt
folder, model = pathlib.Path("/output/gpt"), gpt.GPT()
model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
measured = gpt.evaluate(model, gpt.split(gpt.read_text(None))[1])
print(json.dumps(json.loads((folder / "summary.json").read_text()) | {"measured": measured}))
"""

# The built-in job, held back until the test has done its worst, so that it cannot end first.
SLOW_GPT = """
import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook
from gossipjob.examples import gpt
register_optimizer_step_post_hook(lambda *_: os.path.exists("/output/hurry") or time.sleep(0.3))
gpt.main()
"""


def assert_a_good_model(ns, workers, steps, loss):
    """In nats a byte, an untrained model has 5.5, and one that knows only how common each byte is, 3.3."""
    ns.kubectl("apply", "-f", ROOT / "examples/reader.yaml")
    ns.kubectl("wait", "pod/reader", "--for=condition=Ready", "--timeout=2m")
    summary = json.loads(ns.kubectl("exec", "reader", "--", "python", "-c", EVALUATE))
    print(summary)
    assert summary["measured"] < loss
    assert abs(summary["measured"] - summary["val_loss"]) < 1e-3
    assert (summary["workers"], summary["job_step"]) == (workers, steps)


def test_the_example_trains_a_model_onto_a_volume(ns, tmp_path):
    ns.kubectl("apply", "-f", ROOT / "examples/gpt.yaml")
    job = Job(ns, "gpt")
    assert "lastCrash" not in job.until(state="Complete", seconds=300)
    assert_a_good_model(ns, workers=3, steps=600, loss=2.35)
    ns.kubectl("cp", "reader:/output/gpt", tmp_path)
    assert {"model.safetensors", "summary.json"} <= {file.name for file in tmp_path.iterdir()}


def test_the_example_with_its_own_script_trains(ns):
    ns.kubectl("apply", "-f", ROOT / "examples/own-script.yaml")
    assert "lastCrash" not in Job(ns, "own-script").until(state="Complete", seconds=300)
    assert float(ns.kubectl("logs", "own-script-0-0").split("final error:")[1].split()[0]) < 0.01


def test_a_pods_processes_are_one_worker(ns):
    ns.claim("models")
    command = ["python", "-m", "gossipjob.examples.gpt", "--steps", "20"]
    job = ns.submit(
        "gpt", image=WORKER_IMAGE, command=command, gpusPerWorker=2, output={"claimName": "models"}
    )
    assert "lastCrash" not in job.until(state="Complete")
    log = ns.kubectl("logs", "gpt-0-0")
    assert (log.count("finished at step 20"), log.count("validation loss")) == (1, 1)


def test_the_workers_image_has_the_drivers_for_s3_and_gcs(ns):
    code = "import fsspec; print(*(fsspec.get_filesystem_class(each).__module__ for each in ('s3', 'gs')))"
    ns.submit(image=WORKER_IMAGE, command=["python", "-c", code], backoffLimit=0).until(state="Complete")
    modules = ns.kubectl("logs", "job-0-0").split()[-2:]
    assert [module.split(".")[0] for module in modules] == ["s3fs", "gcsfs"]


def test_training_survives_all_that_a_cluster_does_to_it(ns, operator_down):
    ns.claim("models")
    job = ns.submit(
        "gpt",
        workers=2,
        image=WORKER_IMAGE,
        command=["python", "-c", SLOW_GPT, "--steps", "1000"],
        output={"claimName": "models"},
        checkpoint={"intervalSeconds": 3600},  # Only the suspension saves.
        backoffLimit=0,
    )

    def step_of(pod, members):
        """The job's step, once the pod is training and sees this many workers."""

        def training():
            reading = ns.tell(pod, "status")
            is_training = (reading["phase"], reading["members"]) == ("stepping", members) and reading["steps"]
            return reading if is_training else None

        return eventually(training)["job_step"]

    job.until(lambda status: status.get("step", 0) >= 5, workers="2/2")
    ns.kubectl("delete", "pod", "gpt-0-0", "--wait=false")
    job.scale(3)
    job.until_live("gpt-0-1", "gpt-1-0", "gpt-2-0")
    before = job.until(workers="3/3")["step"]
    assert min(step_of("gpt-0-1", members=3), step_of("gpt-2-0", members=3)) >= before

    job.scale(1)
    job.until_live("gpt-0-1")
    with operator_down():
        before = step_of("gpt-0-1", members=1)
        eventually(lambda: step_of("gpt-0-1", members=1) > before)
    job.scale(2)
    job.until(workers="2/2")
    before = step_of("gpt-1-1", members=2)

    job.change(suspend=True)
    eventually(lambda: not job.pods())
    job.change(suspend=False)
    job.until(workers="2/2")
    assert step_of("gpt-0-2", members=2) >= before

    ns.kubectl("exec", "gpt-0-2", "--", "touch", "/output/hurry")
    assert "lastCrash" not in job.until(state="Complete", seconds=300)
    assert_a_good_model(ns, workers=2, steps=1000, loss=2.1)
