"""The Kubernetes operator that runs GossipJobs. Imports point one way:

    __main__ (kopf) -> controller -> client, cache, poller            I/O
                                  -> decide -> ledger, diagnosis      pure: the clock is passed in
                                  -> manifests                        pure
    all of them -> job, spec, status, pod                             the data

`crd` generates the CustomResourceDefinition from `spec` and `status`.
"""
