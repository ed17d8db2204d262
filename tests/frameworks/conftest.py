from tests.worker.conftest import clean_surroundings, job  # noqa: F401
from tests.worker.job import CONTEXT

# Each framework takes seconds to import. `make test` runs this folder apart, so only its workers get them.
CONTEXT.set_forkserver_preload(
    [
        "gossipjob.integrations.huggingface",
        "gossipjob.integrations.lightning",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.auto.tokenization_auto",
        "torch._dynamo",
    ]
)
