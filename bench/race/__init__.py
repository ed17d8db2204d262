"""Races gossip against the libraries that people use, on shaped links. Needs root. From the root:

    python -m bench.race --text tinyshakespeare.txt

Four workers, each in a network namespace, train one of `bench.tasks` for a fixed time, with the learning
rate on the clock. `scenarios` has the links and the faults, and `candidates` the rivals' settings.

The score is the share of the limit: the steps that DDP needs for the validation loss reached, over the steps
that fit the time if communication is free. The time runs from the first step until one final model exists,
so a closing average counts. DDP's steps are read from a curve of whole schedules, a mean of seeds.

A sleep pads each step, and stands in for an accelerator. It covers what one worker alone would do: forward,
backward and the optimizer. Whatever a method adds comes on top, but for DDP's hooks: they start a third of
the way into the step, so their work hides behind the backward pass as well as it ever could.

Gossip runs through its public interface, on its defaults, at DDP's rate. Each rival's candidates run on the
first seed, and the best of all gets the other seeds. Rivals that average now and then are told who the
straggler is, and give it fewer steps. Those that cannot lose a worker restart together from a checkpoint,
as under torchrun. torchft sends fp32, because its quantized all-reduce needs a GPU.
"""
