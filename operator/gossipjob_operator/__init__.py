"""The Kubernetes operator that runs GossipJobs. Start reading at `reconciler`, then `decide`.

    __main__ (kopf) -> controller -> a reconciler for each job, which uses
        client, cache, poller, events, metrics          I/O
        decide -> ledger, hangs, diagnosis, report      pure: the clock is passed in
        worker_pod, manifests                           pure: what to create
        job, spec, status, pod, world                   the data

`crd` generates the CustomResourceDefinition from `spec`, `status` and `template_schema`.
"""
